//! How a caller interrupts a run: each driver takes a `should_stop` function, and polls it.

use std::time::Duration;

/// The real time between two calls of `should_stop`.
pub(crate) const STOP_POLL_INTERVAL: Duration = Duration::from_millis(100);
