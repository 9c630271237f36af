//! What a caller gives the engine for one sequence, and what it gets back.

use crate::text::{Reply, Token};

/// One sequence to generate.
#[derive(Clone, Copy, Debug)]
pub struct Submission<'a> {
    /// The caller's name for it, unique among unfinished submissions.
    pub id: u64,
    pub prompt: &'a [Token],
    /// From [`SimConfig::adapter_for`].
    pub adapter: Option<usize>,
    pub cache_salt: &'a str,
    /// `None` leaves the rest of the context. Zero only prefills, as for an embedding.
    pub max_tokens: Option<u32>,
    pub reply: Reply,
    /// Runs to the limit, whatever the reply's length.
    pub ignore_eos: bool,
}

/// Why a sequence ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The reply reached its natural end.
    Stop,
    /// The output limit or the context cut it short.
    Length,
}

/// What a sequence has to show after a step: one streamed event's worth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub id: u64,
    /// Output tokens so far.
    pub generated: u32,
    /// Prompt tokens that came from the prefix cache.
    pub cached: u32,
    /// How often it has been preempted or retracted.
    pub preemptions: u32,
    pub finish: Option<Finish>,
}
