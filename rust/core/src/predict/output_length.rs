//! Learns how long outputs run, as the chance of ending in each of a series of ranges.
//!
//! A request counts for every range that it gets through, so one that is still running, was cancelled
//! or hit its limit is evidence too. Counting finished requests alone would be biased short.

use std::sync::LazyLock;

use crate::memory::growth::{HORIZONS, Survival};

const RANGES: usize = 36;
/// Where each range ends: every one is 1.41 times the last.
static EDGES: LazyLock<[f32; RANGES]> =
    LazyLock::new(|| std::array::from_fn(|range| (4.0 * 2f32.powf(range as f32 / 2.0)).round()));
/// Imagined requests that got through every range, so that no evidence means the full reserve.
const PRIOR: f32 = 3.0;
/// A range remembers about this many requests.
const MEMORY: f32 = 200.0;

#[derive(Clone, Debug)]
pub(crate) struct OutputLengths {
    entered: [f32; RANGES],
    ended: [f32; RANGES],
}

impl Default for OutputLengths {
    fn default() -> Self {
        Self { entered: [0.0; RANGES], ended: [0.0; RANGES] }
    }
}

fn range_of(tokens: u32) -> usize {
    EDGES.partition_point(|&edge| edge <= tokens as f32).min(RANGES - 1)
}

impl OutputLengths {
    /// An output has grown from `from` tokens to `to`, and `stopped` there of its own accord or not.
    pub fn observe(&mut self, from: u32, to: u32, stopped: bool) {
        let last = range_of(to);
        for range in range_of(from)..last + usize::from(stopped) {
            let keep = (MEMORY / (self.entered[range] + 1.0)).min(1.0);
            self.entered[range] = (self.entered[range] + 1.0) * keep;
            self.ended[range] = (self.ended[range] + f32::from(range == last)) * keep;
        }
    }

    pub fn has_evidence(&self) -> bool {
        self.entered[0] >= 20.0
    }

    /// The chances that an output which has reached `so_far` goes on. It cannot end before `at_least`.
    pub fn survival(&self, so_far: u32, at_least: u32) -> Survival {
        let (mut at, mut running) = (so_far.max(at_least) as f32, 1.0);
        let mut range = range_of(so_far.max(at_least));
        std::array::from_fn(|i| {
            let stop = so_far as f32 + i.checked_sub(1).map_or(0.0, |before| HORIZONS[before] as f32);
            while at < stop && range < RANGES {
                let start = range.checked_sub(1).map_or(0.0, |before| EDGES[before]);
                let ending = self.ended[range] / (self.entered[range] + PRIOR) / (EDGES[range] - start);
                let next = EDGES[range].min(stop).max(at);
                // Those that end in a range do so evenly over it.
                running *= (1.0 - ending * (next - start)) / (1.0 - ending * (at - start));
                (at, range) = (next, range + usize::from(next >= EDGES[range]));
            }
            running.clamp(0.0, 1.0)
        })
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
