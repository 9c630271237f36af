//! OpenAI's responses API. The engine stores each response, so later requests must reach the same backend.

use serde::Deserialize;

use super::profile::{Profile, UsageField, Vocabulary};

/// A response's id is within this many bytes of its start.
const ID_WITHIN_BYTES: usize = 512;
const ID_KEY: &[u8] = b"\"id\"";
/// Tells a response's id from those of the items in it.
const ID_PREFIX: &str = "resp";

pub(super) const PROFILE: Profile = Profile {
    // `response.created` and `response.in_progress`.
    events_before_output: 2,
    min_opening_bytes: ID_WITHIN_BYTES,
    find_stored_id: response_id,
    ..Profile::PLAIN
};

pub(super) const VOCABULARY: Vocabulary = Vocabulary {
    last_events: &["response.completed", "response.incomplete", "response.failed"],
    text_fields: &["delta"],
    usage_fields: &[
        ("input_tokens", UsageField::PromptTokens),
        ("output_tokens", UsageField::OutputTokens),
        ("input_tokens_details", UsageField::PromptDetails),
    ],
    output_limit_fields: &["max_output_tokens"],
};

/// The response's id, from the start of a reply: the first id with the usual prefix, or else the first of
/// all.
pub fn response_id(reply_start: &[u8]) -> Option<String> {
    let mut ids = memchr::memmem::find_iter(reply_start, ID_KEY).filter_map(|at| {
        let value = reply_start[at + ID_KEY.len()..].trim_ascii_start().strip_prefix(b":")?;
        String::deserialize(&mut serde_json::Deserializer::from_slice(value)).ok()
    });
    let first = ids.next()?;
    if first.starts_with(ID_PREFIX) {
        return Some(first);
    }
    ids.find(|id| id.starts_with(ID_PREFIX)).or(Some(first))
}
