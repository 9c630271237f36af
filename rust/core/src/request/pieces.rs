//! Cuts a prompt into pieces, each with a hash and a tally of what it is made of.

use std::ops::Range;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// About 32 tokens of English: near the engines' block sizes, and 512 hashes for a 64 kB prompt.
const PIECE_BYTES: usize = 128;
/// A message of two bytes would take a piece of twenty, so only this many end one. No real chat has more.
const MAX_MESSAGES: u32 = 65_536;
/// A UTF-8 continuation byte, which no tally counts.
const PADDING: u8 = 0x80;

/// What a token estimate is a weighted sum of.
#[derive(Clone, Copy)]
pub enum Feature {
    LettersAndSpaces,
    Words,
    Capitals,
    Digits,
    /// Punctuation and line breaks. A repeat is not counted: tokenizers merge `=====`.
    Marks,
    TwoByteChars,
    ThreeByteChars,
    FourByteChars,
    Messages,
    /// Once a chat: the template's preamble and generation prompt.
    Chats,
    Media,
    TokenIds,
}

pub const FEATURES: usize = Feature::TokenIds as usize + 1;
pub type Counts = [u8; FEATURES];

/// One prompt. `hashes[i]` names the whole prefix up to and including piece `i`, in every process.
#[derive(Clone, Debug, Default)]
pub struct Prompt {
    pub hashes: Vec<u64>,
    pub counts: Vec<Counts>,
    pub totals: [u32; FEATURES],
    /// Where the prompt stands in the body, if it is one JSON string.
    pub span: Option<Range<usize>>,
}

impl Prompt {
    pub fn total(&self, feature: Feature) -> u32 {
        self.totals[feature as usize]
    }

    /// Token ids need no estimate.
    pub fn is_exact(&self) -> bool {
        self.totals[..Feature::TokenIds as usize].iter().all(|&count| count == 0)
    }

    /// Puts `head` before this prompt and chains the hashes from `seed`. Chaining comes last because
    /// JSON keys have no order: the model or the tools may follow the messages.
    pub(super) fn seal(&mut self, head: &Prompt, seed: u64) {
        self.hashes.splice(0..0, head.hashes.iter().copied());
        self.counts.splice(0..0, head.counts.iter().copied());
        let mut chain = seed;
        for hash in &mut self.hashes {
            chain = mix(chain, *hash);
            *hash = chain;
        }
        for counts in &self.counts {
            for (total, &count) in self.totals.iter_mut().zip(counts) {
                *total += u32::from(count);
            }
        }
    }
}

pub(super) fn mix(seed: u64, value: u64) -> u64 {
    xxh3_64_with_seed(&value.to_le_bytes(), seed)
}

pub(super) struct PromptBuilder {
    prompt: Prompt,
    /// The byte before the open piece, then the piece.
    buffer: [u8; PIECE_BYTES + 1],
    filled: usize,
    holds_ids: bool,
    messages: u32,
}

impl PromptBuilder {
    pub fn new() -> Self {
        Self {
            prompt: Prompt::default(),
            buffer: [PADDING; PIECE_BYTES + 1],
            filled: 0,
            holds_ids: false,
            messages: 0,
        }
    }

    pub fn text(&mut self, mut text: &[u8]) {
        let pieces = (self.filled + text.len()).div_ceil(PIECE_BYTES);
        self.prompt.hashes.reserve(pieces);
        self.prompt.counts.reserve(pieces);
        while !text.is_empty() {
            let (now, rest) = text.split_at(text.len().min(PIECE_BYTES - self.filled));
            self.buffer[1 + self.filled..][..now.len()].copy_from_slice(now);
            self.filled += now.len();
            if self.filled == PIECE_BYTES {
                self.cut();
            }
            text = rest;
        }
    }

    pub fn token_id(&mut self, id: u32) {
        self.holds_ids = true;
        self.text(&id.to_le_bytes());
    }

    /// An image, sound or file: it has an identity and a price, but its bytes are not text.
    pub fn media(&mut self, hash: u64) {
        self.cut();
        self.mark(Feature::Media, hash);
    }

    /// The index of the next piece, for `end_message`.
    pub fn position(&self) -> usize {
        self.prompt.hashes.len()
    }

    /// Ends a piece with the message, so that a chat's next turn matches all of the earlier ones.
    pub fn end_message(&mut self, start: usize, role: u64) {
        if self.messages == MAX_MESSAGES {
            return self.text(&mix(role, 0).to_le_bytes());
        }
        self.messages += 1;
        self.cut();
        match self.prompt.counts[start..].last_mut() {
            Some(counts) => counts[Feature::Messages as usize] = 1,
            None => self.mark(Feature::Messages, 0),
        }
        self.prompt.hashes[start] = mix(role, self.prompt.hashes[start]);
    }

    pub fn finish(mut self) -> Prompt {
        self.cut();
        self.prompt
    }

    fn mark(&mut self, feature: Feature, hash: u64) {
        let mut counts = Counts::default();
        counts[feature as usize] = 1;
        self.prompt.hashes.push(hash);
        self.prompt.counts.push(counts);
    }

    fn cut(&mut self) {
        if self.filled == 0 {
            return;
        }
        let hash = xxh3_64(&self.buffer[1..=self.filled]);
        let mut counts = Counts::default();
        if self.holds_ids {
            counts[Feature::TokenIds as usize] = (self.filled / 4) as u8;
        } else {
            self.buffer[1 + self.filled..].fill(PADDING);
            counts[..8].copy_from_slice(&tally(&self.buffer));
        }
        self.prompt.hashes.push(hash);
        self.prompt.counts.push(counts);
        self.buffer[0] = self.buffer[PIECE_BYTES];
        self.filled = 0;
    }
}

/// The first eight features. A fixed length, byte-wide sums and no branches let the loop vectorise.
fn tally(buffer: &[u8; PIECE_BYTES + 1]) -> [u8; 8] {
    let is_letter = |byte: u8| (byte | 0x20).wrapping_sub(b'a') < 26;
    let mut sums = [0u8; 8];
    for i in 0..PIECE_BYTES {
        let (before, byte) = (buffer[i], buffer[i + 1]);
        let letter = is_letter(byte);
        let plain = letter | (byte == b' ');
        let digit = byte.wrapping_sub(b'0') < 10;
        let found = [
            plain,
            letter & !is_letter(before),
            byte.wrapping_sub(b'A') < 26,
            digit,
            (byte < 0x80) & !plain & !digit & (byte != before),
            byte & 0xE0 == 0xC0,
            byte & 0xF0 == 0xE0,
            byte & 0xF0 == 0xF0,
        ];
        for (sum, found) in sums.iter_mut().zip(found) {
            *sum = sum.wrapping_add(u8::from(found));
        }
    }
    sums
}
