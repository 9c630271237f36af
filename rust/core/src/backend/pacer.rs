//! Spaces out the prefill that a backend is given, to leave its running streams time to decode.

use crate::predict::SpeedModel;
use crate::time::Time;

/// Time that was not used for prefill is saved up for this many decode steps: about the life of a short
/// reply.
const BURST_STEPS: f64 = 50.0;

/// A leaky bucket of the backend's time. Each admission uses some up, and the next must wait until then.
#[derive(Debug, Default)]
pub(crate) struct Pacer {
    next_admission_at: Time,
}

impl Pacer {
    /// The most unused time that can be saved up.
    pub fn burst_seconds(speed: &SpeedModel) -> f64 {
        BURST_STEPS * speed.step_seconds(0.0)
    }

    pub fn allows(&self, at: Time) -> bool {
        self.next_admission_at <= at
    }

    pub(super) fn charge(&mut self, now: Time, speed: &SpeedModel, seconds: f64) {
        self.next_admission_at = self.next_admission_at.max(now - Self::burst_seconds(speed)) + seconds;
    }

    pub(super) fn refund(&mut self, seconds: f64) {
        self.next_admission_at += -seconds;
    }
}
