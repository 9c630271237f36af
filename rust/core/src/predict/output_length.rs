//! Learns how long outputs run: a censored survival estimate, in the manner of a life table.
//!
//! Lengths are divided into ranges, and each range keeps the fraction of the outputs that ended in it. An
//! output counts in every range that it gets through, so one that is still running, was cancelled or hit its
//! limit is evidence too. Counting only finished outputs would be biased towards short ones.

use std::sync::LazyLock;

/// The distances ahead, in output tokens, at which a request's future is forecast.
pub(crate) const HORIZON_TOKENS: [u32; 8] = [8, 16, 32, 64, 128, 256, 512, 1024];

/// For each horizon, the chance that a request is still running when it reaches the horizon before that one.
/// The first entry is therefore always 1.
pub(crate) type Survival = [f32; HORIZON_TOKENS.len()];

const RANGES: usize = 36;
/// The length in tokens at which each range ends: 4 for the first, and then 1.41 times the one before.
static RANGE_ENDS: LazyLock<[f32; RANGES]> =
    LazyLock::new(|| std::array::from_fn(|range| (4.0 * 2f32.powf(range as f32 / 2.0)).round()));
/// Imagined outputs that got through every range. With no evidence, no output is expected to end early.
const PRIOR_OUTPUTS: f32 = 3.0;
/// A range remembers about this many of the latest outputs, so that the estimate follows a change.
const REMEMBERED_OUTPUTS: f32 = 200.0;
const MIN_OUTPUTS_FOR_EVIDENCE: f32 = 20.0;

/// The output lengths of one model, or of one tenant's requests to it.
#[derive(Clone, Debug)]
pub(crate) struct OutputLengths {
    /// For each range, the outputs that got through it or ended in it.
    observed: [f32; RANGES],
    /// For each range, the outputs that ended in it.
    ended: [f32; RANGES],
}

impl Default for OutputLengths {
    fn default() -> Self {
        Self { observed: [0.0; RANGES], ended: [0.0; RANGES] }
    }
}

fn range_of(tokens: u32) -> usize {
    RANGE_ENDS.partition_point(|&end| end <= tokens as f32).min(RANGES - 1)
}

impl OutputLengths {
    /// Learns that an output has grown from `from` tokens to `to`. `stopped` says that the model itself ended
    /// it there.
    pub fn observe(&mut self, from: u32, to: u32, stopped: bool) {
        let last = range_of(to);
        for range in range_of(from)..last + usize::from(stopped) {
            let decay = (REMEMBERED_OUTPUTS / (self.observed[range] + 1.0)).min(1.0);
            self.observed[range] = (self.observed[range] + 1.0) * decay;
            self.ended[range] = (self.ended[range] + f32::from(range == last)) * decay;
        }
    }

    pub fn has_evidence(&self) -> bool {
        self.observed[0] >= MIN_OUTPUTS_FOR_EVIDENCE
    }

    /// The chances that an output of `so_far` tokens goes on. It cannot end before `min_tokens`.
    pub fn survival(&self, so_far: u32, min_tokens: u32) -> Survival {
        let mut length = so_far.max(min_tokens) as f32;
        let mut range = range_of(so_far.max(min_tokens));
        let mut chance = 1.0;
        std::array::from_fn(|horizon| {
            let ahead = horizon.checked_sub(1).map_or(0, |before| HORIZON_TOKENS[before]);
            let goal = so_far as f32 + ahead as f32;
            while length < goal && range < RANGES {
                let next = RANGE_ENDS[range].min(goal).max(length);
                chance *= self.survival_within(range, next) / self.survival_within(range, length);
                length = next;
                range += usize::from(next >= RANGE_ENDS[range]);
            }
            chance.clamp(0.0, 1.0)
        })
    }

    /// The chance that an output which enters `range` reaches `length`. The outputs that end in a range are
    /// taken to end evenly over it.
    fn survival_within(&self, range: usize, length: f32) -> f32 {
        let start = range.checked_sub(1).map_or(0.0, |before| RANGE_ENDS[before]);
        let ending_fraction = self.ended[range] / (self.observed[range] + PRIOR_OUTPUTS);
        1.0 - ending_fraction / (RANGE_ENDS[range] - start) * (length - start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The chance of going on for 128 tokens more.
    fn goes_on(outputs: impl IntoIterator<Item = (u32, bool)>, so_far: u32, at_least: u32) -> f32 {
        let mut lengths = OutputLengths::default();
        outputs.into_iter().for_each(|(tokens, stopped)| lengths.observe(0, tokens, stopped));
        lengths.survival(so_far, at_least)[5]
    }

    #[test]
    fn without_evidence_nothing_is_expected_to_end() {
        assert_eq!(OutputLengths::default().survival(10, 0), [1.0; 8]);
    }

    #[test]
    fn outputs_that_were_cut_short_do_not_look_short() {
        assert_eq!(goes_on([(50, false); 300], 0, 0), 1.0);
        assert!(goes_on([(50, true); 300], 0, 0) < 0.05);
    }

    #[test]
    fn a_request_that_outlives_the_short_ones_or_is_forced_to_is_expected_to_be_long() {
        let mixed = || (0..300).map(|i| (if i % 10 == 0 { 2000 } else { 20 }, true));
        assert!((0.08..0.15).contains(&goes_on(mixed(), 0, 0)));
        assert_eq!(goes_on(mixed(), 100, 0), 1.0);
        assert_eq!(goes_on(mixed(), 0, 100), 1.0);
    }

    #[test]
    fn a_change_is_followed() {
        assert!(goes_on([(20, true); 5000].into_iter().chain([(400, true); 600]), 0, 0) > 0.9);
    }
}
