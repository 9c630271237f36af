//! The simulated network between the gateway and the backends.

use std::collections::VecDeque;
use std::time::Duration;

/// The time that a message takes, each way.
const NETWORK_DELAY: Duration = Duration::from_millis(1);

/// The messages on their way in one direction. All take the same time, so they arrive in the order sent.
pub(super) struct Link<T> {
    /// Each with its time of arrival.
    messages: VecDeque<(Duration, T)>,
}

impl<T> Link<T> {
    pub fn new() -> Self {
        Self { messages: VecDeque::new() }
    }

    pub fn send(&mut self, now: Duration, message: T) {
        self.messages.push_back((now + NETWORK_DELAY, message));
    }

    pub fn next_arrival(&self) -> Option<Duration> {
        self.messages.front().map(|&(arrival, _)| arrival)
    }

    /// The oldest message, if it has arrived by `now`.
    pub fn receive(&mut self, now: Duration) -> Option<T> {
        if self.next_arrival()? > now {
            return None;
        }
        self.messages.pop_front().map(|(_, message)| message)
    }
}
