//! Learns how long outputs run: a censored survival estimate, in the manner of a life table.
//!
//! Lengths are divided into ranges, and each range keeps the fraction of the outputs that ended in it. An
//! output counts in every range that it gets through, so one that is still running, was cancelled or hit its
//! limit is evidence too. Counting only finished outputs would be biased towards short ones.

use std::sync::LazyLock;

/// The distances ahead, in output tokens, at which a request's future is forecast.
pub(crate) const HORIZON_TOKENS: [u32; 10] = [8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096];
/// Up to this far ahead, an output with a tight limit is expected to go on unless there is evidence that such
/// outputs end. Further ahead it takes evidence that they go on. A new gateway would otherwise reserve all of
/// a large `max_tokens`.
const NEAR_TOKENS: u32 = 1024;
/// The fraction of the imagined outputs that end in each range further ahead than that: half for each
/// doubling.
const FAR_PRIOR_ENDING_FRACTION: f32 = 0.3;
/// A limit beyond the near part, or none, says nothing of an output's length. This fraction of the imagined
/// outputs of such a request ends in each near range, from the minimum length on.
const LOOSE_LIMIT_PRIOR_ENDING_FRACTION: f32 = 0.15;
const MIN_PRIOR_ENDING_TOKENS: f32 = 64.0;

/// For each horizon, the chance that a request is still running on its way there: at [`checked_at`].
pub(crate) type Survival = [f32; HORIZON_TOKENS.len()];

/// How far ahead a request's survival is taken for a horizon. For a near one that is the horizon before it,
/// since a request that ends anywhere between the two has grown first.
fn checked_at(horizon: usize) -> u32 {
    match HORIZON_TOKENS[horizon] {
        far if far > NEAR_TOKENS => far,
        _ => horizon.checked_sub(1).map_or(0, |before| HORIZON_TOKENS[before]),
    }
}

const RANGES: usize = 36;
/// The length in tokens at which each range ends: 4 for the first, and then 1.41 times the one before.
static RANGE_ENDS: LazyLock<[f32; RANGES]> =
    LazyLock::new(|| std::array::from_fn(|range| (4.0 * 2f32.powf(range as f32 / 2.0)).round()));
/// Each range starts with this many imagined outputs, which stand in for evidence until there is some.
const PRIOR_OUTPUTS: f32 = 3.0;
/// A range remembers about this many of the latest outputs, so that the estimate follows a change.
const REMEMBERED_OUTPUTS: f32 = 200.0;
const MIN_OUTPUTS_FOR_EVIDENCE: f32 = 20.0;
/// The forecast is checked against as many of the latest outputs as were expected to give this many ends.
const CHECKED_ENDS: f32 = 12.0;
/// By chance alone, the ends in such a check can fall short of those expected by about this factor.
const CHECK_TOLERANCE: f32 = 2.0;

/// The output lengths of one model, or of one tenant's requests to it.
#[derive(Clone, Debug)]
pub(crate) struct OutputLengths {
    /// For each range, the outputs that got through it or ended in it.
    observed: [f32; RANGES],
    /// For each range, the outputs that ended in it.
    ended: [f32; RANGES],
    /// The ends that the estimate expected of the latest outputs, and those that came. When running outputs
    /// outlive the forecast, this shows long before the ranges' own counts have moved.
    recent_expected_ends: f32,
    recent_ends: f32,
}

impl Default for OutputLengths {
    fn default() -> Self {
        Self { observed: [0.0; RANGES], ended: [0.0; RANGES], recent_expected_ends: 0.0, recent_ends: 0.0 }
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
            self.recent_expected_ends += self.ended[range] / (self.observed[range] + PRIOR_OUTPUTS);
            self.recent_ends += f32::from(range == last);
            let forgetting = (CHECKED_ENDS / self.recent_expected_ends.max(self.recent_ends)).min(1.0);
            self.recent_expected_ends *= forgetting;
            self.recent_ends *= forgetting;

            let decay = (REMEMBERED_OUTPUTS / (self.observed[range] + 1.0)).min(1.0);
            self.observed[range] = (self.observed[range] + 1.0) * decay;
            self.ended[range] = (self.ended[range] + f32::from(range == last)) * decay;
        }
    }

    pub fn has_evidence(&self) -> bool {
        self.observed[0] >= MIN_OUTPUTS_FOR_EVIDENCE
    }

    /// The chances that an output of `so_far` tokens goes on. `min_tokens` and `max_tokens` are the
    /// request's own limits.
    pub fn survival(&self, so_far: u32, min_tokens: u32, max_tokens: Option<u32>) -> Survival {
        let mut length = so_far.max(min_tokens) as f32;
        let mut range = range_of(so_far.max(min_tokens));
        let mut chance = 1.0;
        let is_limit_loose = max_tokens.is_none_or(|limit| limit > NEAR_TOKENS);
        let near_end = so_far as f32 + NEAR_TOKENS as f32;
        let trust = ((CHECK_TOLERANCE * self.recent_ends + 1.0) / (self.recent_expected_ends + 1.0)).min(1.0);
        std::array::from_fn(|horizon| {
            let goal = so_far as f32 + checked_at(horizon) as f32;
            while length < goal && range < RANGES {
                let is_far = length >= near_end;
                let next = RANGE_ENDS[range].min(if is_far { goal } else { goal.min(near_end) }).max(length);
                let prior_ending_fraction = if is_far {
                    FAR_PRIOR_ENDING_FRACTION
                } else if is_limit_loose && length >= MIN_PRIOR_ENDING_TOKENS {
                    LOOSE_LIMIT_PRIOR_ENDING_FRACTION
                } else {
                    0.0
                };
                let prior_ended = prior_ending_fraction * PRIOR_OUTPUTS;
                let ending =
                    (trust * self.ended[range] + prior_ended) / (self.observed[range] + PRIOR_OUTPUTS);
                chance *= survival_within(range, ending, next) / survival_within(range, ending, length);
                length = next;
                range += usize::from(next >= RANGE_ENDS[range]);
            }
            chance.clamp(0.0, 1.0)
        })
    }
}

/// The chance that an output which enters `range` reaches `length`, if `ending_fraction` of them end in that
/// range. They are taken to end evenly over it.
fn survival_within(range: usize, ending_fraction: f32, length: f32) -> f32 {
    let start = range.checked_sub(1).map_or(0.0, |before| RANGE_ENDS[before]);
    1.0 - ending_fraction / (RANGE_ENDS[range] - start) * (length - start)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The chance of going on for 128 tokens more.
    fn goes_on(outputs: impl IntoIterator<Item = (u32, bool)>, so_far: u32, at_least: u32) -> f32 {
        let mut lengths = OutputLengths::default();
        outputs.into_iter().for_each(|(tokens, stopped)| lengths.observe(0, tokens, stopped));
        lengths.survival(so_far, at_least, Some(1024))[5]
    }

    #[test]
    fn without_evidence_nothing_is_expected_to_end() {
        assert_eq!(OutputLengths::default().survival(10, 0, Some(1024))[..8], [1.0; 8]);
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
