//! SGLang's own `/generate` API. Its streams end, and report errors, as OpenAI's do.

use super::profile::{Profile, Vocabulary};

pub(super) const PROFILE: Profile = Profile { events_repeat_text: true, ..Profile::PLAIN };

pub(super) const VOCABULARY: Vocabulary = Vocabulary {
    last_events: &[],
    text_fields: &["text"],
    // Its token counts are in `meta_info`, which is not read.
    usage_fields: &[],
    // Its output limit is inside `sampling_params`, which is not edited.
    output_limit_fields: &[],
};
