//! How much further memory the requests on a backend will need at their peak.
//!
//! Adding up each request's expected output would hold far too much: requests end at different times, and
//! each frees its whole context for the others to grow into. So this looks some tokens ahead, at several
//! distances, and keeps the mean and variance of the change in memory at each.

use std::ops::{AddAssign, SubAssign};

/// Tokens ahead.
pub(crate) const HORIZONS: [u32; 8] = [8, 16, 32, 64, 128, 256, 512, 1024];
/// The standard deviations of bad luck to leave room for.
const CAUTION: f64 = 1.0;

/// For each horizon, the chance that a request is still running at the one before it.
pub(crate) type Survival = [f32; HORIZONS.len()];

/// Whole numbers, so that taking a request out restores the totals exactly.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct GrowthForecast([Change; HORIZONS.len()]);

#[derive(Clone, Copy, Debug, Default)]
struct Change {
    /// If nothing ends.
    most: i64,
    mean: i64,
    variance: i64,
}

impl GrowthForecast {
    /// Of one request, which frees `held` when it ends. `growth` gives its further memory at a horizon.
    pub fn new(survival: &Survival, held: u64, growth: impl Fn(u32) -> u64) -> Self {
        Self(std::array::from_fn(|i| {
            let (running, most) = (f64::from(survival[i]), growth(HORIZONS[i]));
            // No pool is this large, and the squares of many such still add up within 63 bits.
            let size = (held + most).min(1 << 24) as f64;
            Change {
                most: most as i64,
                mean: most as i64 - ((1.0 - running) * size) as i64,
                variance: (running * (1.0 - running) * size * size) as i64,
            }
        }))
    }

    /// Of a request that is given all of `growth` from the start.
    pub fn certain(growth: u64) -> Self {
        Self([Change { most: growth as i64, mean: growth as i64, variance: 0 }; HORIZONS.len()])
    }

    /// At least `peak`, and quicker to tell.
    pub fn most(&self) -> u64 {
        self.0[HORIZONS.len() - 1].most as u64
    }

    pub fn peak(&self) -> u64 {
        let likely = |c: &Change| c.most.min(c.mean + (CAUTION * (c.variance as f64).sqrt()) as i64);
        self.0.iter().map(likely).fold(0, i64::max) as u64
    }
}

impl AddAssign<&Self> for GrowthForecast {
    fn add_assign(&mut self, other: &Self) {
        for (a, b) in self.0.iter_mut().zip(&other.0) {
            *a = Change { most: a.most + b.most, mean: a.mean + b.mean, variance: a.variance + b.variance };
        }
    }
}

impl SubAssign<&Self> for GrowthForecast {
    fn sub_assign(&mut self, other: &Self) {
        for (a, b) in self.0.iter_mut().zip(&other.0) {
            *a = Change { most: a.most - b.most, mean: a.mean - b.mean, variance: a.variance - b.variance };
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
        assert_eq!(peak_of(20, [1.0; 8]), 20 * 300);
    }

    #[test]
    fn requests_that_end_one_by_one_make_room_for_each_other() {
        let peak = peak_of(20, [1.0, 0.94, 0.88, 0.78, 0.6, 0.37, 0.14, 0.02]);
        assert!((20 * 8..20 * 32).contains(&peak), "{peak}");
    }
}
