//! How much more memory the requests on a backend will need at their peak.
//!
//! Adding up each request's expected output would reserve far too much. Requests end at different times, and
//! each frees its whole context for the others to grow into. So the forecast looks ahead by several numbers
//! of decode steps (the horizons), and keeps the mean and variance of the change in memory at each.

use std::ops::{AddAssign, SubAssign};

use crate::predict::{HORIZON_TOKENS, Survival};

/// How many standard deviations above the mean the forecast leaves room for.
const SAFETY_STD_DEVS: f64 = 1.0;
/// No KV cache is this large, and the squares of many such sizes still add up within 63 bits.
const MAX_REQUEST_KV_TOKENS: u64 = 1 << 24;
const MAX_VARIANCE: i64 = MAX_REQUEST_KV_TOKENS.pow(2) as i64;

/// The change in memory at each horizon, for one request or for the sum of many.
///
/// It is kept in whole numbers, so that subtracting a request restores the sum exactly.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct GrowthForecast([Change; HORIZON_TOKENS.len()]);

/// In KV tokens. The mean is negative where requests are expected to free more than they grow.
#[derive(Clone, Copy, Debug, Default)]
struct Change {
    if_none_ends: i64,
    mean: i64,
    variance: i64,
}

impl GrowthForecast {
    /// For one request, which frees `freed_at_end` KV tokens of what it has now when it ends.
    /// `growth_after` gives its further KV tokens after a number of decode steps.
    pub fn new(survival: &Survival, freed_at_end: u64, growth_after: impl Fn(u32) -> u64) -> Self {
        Self(std::array::from_fn(|horizon| {
            let chance_running = f64::from(survival[horizon]);
            let growth = growth_after(HORIZON_TOKENS[horizon]);
            let size = (freed_at_end + growth).min(MAX_REQUEST_KV_TOKENS) as f64;
            Change {
                if_none_ends: growth as i64,
                mean: growth as i64 - ((1.0 - chance_running) * size) as i64,
                variance: (chance_running * (1.0 - chance_running) * size * size) as i64,
            }
        }))
    }

    /// For a request that has all of `growth` reserved from the start.
    pub fn certain(growth: u64) -> Self {
        let growth = growth as i64;
        Self([Change { if_none_ends: growth, mean: growth, variance: 0 }; HORIZON_TOKENS.len()])
    }

    /// For `count` independent requests like this one.
    pub fn times(self, count: u32) -> Self {
        let count = i64::from(count);
        Self(self.0.map(|change| Change {
            if_none_ends: change.if_none_ends * count,
            mean: change.mean * count,
            variance: change.variance.saturating_mul(count).min(MAX_VARIANCE),
        }))
    }

    /// The growth if no request ends. It is never below [`Self::peak`], and is quicker to compute.
    pub fn upper_bound(&self) -> u64 {
        self.0[HORIZON_TOKENS.len() - 1].if_none_ends as u64
    }

    /// The KV tokens to reserve: the likely growth at whichever horizon it is highest.
    pub fn peak(&self) -> u64 {
        let likely_growth = |change: &Change| {
            let bad_luck = (SAFETY_STD_DEVS * (change.variance as f64).sqrt()) as i64;
            (change.mean + bad_luck).min(change.if_none_ends)
        };
        self.0.iter().map(likely_growth).fold(0, i64::max) as u64
    }
}

impl AddAssign<&Self> for GrowthForecast {
    fn add_assign(&mut self, other: &Self) {
        for (sum, change) in self.0.iter_mut().zip(&other.0) {
            sum.if_none_ends += change.if_none_ends;
            sum.mean += change.mean;
            sum.variance += change.variance;
        }
    }
}

impl SubAssign<&Self> for GrowthForecast {
    fn sub_assign(&mut self, other: &Self) {
        for (sum, change) in self.0.iter_mut().zip(&other.0) {
            sum.if_none_ends -= change.if_none_ends;
            sum.mean -= change.mean;
            sum.variance -= change.variance;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peak_of(requests: usize, survival: Survival) -> u64 {
        let mut all = GrowthForecast::default();
        (0..requests)
            .for_each(|_| all += &GrowthForecast::new(&survival, 1000, |ahead| ahead.min(300).into()));
        all.peak()
    }

    #[test]
    fn requests_that_all_go_on_need_all_of_their_growth() {
        assert_eq!(peak_of(20, [1.0; 10]), 20 * 300);
    }

    #[test]
    fn requests_that_end_one_by_one_make_room_for_each_other() {
        let peak = peak_of(20, [1.0, 0.94, 0.88, 0.78, 0.6, 0.37, 0.14, 0.02, 0.0, 0.0]);
        assert!((20 * 8..20 * 32).contains(&peak), "{peak}");
    }
}
