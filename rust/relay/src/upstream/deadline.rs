//! Gives up on a backend that has gone silent.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use kvgate_core::{Placement, Time};
use tokio::time::Sleep;

use crate::gateway::Clock;

/// A reply that is not streamed may take this long for each token, or this many of the backend's steps.
const SECONDS_A_TOKEN: f64 = 0.2;
const STEPS_A_TOKEN: f64 = 4.0;
/// The output to allow for when nothing is known to limit it.
const OPEN_OUTPUT: u64 = 32_768;
/// The limits are this many times longer while the engine is seen to work for others: a request can be
/// preempted, or wait behind traffic that bypassed the gateway.
const WHILE_PROGRESSING: f64 = 4.0;
const LONGEST: f64 = 30.0 * 86_400.0;

/// How long the start of a reply may take.
pub(crate) fn first_limit(base: f64, placement: Option<&Placement>, stream: bool) -> f64 {
    let Some(placement) = placement else { return base };
    let a_token = SECONDS_A_TOKEN.max(STEPS_A_TOKEN * placement.step_seconds);
    let output = if stream { 0 } else { placement.output_limit.unwrap_or(OPEN_OUTPUT) };
    (base + STEPS_A_TOKEN * placement.first_token_seconds + output as f64 * a_token).min(LONGEST)
}

pub(crate) struct Expiry {
    pub seconds: f64,
    /// The engine has generated nothing for anyone.
    pub engine_stalled: bool,
}

pub(crate) struct Watchdog {
    timer: Pin<Box<Sleep>>,
    limit: f64,
    heard_at: Time,
    clock: Clock,
}

impl Watchdog {
    pub fn new(clock: Clock, now: Time, limit: f64) -> Self {
        Self { timer: Box::pin(tokio::time::sleep_until(clock.at(now + limit))), limit, heard_at: now, clock }
    }

    /// The timer is left alone for each event, and set again only when it fires or the limit shortens.
    pub fn heard(&mut self, now: Time, limit: f64) {
        self.heard_at = now;
        if limit < std::mem::replace(&mut self.limit, limit) {
            self.timer.as_mut().reset(self.clock.at(now + limit));
        }
    }

    /// `silence` gives the seconds since the engine was last seen to generate.
    pub fn poll(&mut self, cx: &mut Context, silence: impl Fn() -> Option<f64>) -> Poll<Expiry> {
        loop {
            ready!(self.timer.as_mut().poll(cx));
            let now = self.clock.now();
            let seconds = now - self.heard_at;
            let mut left = self.limit - seconds;
            if left <= 0.0 {
                let engine_left = self.limit - silence().unwrap_or(self.limit);
                left = engine_left.min(WHILE_PROGRESSING * self.limit - seconds);
                if left <= 0.0 {
                    return Poll::Ready(Expiry { seconds, engine_stalled: engine_left <= 0.0 });
                }
            }
            self.timer.as_mut().reset(self.clock.at(now) + Duration::from_secs_f64(left));
        }
    }
}
