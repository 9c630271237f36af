//! The ways in which a replica can run out of GPU memory outside its KV cache.

use serde::{Deserialize, Serialize};

/// The most that a step can compute under [`Fault::Prefill`] and [`Fault::Batch`]. As on a GPU, lowering
/// `prefill_chunk` or `max_running` to these stops the crashes.
const MAX_SAFE_PREFILL_TOKENS: u32 = 1024;
const MAX_SAFE_DECODING_SEQUENCES: u32 = 4;

/// The work that a replica has too little memory for. Only a replica started by [`crate::serve`] crashes: an
/// [`crate::Engine`] that is stepped directly ignores its fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Fault {
    /// It dies while it loads the model.
    Weights,
    /// It dies while it captures CUDA graphs.
    Graphs,
    /// It dies in the first step that prefills over 1,024 tokens.
    Prefill,
    /// It dies in the first step that decodes over four sequences.
    Batch,
}

/// The work in one step.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Batch {
    pub prefill_tokens: u32,
    pub decoding: u32,
}

impl Fault {
    pub(crate) fn strikes_at_start(self) -> bool {
        matches!(self, Self::Weights | Self::Graphs)
    }

    pub(crate) fn strikes(self, batch: Batch) -> bool {
        match self {
            Self::Weights | Self::Graphs => false,
            Self::Prefill => batch.prefill_tokens > MAX_SAFE_PREFILL_TOKENS,
            Self::Batch => batch.decoding > MAX_SAFE_DECODING_SEQUENCES,
        }
    }
}
