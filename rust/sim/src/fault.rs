//! The ways in which a replica can run out of GPU memory outside its KV pool.

use serde::{Deserialize, Serialize};

/// What a step may hold under a fault. A lower `prefill_chunk` or `max_running` cures it, as on a GPU.
const PREFILL_TOKENS: u32 = 1024;
const SEQUENCES: u32 = 4;

/// What a replica has too little memory for. Only a served replica dies of it; a bare engine steps on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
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
            Self::Prefill => batch.prefill_tokens > PREFILL_TOKENS,
            Self::Batch => batch.decoding > SEQUENCES,
        }
    }
}
