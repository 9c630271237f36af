//! An exponentially weighted rate.

use crate::time::Time;

/// An amount's weight falls to 1/e in this time.
const DECAY_SECONDS: f64 = 10.0;

/// How much of something has happened each second, over about the last ten seconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RecentRate {
    decayed_sum: f64,
    updated_at: Time,
}

impl RecentRate {
    pub fn add(&mut self, now: Time, amount: f64) {
        self.decayed_sum = self.per_second(now) * DECAY_SECONDS + amount;
        self.updated_at = now;
    }

    pub fn take_back(&mut self, now: Time, amount: f64) {
        self.add(now, -amount);
        self.decayed_sum = self.decayed_sum.max(0.0);
    }

    pub fn per_second(&self, now: Time) -> f64 {
        let age = (now - self.updated_at).max(0.0);
        self.decayed_sum * (-age / DECAY_SECONDS).exp() / DECAY_SECONDS
    }
}
