//! One try on one backend: tells the scheduler and the counters how it goes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use kvgate_core::{Fault, Request, Reservation, ResponseId, Route, Time};

use crate::api::watcher::{Watcher, response_id};
use crate::gateway::Gateway;
use crate::telemetry::record::{Ending, Record};
use crate::telemetry::stats::Outcome;
use crate::upstream::client::Upstream;
use crate::upstream::deadline::{Watchdog, first_limit};

/// Dropped before it is settled, it counts as cancelled by the client.
pub(crate) struct Attempt {
    pub upstream: Arc<Upstream>,
    pub watcher: Watcher,
    /// `None` for a request that does no inference.
    pub route: Option<Route>,
    /// `None` too once the engine is done with it.
    reservation: Option<Reservation>,
    gateway: Arc<Gateway>,
    watchdog: Watchdog,
    stall_timeout: f64,
    stored_as: Option<ResponseId>,
    outcome: Option<Outcome>,
    began: Time,
    sequences: u32,
    first_token_at: Option<Time>,
}

impl Attempt {
    pub fn new(
        record: &mut Record,
        upstream: Arc<Upstream>,
        admitted: Option<(Reservation, &Request)>,
    ) -> Self {
        let (mut reservation, request) = admitted.unzip();
        let placement = reservation.as_mut().map(|reservation| {
            reservation.mark_sent();
            reservation.placement
        });
        record.attempts += 1;
        record.placed = Some((upstream.clone(), placement));
        let (config, clock) = (&record.rules.config, record.gateway.clock);
        let limit =
            first_limit(config.first_byte_timeout, placement.as_ref(), request.is_some_and(|r| r.stream));
        Self {
            upstream,
            watcher: Watcher::default(),
            route: request.map(|request| request.route),
            reservation,
            gateway: record.gateway.clone(),
            watchdog: Watchdog::new(clock, clock.now(), limit),
            stall_timeout: config.stall_timeout,
            stored_as: None,
            outcome: None,
            began: record.began,
            sequences: request.map_or(1, Request::sequences),
            first_token_at: None,
        }
    }

    /// Ready, with the seconds of silence, once the backend has had all the time that it gets.
    pub fn poll_expired(&mut self, cx: &mut Context) -> Poll<f64> {
        let expiry = ready!(self.watchdog.poll(cx, || self.gateway.silence(&self.upstream.config.spec.name)));
        self.outcome = Some(Outcome::Failed);
        if expiry.engine_stalled {
            self.failed(Fault::Stalled);
        }
        Poll::Ready(expiry.seconds)
    }

    /// The reply has begun with these bytes.
    pub fn opened(&mut self, status: u16, start: &[u8]) {
        match status {
            429 | 503 => self.failed(Fault::Busy),
            // The engine is saying that it lacks the route.
            300..500 | 501 => self.unserved(Outcome::ClientError),
            // Whether the request or the backend is at fault shows only when another has had a try.
            500.. => self.unserved(Outcome::Failed),
            _ if self.route == Some(Route::Responses) => {
                self.stored_as = response_id(start).map(|id| ResponseId::named(&id));
                // A client may name it while it still streams.
                self.note_stored();
            }
            _ => {}
        }
    }

    pub fn advanced(&mut self) {
        // The responses API sends two events before the engine has done anything.
        let events =
            self.watcher.events.saturating_sub(if self.route == Some(Route::Responses) { 2 } else { 0 });
        if events > 0 || !self.watcher.is_stream {
            let now = self.gateway.clock.now();
            self.watchdog.heard(now, self.stall_timeout);
            if let Some(reservation) = self.reservation.as_mut().filter(|_| events > 0) {
                self.first_token_at.get_or_insert(now);
                // Each of SGLang's own events repeats all the text so far.
                let text = if self.route == Some(Route::Generate) { 0.0 } else { self.watcher.event_text() };
                reservation.report_progress(now, events, text);
            }
        }
    }

    pub fn finished(&mut self) {
        if self.watcher.errored && self.outcome.is_none() {
            return self.failed(Fault::Error);
        }
        self.outcome.get_or_insert(Outcome::Completed);
        self.note_stored();
        let Some(reservation) = self.reservation.take() else { return };
        let (now, usage, stats) = (self.gateway.clock.now(), self.watcher.usage, &self.upstream.stats);
        reservation.finish(now, usage);
        stats.duration.observe(now - self.began);
        let tokens = usage.output_tokens.unwrap_or(self.watcher.events) / self.sequences;
        if let Some(first) = self.first_token_at.filter(|_| tokens > 1) {
            stats.token_gap.observe((now - first) / f64::from(tokens - 1));
        }
    }

    pub fn failed(&mut self, fault: Fault) {
        self.outcome = Some(Outcome::Failed);
        if let Some(reservation) = self.reservation.take() {
            reservation.fail(fault);
        }
    }

    /// The engine is not working on it, and is not to blame.
    pub fn unserved(&mut self, outcome: Outcome) {
        self.outcome = Some(outcome);
        if let Some(reservation) = self.reservation.take() {
            reservation.unserved();
        }
    }

    pub fn ending(&mut self) -> Ending {
        // Clients hang up on seeing the last event, often before the reply's framing has ended.
        if self.watcher.ended {
            self.finished();
        }
        let outcome = self.outcome.unwrap_or(Outcome::Cancelled);
        Ending { outcome, usage: self.watcher.usage, first_token_at: self.first_token_at }
    }

    fn note_stored(&self) {
        if let Some((id, reservation)) = self.stored_as.zip(self.reservation.as_ref()) {
            let usage = self.watcher.usage;
            reservation.report_stored(
                id,
                usage.prompt_tokens.unwrap_or(0).saturating_add(usage.output_tokens.unwrap_or(0)),
            );
        }
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        let outcome = self.ending().outcome;
        self.upstream.stats.outcomes[outcome as usize].fetch_add(1, Relaxed);
        if let Some(first) = self.first_token_at {
            self.upstream.stats.ttft.observe(first - self.began);
        }
    }
}
