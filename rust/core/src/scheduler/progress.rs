//! Follows requests in flight: keeps their charges current, and learns from how they go.

use std::cmp::Reverse;

use super::{Scheduler, lengths_for};
use crate::Time;
use crate::backend::state::PRESUME_EVERY;
use crate::job::reservation::{Fault, FlightEnd, FlightEvent, StreamProgress, Usage};
use crate::memory::reserve::OutputForecast;
use crate::predict::output_length::OutputLengths;
use crate::predict::speed::Work;
use crate::siblings::SiblingEvent;

/// Streams on one backend all see the same steps, so timing one in this many seconds is enough.
const TIME_EVERY: f64 = 0.05;
/// Few tokenizers average more bytes a token, so an event with more text holds several.
const BYTES_A_TOKEN: f64 = 5.0;
/// An expected hit this long that comes back as no hit at all is not a matter of block rounding.
const SURE_HIT: u64 = 512;

impl Scheduler {
    pub(super) fn read_notes(&mut self, now: Time) {
        let mut notes = std::mem::take(&mut self.notes);
        self.mailbox.swap(&mut notes);
        for note in notes.drain(..) {
            match note {
                FlightEvent::Left { ticket } => drop(self.queue.remove(ticket)),
                FlightEvent::Stored { response, backend, tokens } => {
                    self.responses.put(response, (backend, tokens));
                    self.tell_others(|| SiblingEvent::Stored { backend, response, tokens });
                }
                FlightEvent::Progress { backend, flight, at, progress } => {
                    self.advance(backend, flight, at, progress)
                }
                FlightEvent::Ended { backend, flight, end, progress } => {
                    self.end(now, backend, flight, end, progress)
                }
            }
        }
        self.notes = notes;

        while let Some(&Reverse((at, slot, id))) = self.awaiting_abort.peek()
            && at <= now
        {
            self.awaiting_abort.pop();
            self.release_flight(now, slot, id, self.fleet.backends[slot].flights[id].output > 0.0);
        }
    }

    /// A reply that is not streamed shows nothing until it ends, so it is advanced by the learned speed.
    pub(super) fn presume_progress(&mut self, now: Time, slot: usize) {
        let Some(backend) = self.fleet.backends.get_mut(slot) else { return };
        let elapsed = now - backend.presumed_at;
        if elapsed < PRESUME_EVERY {
            return;
        }
        backend.presumed_at = now;
        let (done, step) = (backend.speed.done(now), backend.speed.step(backend.context()));
        let silent =
            backend.flights.iter().filter(|(_, f)| !f.request.stream && !f.abandoned && f.mark <= done);
        for id in silent.map(|(id, _)| id).collect::<Vec<_>>() {
            let backend = &mut self.fleet.backends[slot];
            let flight = &mut backend.flights[id];
            let stalled =
                backend.speed.stall(backend.joins - flight.since.joins, done - flight.since.prefill_done);
            let steps = (now - flight.since.at - stalled) / step;
            let limit = backend.spec.max_tokens(&flight.request).unwrap_or(u32::MAX);
            flight.output = steps.clamp(flight.output, flight.output + elapsed / step).min(limit.into());
            if backend.speed.samples > 0 {
                self.learn_length(slot, id, false);
            }
            self.recharge(slot, id);
        }
    }

    fn advance(&mut self, slot: usize, id: usize, at: Time, progress: StreamProgress) {
        let backend = &mut self.fleet.backends[slot];
        backend.health.succeeded(at);
        let flight = &backend.flights[id];
        let (since, mark, before) = (flight.since, flight.mark, flight.progress.events);
        let context = (since.context + backend.context()) / 2.0;
        if before == 0 {
            backend.speed.reached(at, mark);
            let work =
                Work { requests: 1.0, steps: 1.0, context, prefill: mark - since.prefill_done, joins: 0.0 };
            backend.speed.observe(work, at - since.at);
        } else if at - backend.timed_at >= TIME_EVERY {
            backend.timed_at = at;
            let steps = f64::from(progress.events - before) / f64::from(flight.request.sequences());
            let prefill = (backend.speed.done(at) - since.prefill_done).max(0.0);
            let joins = backend.joins - since.joins;
            backend.speed.observe(Work { requests: 0.0, steps, context, prefill, joins }, at - since.at);
        }
        backend.flights[id].since = backend.checkpoint(at);
        self.count_events(slot, id, progress);
        self.learn_length(slot, id, false);
        self.recharge(slot, id);
    }

    fn end(&mut self, now: Time, slot: usize, id: usize, end: FlightEnd, progress: StreamProgress) {
        self.count_events(slot, id, progress);
        self.update_health(now, slot, id, end);
        let backend = &mut self.fleet.backends[slot];
        match end {
            FlightEnd::Unserved | FlightEnd::Failed(Fault::Busy | Fault::Error) => {
                self.release_flight(now, slot, id, false)
            }
            FlightEnd::Abandoned | FlightEnd::Failed(Fault::Broken | Fault::Stalled) => {
                let flight = &mut backend.flights[id];
                let (streamed, silent) = backend.spec.abort_lag;
                let lag = if flight.request.stream { streamed } else { silent };
                flight.abandoned = true;
                self.awaiting_abort.push(Reverse(((now + lag).truncated_to_microseconds(), slot, id)));
            }
            FlightEnd::Finished { at, usage } => {
                self.learn_from_reply(slot, id, at, usage);
                self.release_flight(now, slot, id, true);
            }
        }
    }

    fn release_flight(&mut self, now: Time, slot: usize, id: usize, computed: bool) {
        let ended = self.fleet.backends[slot].release(id, computed, now);
        self.tell_others(|| ended);
    }

    fn update_health(&mut self, now: Time, slot: usize, id: usize, end: FlightEnd) {
        let backend = &mut self.fleet.backends[slot];
        match end {
            _ if backend.flights[id].generation != backend.generation => {}
            FlightEnd::Finished { .. } => backend.health.succeeded(now),
            FlightEnd::Failed(Fault::Busy) => backend.health.busy(now),
            FlightEnd::Failed(fault) => {
                if backend.health.failed() || fault == Fault::Stalled {
                    self.fleet.eject(slot, now);
                }
            }
            FlightEnd::Unserved | FlightEnd::Abandoned => {}
        }
    }

    fn learn_from_reply(&mut self, slot: usize, id: usize, at: Time, usage: Usage) {
        let backend = &mut self.fleet.backends[slot];
        let context = backend.context();
        let flight = &mut backend.flights[id];
        let (request, events) = (&flight.request, flight.progress.events);
        if let Some(family) = self.fleet.families.get_mut(&flight.family) {
            if let Some(tokens) = usage.prompt_tokens.filter(|_| request.calibrates()) {
                family.estimator.observe(&request.prompts[0], tokens);
                family.counted_at = Some(at);
            }
            if let Some(tokens) = usage.output_tokens.filter(|_| events >= 16) {
                let ratio = (f64::from(tokens) / f64::from(events)).max(1.0);
                let mean = family.tokens_an_event.get_or_insert(ratio);
                *mean += 0.1 * (ratio - *mean);
            }
        }
        // The engine evicts in the same order as the index, so all that is older has gone too.
        if let Some((tokens, last_used)) = flight.expected_hit
            && usage.cached_tokens == Some(0)
            && tokens >= SURE_HIT.max(2 * backend.spec.cost.block)
        {
            backend.index.expire(last_used);
        }

        if let Some(tokens) = usage.output_tokens {
            flight.output = f64::from(tokens) / f64::from(request.sequences());
        }
        let embedding = !request.route.generates();
        if events == 0 {
            backend.speed.reached(at, flight.mark);
            if embedding || usage.output_tokens.is_some() {
                let done = if embedding { flight.mark } else { backend.speed.done(at) };
                let (since, steps) = (flight.since, flight.output.max(1.0));
                let (context, prefill) = ((since.context + context) / 2.0, done - since.prefill_done);
                let joins = if embedding { 0.0 } else { backend.joins - since.joins };
                backend.speed.observe(Work { requests: 1.0, steps, context, prefill, joins }, at - since.at);
            }
        }
        if !embedding && (events > 0 || usage.output_tokens.is_some()) {
            // Counts from events are rough, so an output near its limit is taken to have hit it.
            let stopped =
                backend.spec.max_tokens(request).is_none_or(|most| flight.output < 0.9 * f64::from(most));
            self.learn_length(slot, id, stopped);
        }
    }

    fn count_events(&mut self, slot: usize, id: usize, progress: StreamProgress) {
        let flight = &mut self.fleet.backends[slot].flights[id];
        if progress.events > 0 {
            let learned = self.fleet.families.get(&flight.family).and_then(|family| family.tokens_an_event);
            let each = learned.unwrap_or((f64::from(progress.event_text) / BYTES_A_TOKEN).max(1.0));
            flight.output = f64::from(progress.events) * each / f64::from(flight.request.sequences());
            flight.progress = progress;
        }
    }

    fn learn_length(&mut self, slot: usize, id: usize, stopped: bool) {
        let flight = &mut self.fleet.backends[slot].flights[id];
        let (from, to) = (flight.reported, flight.reported.max(flight.output as u32));
        flight.reported = to;
        // A forced length says nothing of where the model stops.
        if flight.request.min_tokens == 0 {
            for tenant in [None, Some(flight.tenant)] {
                self.lengths
                    .get_or_insert_mut((flight.family, tenant), OutputLengths::default)
                    .observe(from, to, stopped);
            }
        }
    }

    fn recharge(&mut self, slot: usize, id: usize) {
        let backend = &mut self.fleet.backends[slot];
        let flight = &backend.flights[id];
        let lengths = lengths_for(&self.lengths, flight.family, flight.tenant);
        let limit = backend.spec.max_tokens(&flight.request).unwrap_or(u32::MAX);
        let so_far = (flight.output as u32).min(limit);
        let forecast = OutputForecast::new(&self.config, lengths, &flight.request, so_far);
        let reserve = forecast.reserve(&backend.spec, backend.progress_lag_tokens(&flight.request));
        backend.flights[id].output = backend.flights[id].output.min(limit.into());
        backend.recharge(id, &reserve);
    }
}
