//! Converts between tokio's clock and the scheduler's [`Time`].

use std::time::Duration;

use kvgate_core::Time;
use tokio::time::Instant;

/// Counts from the gateway's start. It reads tokio's clock, as all the relay's timers do, so a test that
/// pauses that clock controls every deadline.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    started: Instant,
}

impl Clock {
    pub fn start() -> Self {
        Self { started: Instant::now() }
    }

    pub fn now(self) -> Time {
        Time::from_seconds(self.started.elapsed().as_secs_f64())
    }

    /// The instant to set a timer for, so that it fires at `time`.
    pub fn instant_at(self, time: Time) -> Instant {
        self.started + Duration::from_secs_f64(time.seconds())
    }
}
