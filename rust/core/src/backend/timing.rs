//! A backend's time: how fast it is, how much prefill it has to do, and how that prefill is paced.
//!
//! Each flight keeps positions in the prefill queue and checkpoints for its timings. This is the only module
//! that moves them, so they stay consistent with the queue.

use slab::Slab;

use super::flight::{Checkpoint, Flight, NewFlight};
use super::pacer::Pacer;
use super::prefill_queue::{PrefillQueue, Withdrawal};
use crate::ids::FlightIndex;
use crate::predict::{SpeedModel, Work};
use crate::time::Time;

/// All streams on a backend see the same decode steps, so timing one of them this often is enough.
const TIMING_INTERVAL_SECONDS: f64 = 0.05;
/// A backend that is shunned for being slow is not timed any more, and could never show that it has
/// recovered. So its speed counts as unknown again once it has been idle for as long as this many of its
/// steps.
const IDLE_STEPS_TO_DISTRUST_SPEED: f64 = 2000.0;

/// Wherever a method takes `context_tokens`, that is the ledger's present total.
#[derive(Default)]
pub(super) struct Timing {
    speed: SpeedModel,
    prefill: PrefillQueue,
    pacer: Pacer,
    stream_timed_at: Time,
    last_busy_at: Time,
}

impl Timing {
    pub fn speed(&self) -> &SpeedModel {
        &self.speed
    }

    pub fn speed_mut(&mut self) -> &mut SpeedModel {
        &mut self.speed
    }

    pub fn prefill(&self) -> &PrefillQueue {
        &self.prefill
    }

    pub fn pacer(&self) -> &Pacer {
        &self.pacer
    }

    pub fn checkpoint(&self, at: Time, context_tokens: f64) -> Checkpoint {
        Checkpoint {
            at,
            prefill_done: self.prefill.done_up_to(at, &self.speed),
            admission_batches: self.prefill.admission_batches(),
            context_tokens,
        }
    }

    /// Charges a new flight's prefill and pace. Returns its first checkpoint, and where its prefill ends.
    pub fn admit(&mut self, now: Time, job: &NewFlight, context_tokens: f64) -> (Checkpoint, f64) {
        self.last_busy_at = now;
        self.pacer.charge(now, &self.speed, job.pace_seconds);
        let mut checkpoint = self.checkpoint(now, context_tokens);
        let prefill_end = self.prefill.enqueue(now, &self.speed, job.prefill_tokens);
        // A flight is not stalled by its own admission.
        checkpoint.admission_batches = self.prefill.admission_batches();
        (checkpoint, prefill_end)
    }

    /// Charges the prefill and pace of a sibling gateway's flight.
    pub fn admit_for_sibling(&mut self, now: Time, prefill_tokens: u64, pace_seconds: f64) {
        self.pacer.charge(now, &self.speed, pace_seconds);
        self.prefill.enqueue(now, &self.speed, prefill_tokens);
    }

    /// Learns the backend's speed from a stream that has had `events` by `at`.
    pub fn time_stream(
        &mut self,
        flights: &mut Slab<Flight>,
        position: FlightIndex,
        at: Time,
        events: u32,
        context_tokens: f64,
    ) {
        let flight = &flights[position.0];
        let (start, end) = (flight.checkpoint, self.checkpoint(at, context_tokens));
        if flight.events == 0 {
            self.prefill.confirm(at, flight.prefill_end);
            let work = start.work_until(Checkpoint { prefill_done: flight.prefill_end, ..end }, 1.0);
            // If an earlier stream has had no token yet, the engine has skipped prefill that the sample
            // counts.
            let was_overtaken =
                |other: &Flight| other.awaits_first_token() && other.prefill_end < flight.prefill_end;
            if !flights.iter().any(|(_, other)| was_overtaken(other)) {
                self.speed.observe(Work { requests: 1.0, admission_batches: 0.0, ..work }, at - start.at);
            }
        } else if at - self.stream_timed_at >= TIMING_INTERVAL_SECONDS {
            self.stream_timed_at = at;
            let steps = f64::from(events - flight.events) / f64::from(flight.request().sequences());
            let work = start.work_until(end, steps);
            // A late first token can move the estimate of the prefill done backwards.
            self.speed.observe(Work { prefill_tokens: work.prefill_tokens.max(0.0), ..work }, at - start.at);
        }
        flights[position.0].checkpoint = self.checkpoint(at, context_tokens);
    }

    /// Learns the backend's speed from a whole reply. `is_length_known` says that its `usage` gave its
    /// output.
    pub fn time_reply(&mut self, flight: &Flight, at: Time, is_length_known: bool, context_tokens: f64) {
        // A stream has been timed as it went.
        if flight.events > 0 {
            return;
        }
        self.prefill.confirm(at, flight.prefill_end);
        let (start, mut end) = (flight.checkpoint, self.checkpoint(at, context_tokens));
        if !flight.request().route.generates() {
            // An embedding ends with its own prefill, and waits for nothing that was admitted after it.
            (end.prefill_done, end.admission_batches) = (flight.prefill_end, start.admission_batches);
        } else if !is_length_known {
            return;
        }
        let work = start.work_until(end, flight.output_tokens.max(1.0));
        self.speed.observe(Work { requests: 1.0, ..work }, at - start.at);
    }

    /// Refunds the prefill, and with it the pace, that the engine will never spend on a flight which has
    /// ended early. `has_begun` says that the engine accepted the request. Returns the tokens that it did
    /// prefill.
    pub fn settle_prefill(
        &mut self,
        flights: &mut Slab<Flight>,
        position: FlightIndex,
        has_begun: bool,
        now: Time,
    ) -> u64 {
        let flight = &flights[position.0];
        let charged = flight.job.prefill_tokens as f64;
        let tokens = match (flight.events > 0, has_begun) {
            (true, _) => 0.0,
            (false, true) => {
                (flight.prefill_end - self.prefill.done_up_to(now, &self.speed)).clamp(0.0, charged)
            }
            (false, false) => charged,
        };
        if tokens > 0.0 {
            self.pacer.refund(flight.job.pace_seconds * tokens / charged);
            let withdrawal = Withdrawal { end: flight.prefill_end, tokens };
            self.prefill.withdraw(now, &self.speed, withdrawal);
            for (_, other) in flights {
                other.prefill_end = withdrawal.apply(other.prefill_end);
                other.checkpoint.prefill_done = withdrawal.apply(other.checkpoint.prefill_done);
            }
        }
        (charged - tokens) as u64
    }

    /// An engine with nothing waiting has begun every request that it counts as running. Whatever was
    /// estimated, only the newest of those, and the `uncounted` ones, can still need prefill.
    pub fn confirm_started(&mut self, flights: &Slab<Flight>, now: Time, uncounted: usize) {
        let mut starts: Vec<f64> = flights.iter().map(|(_, flight)| flight.prefill_start()).collect();
        if uncounted < starts.len() {
            let (_, &mut newest_started, _) = starts.select_nth_unstable_by(uncounted, |a, b| b.total_cmp(a));
            if newest_started > self.prefill.done_up_to(now, &self.speed) {
                self.prefill.confirm(now, newest_started);
            }
        }
    }

    /// An engine with no sequences has no prefill left before `position`.
    pub fn confirm_idle(&mut self, now: Time, position: f64) {
        self.prefill.confirm(now, position);
    }

    pub fn tick(&mut self, now: Time, is_busy: bool) {
        if is_busy {
            self.last_busy_at = now;
        } else if now - self.last_busy_at > IDLE_STEPS_TO_DISTRUST_SPEED * self.speed.step_seconds(0.0) {
            self.speed.distrust();
        }
    }
}
