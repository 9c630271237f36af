//! The KV memory that a sequence takes on a backend.

use serde::Deserialize;

/// A sequence of `len` tokens takes, in blocks,
/// `fixed + windowed x blocks(min(len, window)) + linear x blocks(len)`.
///
/// Plain attention has the linear term alone, and only that term is shared through a common prefix. Every
/// result is in *KV tokens*: blocks times the block size, which under plain attention are ordinary tokens.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct CostModel {
    /// The tokens in one block of the engine's KV cache.
    pub block: u64,
    /// Blocks that a sequence takes whatever its length, such as a Mamba layer's state.
    pub fixed: u64,
    /// The groups of sliding-window layers.
    pub windowed: u64,
    /// Their window, in tokens.
    pub window: u64,
    /// The groups of full-attention layers.
    pub linear: u64,
}

impl Default for CostModel {
    fn default() -> Self {
        Self { block: 16, fixed: 0, windowed: 0, window: 0, linear: 1 }
    }
}

impl CostModel {
    fn one_sequence(&self, len: u64) -> u64 {
        let blocks = |tokens: u64| tokens.div_ceil(self.block);
        self.block * (self.fixed + self.windowed * blocks(len.min(self.window)) + self.linear * blocks(len))
    }

    /// What one more token adds to a sequence of `len` tokens, on average.
    pub(crate) fn next_token(&self, len: u64) -> u64 {
        self.linear + if len < self.window { self.windowed } else { 0 }
    }

    /// What `n` sequences from one prompt take together. They share the prompt's whole blocks.
    pub(crate) fn sequences(&self, prompt: u64, output: u64, n: u64) -> u64 {
        n * self.one_sequence(prompt + output) - (n - 1) * self.saved_by_sharing(prompt)
    }

    /// What a sequence saves when another already has its first `prefix` tokens in the cache.
    pub(crate) fn saved_by_sharing(&self, prefix: u64) -> u64 {
        self.linear * (prefix - prefix % self.block)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequences_of_one_prompt_share_only_its_whole_blocks() {
        assert_eq!(CostModel::default().sequences(100, 20, 1), 128);
        assert_eq!(CostModel::default().sequences(100, 20, 4), 96 + 4 * 32);
    }

    #[test]
    fn a_hybrid_pays_for_its_window_and_its_state_once() {
        let cost = CostModel { block: 32, fixed: 5, windowed: 10, window: 1024, linear: 1 };
        assert_eq!(cost.one_sequence(64) / 32, 5 + 10 * 2 + 2);
        assert_eq!(cost.one_sequence(4096) / 32, 5 + 10 * 32 + 128);
    }
}
