//! A recent rate.

use crate::Time;

/// Each amount fades over this many seconds.
const WINDOW: f64 = 10.0;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RecentRate {
    recent: f64,
    at: Time,
}

impl RecentRate {
    pub fn add(&mut self, now: Time, amount: f64) {
        (self.recent, self.at) = (self.per_second(now) * WINDOW + amount, now);
    }

    pub fn per_second(&self, now: Time) -> f64 {
        self.recent * ((self.at - now).min(0.0) / WINDOW).exp() / WINDOW
    }
}
