//! A point in time. The core reads no clock: its caller passes the time into every method that needs it.

use std::cmp::Ordering;
use std::ops::{Add, AddAssign, Sub};

/// A point on the caller's monotonic clock. Durations are plain `f64` seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Time(f64);

impl Time {
    /// When the caller's clock started.
    pub const START: Self = Self(0.0);

    pub const fn from_seconds(since_start: f64) -> Self {
        Self(since_start)
    }

    /// Seconds since [`Time::START`].
    pub const fn seconds(self) -> f64 {
        self.0
    }

    /// Drops what is finer than a microsecond. A timer counts whole nanoseconds, so one set for an exact
    /// time could fire just before it, find nothing due, and be set for the same time again.
    pub(crate) fn truncated_to_microseconds(self) -> Self {
        Self((self.0 * 1e6).trunc() / 1e6)
    }

    pub(crate) fn whole_milliseconds(self) -> i64 {
        (self.0 * 1e3) as i64
    }
}

impl Add<f64> for Time {
    type Output = Self;

    fn add(self, seconds: f64) -> Self {
        Self(self.0 + seconds)
    }
}

impl AddAssign<f64> for Time {
    fn add_assign(&mut self, seconds: f64) {
        self.0 += seconds;
    }
}

impl Sub<f64> for Time {
    type Output = Self;

    fn sub(self, seconds: f64) -> Self {
        Self(self.0 - seconds)
    }
}

impl Sub for Time {
    /// Seconds.
    type Output = f64;

    fn sub(self, earlier: Self) -> f64 {
        self.0 - earlier.0
    }
}

impl Ord for Time {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.total_cmp(&other.0)
    }
}

impl PartialOrd for Time {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Time {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Time {}
