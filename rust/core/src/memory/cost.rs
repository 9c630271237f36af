//! The KV memory that a sequence takes on a backend.

use serde::Deserialize;

/// A sequence of `len` tokens takes, in blocks,
/// `fixed + windowed x blocks(min(len, window)) + linear x blocks(len)`.
///
/// Plain attention has the linear term alone, and only that term is shared through a common prefix.
/// Results are blocks x block size, so that they read as tokens under plain attention.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct CostModel {
    pub block: u64,
    pub fixed: u64,
    pub windowed: u64,
    pub window: u64,
    pub linear: u64,
}

impl Default for CostModel {
    fn default() -> Self {
        Self { block: 16, fixed: 0, windowed: 0, window: 0, linear: 1 }
    }
}

impl CostModel {
    pub fn sequence(&self, len: u64) -> u64 {
        let blocks = |tokens: u64| tokens.div_ceil(self.block);
        self.block * (self.fixed + self.windowed * blocks(len.min(self.window)) + self.linear * blocks(len))
    }

    /// What one more token adds to a sequence of `len`, on average.
    pub fn growth(&self, len: u64) -> u64 {
        self.linear + if len < self.window { self.windowed } else { 0 }
    }

    /// `n` sequences from one prompt, which share its whole blocks.
    pub fn forks(&self, prompt: u64, output: u64, n: u64) -> u64 {
        n * self.sequence(prompt + output) - (n - 1) * self.shared(prompt)
    }

    /// What a sequence saves when another already holds its first `prefix` tokens.
    pub fn shared(&self, prefix: u64) -> u64 {
        self.linear * (prefix - prefix % self.block)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequences_of_one_prompt_share_only_its_whole_blocks() {
        assert_eq!(CostModel::default().forks(100, 20, 1), 128);
        assert_eq!(CostModel::default().forks(100, 20, 4), 96 + 4 * 32);
    }

    #[test]
    fn a_hybrid_pays_for_its_window_and_its_state_once() {
        let cost = CostModel { block: 32, fixed: 5, windowed: 10, window: 1024, linear: 1 };
        assert_eq!(cost.sequence(64) / 32, 5 + 10 * 2 + 2);
        assert_eq!(cost.sequence(4096) / 32, 5 + 10 * 32 + 128);
    }
}
