//! Mooncake traces: one JSON object a line, with lengths and the ids of the prompt's 512-token blocks.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use kvgate_sim::text::scramble;
use serde::Deserialize;

use super::draw::Draw;
use super::prose::Passage;
use super::request::{Content, Conversation};
use crate::config::{MAX_REQUESTS, MAX_SECONDS, ReplayConfig};
use crate::error::ReplayError;

const BLOCK_TOKENS: u32 = 512;
const MAX_LENGTH_TOKENS: u32 = 1 << 22;
const MAX_LINE_BYTES: u64 = 1 << 20;
/// The output limit that an unscaled request states, unless its output is longer.
const DEFAULT_MAX_TOKENS: f64 = 2048.0;

/// One line of a trace. Lengths are in tokens.
#[derive(Deserialize)]
pub(super) struct Entry {
    /// Milliseconds. After [`read`], since the first entry.
    pub timestamp: f64,
    input_length: u32,
    output_length: u32,
    hash_ids: Vec<i128>,
}

/// The entries in order of time. There is at least one.
pub(super) fn read(path: &Path) -> Result<Vec<Entry>, ReplayError> {
    let unusable = |problem: String| ReplayError::Trace { path: path.into(), problem };
    let mut file = BufReader::new(File::open(path).map_err(|error| unusable(error.to_string()))?);
    let mut entries = Vec::new();
    let mut bytes = Vec::new();
    for line in 1.. {
        bytes.clear();
        let read = file.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes);
        if read.map_err(|error| unusable(error.to_string()))? == 0 {
            break;
        }
        entries.extend(parse(&bytes).map_err(|problem| ReplayError::TraceLine {
            path: path.into(),
            line,
            problem,
        })?);
        if entries.len() > MAX_REQUESTS {
            return Err(unusable(format!("it has more than {MAX_REQUESTS} requests")));
        }
    }
    entries.sort_by(|a, b| a.timestamp.total_cmp(&b.timestamp));
    let first = entries.first().ok_or_else(|| unusable("it has no requests".into()))?.timestamp;
    entries.iter_mut().for_each(|entry| entry.timestamp -= first);
    if entries.iter().any(|entry| entry.timestamp > MAX_SECONDS * 1e3) {
        return Err(unusable("its timestamps, read as milliseconds, span more than 30 days".into()));
    }
    Ok(entries)
}

/// `None` for a blank line.
fn parse(line: &[u8]) -> Result<Option<Entry>, String> {
    if line.len() as u64 == MAX_LINE_BYTES {
        return Err(format!("it is longer than {MAX_LINE_BYTES} bytes; expected one request a line"));
    }
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
    match line.first() {
        None => return Ok(None),
        Some(b'{') => {}
        Some(_) => return Err("expected a JSON object".into()),
    }
    // The parser sees one line at a time, so its own line number would mislead.
    let entry: Entry = serde_json::from_slice(line)
        .map_err(|error| error.to_string().replace(" line 1 column ", " column "))?;
    let Entry { input_length, output_length, .. } = entry;
    if !(1..=MAX_LENGTH_TOKENS).contains(&input_length) {
        return Err(format!("input_length must be between 1 and {MAX_LENGTH_TOKENS}, got {input_length}"));
    }
    if output_length > MAX_LENGTH_TOKENS {
        return Err(format!("output_length must be at most {MAX_LENGTH_TOKENS}, got {output_length}"));
    }
    // Far too many ids mean another block size, and reading on would misstate what the prompts share.
    let ids = entry.hash_ids.len();
    if ids > (input_length / BLOCK_TOKENS + 1) as usize {
        return Err(format!(
            "{ids} hash_ids are too many for {input_length} tokens in blocks of {BLOCK_TOKENS}"
        ));
    }
    Ok(Some(entry))
}

impl Entry {
    /// Equal block ids give equal text. Whatever the ids do not cover is unique.
    pub fn to_chat(&self, draw: &mut Draw, config: &ReplayConfig) -> Content {
        let length = f64::from(self.output_length) * config.output_scale;
        let output = draw.output(length, length.max(DEFAULT_MAX_TOKENS * config.output_scale).ceil() as u32);
        let scaled =
            |tokens: u32| (f64::from(tokens.min(self.input_length)) * config.input_scale).round() as u32;

        let mut conversation = Conversation::default();
        conversation.open("user");
        let last = (self.input_length - 1) / BLOCK_TOKENS;
        for block in 0..=last {
            let tokens = scaled((block + 1) * BLOCK_TOKENS) - scaled(block * BLOCK_TOKENS);
            let passage = match self.hash_ids.get(block as usize) {
                Some(&id) => Passage { id: scramble(config.seed) ^ id as u64, tokens },
                None => draw.passage(tokens..=tokens),
            };
            if block == last {
                conversation.ask(passage, output.reply);
            } else {
                conversation.text(passage);
            }
        }
        output.into_chat(conversation)
    }
}
