//! Gives up on a backend that has gone silent, before its reply or in the middle of it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use kvgate_core::{Placement, Time};
use tokio::time::{Sleep, sleep_until};

use crate::clock::Clock;

/// A backend may be this many times slower than the scheduler expects, in prefill and in decode.
const ALLOWED_SLOWDOWN: f64 = 4.0;
/// A reply that is not streamed gets at least this long for each token that it may generate.
const MIN_SECONDS_PER_TOKEN: f64 = 0.2;
/// The output to allow for when nothing is known to limit it.
const UNLIMITED_OUTPUT_TOKENS: u64 = 32_768;
/// Thirty days. It keeps an absurd output limit from overflowing the timer.
const MAX_LIMIT_SECONDS: f64 = 30.0 * 86_400.0;
/// While the engine is generating for other clients, a limit stretches to this many times its length. The
/// request may have been preempted, or be waiting behind traffic that bypassed the gateway.
const EXTENSION_WHILE_ENGINE_WORKS: f64 = 4.0;
/// The timer is never set for sooner than this.
const MIN_TIMER_SECONDS: f64 = 1e-6;

/// How long an admitted request may wait for the start of its reply. If that is not streamed, it starts only
/// after the last token.
pub(crate) fn first_byte_limit_seconds(
    first_byte_timeout: f64,
    placement: &Placement,
    is_streamed: bool,
) -> f64 {
    let prefill_seconds = ALLOWED_SLOWDOWN * placement.first_token_seconds;
    let seconds_per_token = MIN_SECONDS_PER_TOKEN.max(ALLOWED_SLOWDOWN * placement.step_seconds);
    let tokens = if is_streamed { 0 } else { placement.output_limit.unwrap_or(UNLIMITED_OUTPUT_TOKENS) };
    (first_byte_timeout + prefill_seconds + tokens as f64 * seconds_per_token).min(MAX_LIMIT_SECONDS)
}

/// A deadline that has passed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Expiry {
    /// How long this request has heard nothing.
    pub silent_seconds: f64,
    /// The engine has generated nothing for any other client either.
    pub engine_stalled: bool,
}

/// The limit on how long one attempt may hear nothing from its backend.
pub(crate) struct SilenceDeadline {
    /// It may be set for earlier than the deadline, but never for later.
    timer: Pin<Box<Sleep>>,
    limit_seconds: f64,
    last_heard: Time,
    clock: Clock,
}

impl SilenceDeadline {
    pub fn start(clock: Clock, limit_seconds: f64) -> Self {
        let now = clock.now();
        let timer = Box::pin(sleep_until(clock.instant_at(now + limit_seconds)));
        Self { timer, limit_seconds, last_heard: now, clock }
    }

    /// Starts the silence afresh, with a new limit. This is called for every event, so it moves the timer
    /// only if the limit has shortened. Otherwise the timer fires early, and `poll` sets it again.
    pub fn restart(&mut self, now: Time, limit_seconds: f64) {
        if limit_seconds < self.limit_seconds {
            self.timer.as_mut().reset(self.clock.instant_at(now + limit_seconds));
        }
        self.limit_seconds = limit_seconds;
        self.last_heard = now;
    }

    /// `engine_silence` gives the seconds since the engine was last seen to generate for any client. It is
    /// called only once the limit has passed.
    pub fn poll(&mut self, cx: &mut Context, engine_silence: impl Fn() -> Option<f64>) -> Poll<Expiry> {
        loop {
            ready!(self.timer.as_mut().poll(cx));
            let now = self.clock.now();
            let silent_seconds = now - self.last_heard;
            let mut seconds_left = self.limit_seconds - silent_seconds;
            if seconds_left <= 0.0 {
                let until_engine_stalls =
                    engine_silence().map_or(0.0, |seconds| self.limit_seconds - seconds);
                let until_extension_ends = EXTENSION_WHILE_ENGINE_WORKS * self.limit_seconds - silent_seconds;
                seconds_left = until_engine_stalls.min(until_extension_ends);
                if seconds_left <= 0.0 {
                    return Poll::Ready(Expiry {
                        silent_seconds,
                        engine_stalled: until_engine_stalls <= 0.0,
                    });
                }
            }
            // A remainder that rounds to no time at all would make the timer fire again without the clock
            // moving.
            self.timer.as_mut().reset(self.clock.instant_at(now + seconds_left.max(MIN_TIMER_SECONDS)));
        }
    }
}
