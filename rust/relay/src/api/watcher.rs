//! Learns from a reply's bytes as they pass, however the network has cut them up.

use std::sync::LazyLock;

use kvgate_core::Usage;
use memchr::memmem::Finder;
use serde::Deserialize;
use serde_json::Value;

const USAGE_KEY: &[u8] = b"\"usage\"";
static USAGE: LazyLock<Finder> = LazyLock::new(|| Finder::new(USAGE_KEY));
/// No engine's `usage` comes near this.
const USAGE_LIMIT: usize = 8192;
/// Enough of a line to tell what kind it is.
const LINE_START: usize = 32;
/// One event in this many is parsed, to see how much text events carry.
const SAMPLE_EVERY: u32 = 32;
/// Events with log probabilities are larger than this, and not worth the time.
const SAMPLE_LIMIT: usize = 2048;

#[derive(Default)]
pub(crate) struct Watcher {
    pub is_stream: bool,
    pub events: u32,
    /// The stream's last event has passed.
    pub ended: bool,
    /// One of its events was an error.
    pub errored: bool,
    pub usage: Usage,
    sampled: (u32, u32),
    line: ([u8; LINE_START], usize),
    /// The unfinished line, if the next event is one to sample.
    sample_start: Vec<u8>,
    /// The end of the last chunk, if a `usage` may have begun in it.
    carry: Vec<u8>,
}

impl Watcher {
    pub fn new(is_stream: bool) -> Self {
        Self { is_stream, ..Self::default() }
    }

    pub fn feed(&mut self, chunk: &[u8]) {
        let mut carry = std::mem::take(&mut self.carry);
        if carry.is_empty() {
            carry.extend_from_slice(&chunk[self.find_usage(chunk)..]);
        } else {
            carry.extend_from_slice(chunk);
            carry.drain(..self.find_usage(&carry));
        }
        carry.shrink_to(USAGE_LIMIT);
        self.carry = carry;
        if self.is_stream {
            self.read_lines(chunk);
        }
    }

    /// The mean bytes of generated text in an event, or 0 if none has been looked at.
    pub fn event_text(&self) -> f32 {
        self.sampled.1 as f32 / self.sampled.0.max(1) as f32
    }

    /// The bytes that it keeps between chunks. Only tests and the fuzzer ask.
    #[allow(dead_code)]
    pub fn held(&self) -> usize {
        self.carry.capacity() + self.sample_start.capacity()
    }

    fn read_lines(&mut self, chunk: &[u8]) {
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', chunk) {
            let (line, is_due) = (&chunk[start..end], self.is_sample_due());
            let before = std::mem::take(&mut self.sample_start);
            start = end + 1;
            self.extend_line(line);
            let (bytes, len) = std::mem::take(&mut self.line);
            if let Some(data) = bytes[..len].strip_prefix(b"data:") {
                if data.trim_ascii() == b"[DONE]" {
                    self.ended = true;
                    continue;
                }
                self.errored |= data.trim_ascii_start().starts_with(b"{\"error\":");
                self.events = self.events.saturating_add(1);
                if is_due && before.len() + line.len() < SAMPLE_LIMIT {
                    self.sample(&[&before, line].concat()[b"data:".len()..]);
                }
            } else if let Some(name) = bytes[..len].strip_prefix(b"event:") {
                self.ended |= matches!(
                    name.trim_ascii(),
                    b"message_stop" | b"response.completed" | b"response.incomplete" | b"response.failed"
                );
            }
        }
        let rest = &chunk[start..];
        self.extend_line(rest);
        if self.is_sample_due() {
            self.sample_start.extend(rest.iter().take(SAMPLE_LIMIT - self.sample_start.len()));
        }
    }

    /// The first few events hold a role or a heading, and no text.
    fn is_sample_due(&self) -> bool {
        self.events % SAMPLE_EVERY == 3
    }

    fn extend_line(&mut self, more: &[u8]) {
        let (bytes, len) = &mut self.line;
        let more = &more[..more.len().min(LINE_START - *len)];
        bytes[*len..][..more.len()].copy_from_slice(more);
        *len += more.len();
    }

    fn sample(&mut self, data: &[u8]) {
        if let Ok(event) = serde_json::from_slice::<Value>(data)
            && let bytes @ 1.. = text_bytes(&event)
        {
            self.sampled = (self.sampled.0 + 1, self.sampled.1.saturating_add(bytes as u32));
        }
    }

    /// Reads each whole `usage` in `bytes`, and returns where an unfinished one may begin. A quote inside
    /// a JSON string is escaped, so generated text cannot pass for the key.
    fn find_usage(&mut self, bytes: &[u8]) -> usize {
        let mut from = 0;
        while let Some(at) = USAGE.find(&bytes[from..]).map(|found| from + found) {
            // Its closing quote may open another, as it would if a chunk had ended there.
            from = at + USAGE_KEY.len() - 1;
            let window = &bytes[at + USAGE_KEY.len()..bytes.len().min(at + USAGE_LIMIT)];
            let unfinished = match window.trim_ascii_start() {
                [] => true,
                [b':', value @ ..] if matches!(value.trim_ascii_start(), [] | [b'{', ..]) => {
                    // To serde_json a number that stops at its point, sign or exponent is wrong, not short.
                    let open = value.iter().rev().take_while(|byte| b".eE+-".contains(byte)).count();
                    let value = &value[..value.len() - open];
                    match Reported::deserialize(&mut serde_json::Deserializer::from_slice(value)) {
                        Ok(reported) => {
                            reported.merge_into(&mut self.usage);
                            false
                        }
                        Err(error) => error.is_eof(),
                    }
                }
                _ => false,
            };
            if unfinished && bytes.len() - at < USAGE_LIMIT {
                return at;
            }
        }
        let tail = bytes.len().saturating_sub(USAGE_KEY.len() - 1)..bytes.len();
        tail.into_iter().find(|&at| USAGE_KEY.starts_with(&bytes[at..])).unwrap_or(bytes.len())
    }
}

fn text_bytes(value: &Value) -> usize {
    const TEXT: [&str; 8] = [
        "content",
        "text",
        "reasoning",
        "reasoning_content",
        "arguments",
        "delta",
        "thinking",
        "partial_json",
    ];
    match value {
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => (fields.iter())
            .map(|(key, value)| match value {
                Value::String(text) if TEXT.contains(&key.as_str()) => text.len(),
                _ => text_bytes(value),
            })
            .sum(),
        _ => 0,
    }
}

/// `usage` in the completions, responses and messages APIs.
#[derive(Deserialize)]
struct Reported {
    #[serde(alias = "input_tokens")]
    prompt_tokens: Option<u32>,
    #[serde(alias = "output_tokens")]
    completion_tokens: Option<u32>,
    #[serde(alias = "input_tokens_details")]
    prompt_tokens_details: Option<Details>,
    cache_read_input_tokens: Option<u32>,
    cache_creation_input_tokens: Option<u32>,
}

#[derive(Deserialize)]
struct Details {
    cached_tokens: Option<u32>,
}

impl Reported {
    fn merge_into(self, usage: &mut Usage) {
        // In the messages API, engines differ on whether `input_tokens` includes the cached ones.
        let partial = self.cache_read_input_tokens.max(self.cache_creation_input_tokens) > Some(0);
        let cached = self.prompt_tokens_details.and_then(|details| details.cached_tokens);
        usage.prompt_tokens = self.prompt_tokens.or(usage.prompt_tokens).filter(|_| !partial);
        usage.output_tokens = self.completion_tokens.or(usage.output_tokens);
        usage.cached_tokens = cached.or(usage.cached_tokens);
    }
}

/// The status in a stream's first event, if that is an error. SGLang reports a full queue this way.
pub(crate) fn opening_error(start: &[u8]) -> Option<u16> {
    memchr::memmem::find(start, b"\"error\"")?;
    let data = start.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(b"data:"))?;
    let event: Value = serde_json::from_slice(data).ok()?;
    u16::try_from(event.get("error")?.get("code")?.as_u64()?).ok()
}

/// The id of the response that a reply of the responses API begins with.
pub(crate) fn response_id(start: &[u8]) -> Option<String> {
    let mut ids = memchr::memmem::find_iter(start, b"\"id\"").filter_map(|at| {
        let value = start[at + 4..].trim_ascii_start().strip_prefix(b":")?;
        String::deserialize(&mut serde_json::Deserializer::from_slice(value)).ok()
    });
    let first = ids.next()?;
    if first.starts_with("resp") {
        Some(first)
    } else {
        ids.find(|id| id.starts_with("resp")).or(Some(first))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STREAM: &str = concat!(
        ": ping\n\n",
        "data: {\"choices\":[{\"text\":\"世界 \\\"usage\\\":{\\\"prompt_tokens\\\":1}\"}],\"usage\":null}\n\n",
        "data:{\"choices\":[{\"text\":\"usage\",\"logprobs\":{\"usage\":-0.5}}]}\r\n\r\n",
        "data: {\"choices\":[],\"usage\": {\"prompt_tokens\":37,\"completion_tokens\":42,",
        "\"prompt_tokens_details\":{\"cached_tokens\":32}}}\n\n",
        "data: [DONE]\n\n",
    );

    #[test]
    fn where_the_network_cuts_a_stream_makes_no_difference() {
        let bytes = STREAM.as_bytes();
        let in_two = (0..bytes.len()).map(|at| vec![&bytes[..at], &bytes[at..]]);
        for chunks in in_two.chain((1..20).map(|size| bytes.chunks(size).collect())) {
            let mut watcher = Watcher::new(true);
            chunks.iter().for_each(|chunk| watcher.feed(chunk));
            let usage = Usage { prompt_tokens: Some(37), cached_tokens: Some(32), output_tokens: Some(42) };
            assert_eq!((watcher.events, watcher.ended, watcher.usage), (3, true, usage), "{chunks:?}");
        }
    }

    #[test]
    fn a_usage_is_read_though_cut_inside_a_fraction_or_after_a_stray_key() {
        for body in
            [r#"{"usage":{"cost":-1.5e+3,"prompt_tokens":3}}"#, r#""usage"usage":{"prompt_tokens":3}"#]
        {
            for size in 1..=body.len() {
                let mut watcher = Watcher::new(false);
                body.as_bytes().chunks(size).for_each(|chunk| watcher.feed(chunk));
                assert_eq!(watcher.usage.prompt_tokens, Some(3), "{body} in chunks of {size}");
            }
        }
    }

    #[test]
    fn an_event_that_comes_in_parts_is_measured_too() {
        let mut watcher = Watcher::new(true);
        "data: {\"text\":\"12345678\"}\n\n"
            .repeat(5)
            .as_bytes()
            .chunks(7)
            .for_each(|chunk| watcher.feed(chunk));
        assert_eq!(watcher.event_text(), 8.0);
    }

    #[test]
    fn a_usage_that_never_ends_is_not_kept() {
        let mut watcher = Watcher::new(false);
        watcher.feed(b"{\"usage\":{\"a\":\"");
        (0..100).for_each(|_| watcher.feed(&[b'x'; 1000]));
        assert!(watcher.held() <= USAGE_LIMIT);
    }

    #[test]
    fn the_text_in_events_is_measured_whatever_field_holds_it() {
        for delta in [r#""reasoning":"12345678""#, r#""tool_calls":[{"function":{"arguments":"12345678"}}]"#]
        {
            let mut watcher = Watcher::new(true);
            watcher.feed(
                format!("data: {{\"id\":\"x\",\"choices\":[{{\"delta\":{{{delta}}}}}]}}\n\n")
                    .repeat(5)
                    .as_bytes(),
            );
            assert_eq!(watcher.event_text(), 8.0);
        }
    }

    #[test]
    fn a_prompt_count_that_may_leave_out_cached_tokens_is_not_used() {
        let mut watcher = Watcher::new(false);
        watcher.feed(br#"{"usage":{"input_tokens":1,"output_tokens":4,"cache_read_input_tokens":30}}"#);
        assert_eq!(watcher.usage, Usage { output_tokens: Some(4), ..Usage::default() });
    }
}
