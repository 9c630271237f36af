//! A backend's time: how fast it is, how much prefill it has to do, and how that prefill is paced.
//!
//! Each flight keeps positions in the prefill queue and checkpoints for its timings. This is the only module
//! that moves them, so they stay consistent with the queue.

use std::collections::VecDeque;

use slab::Slab;

use super::flight::{Checkpoint, Flight, NewFlight};
use super::pacer::Pacer;
use super::prefill_queue::{PrefillQueue, Withdrawal};
use crate::ids::FlightIndex;
use crate::memory::Leg;
use crate::predict::{HandoverModel, SpeedModel, Work};
use crate::siblings::SiblingFlight;
use crate::time::Time;

/// All streams on a backend see the same decode steps, so timing one of them this often is enough.
const TIMING_INTERVAL_SECONDS: f64 = 0.05;
/// A backend that is shunned for being slow is not timed any more, and could never show that it has
/// recovered. So its speed counts as unknown again once it has been idle for as long as this many of its
/// steps.
const IDLE_STEPS_TO_DISTRUST_SPEED: f64 = 2000.0;
/// Far more than the backlog of an engine should ever have.
const MAX_SIBLING_PREFILLS: usize = 1024;

/// What one flight added to the prefill queue, where it ends at the position `end`, and to the pacer.
#[derive(Clone, Copy)]
struct PrefillCharge {
    end: f64,
    tokens: f64,
    pace_seconds: f64,
}

/// Wherever a method takes `context_tokens`, that is the ledger's present total.
#[derive(Default)]
pub(super) struct Timing {
    speed: SpeedModel,
    handover: HandoverModel,
    prefill: PrefillQueue,
    pacer: Pacer,
    /// Of the siblings' flights whose prefill is not thought to be done, oldest first.
    sibling_prefills: VecDeque<(SiblingFlight, PrefillCharge)>,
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

    pub fn handover(&self) -> &HandoverModel {
        &self.handover
    }

    pub fn prefill(&self) -> &PrefillQueue {
        &self.prefill
    }

    pub fn pacer(&self) -> &Pacer {
        &self.pacer
    }

    /// The fraction of the engine's time that goes to prefill and to reading contexts. The rest is the fixed
    /// cost of its steps, which fewer sequences would not shorten.
    pub fn crowding(&self, now: Time, context_tokens: f64) -> f64 {
        let decode_fraction = (1.0 - self.prefill.utilization(now)).max(0.0);
        1.0 - decode_fraction * self.speed.step_seconds(0.0) / self.speed.step_seconds(context_tokens)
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
        let prefill_end = self.prefill.enqueue(now, &self.speed, job.prefill_tokens());
        // A flight is not stalled by its own admission.
        checkpoint.admission_batches = self.prefill.admission_batches();
        (checkpoint, prefill_end)
    }

    /// Charges the prefill and pace of a sibling gateway's flight.
    pub fn admit_for_sibling(
        &mut self,
        now: Time,
        flight: SiblingFlight,
        prefill_tokens: u64,
        pace_seconds: f64,
    ) {
        self.pacer.charge(now, &self.speed, pace_seconds);
        let end = self.prefill.enqueue(now, &self.speed, prefill_tokens);
        let done = self.prefill.done_up_to(now, &self.speed);
        while self.sibling_prefills.len() >= MAX_SIBLING_PREFILLS
            || self.sibling_prefills.front().is_some_and(|(_, charge)| charge.end <= done)
        {
            self.sibling_prefills.pop_front();
        }
        self.sibling_prefills
            .push_back((flight, PrefillCharge { end, tokens: prefill_tokens as f64, pace_seconds }));
    }

    /// Refunds what is left of the prefill of a sibling's flight which has ended without it.
    pub fn settle_sibling_prefill(&mut self, flights: &mut Slab<Flight>, flight: SiblingFlight, now: Time) {
        let position = self.sibling_prefills.iter().position(|&(other, _)| other == flight);
        if let Some((_, charge)) = position.and_then(|position| self.sibling_prefills.remove(position)) {
            self.refund(flights, charge, self.tokens_left(charge, now), now);
        }
    }

    /// Starts the clock of a decode leg, whose prefill leg ended `at`. Returns the seconds until it is expected
    /// to have its KV.
    pub fn hand_over(&self, flight: &mut Flight, at: Time, context_tokens: f64) -> f64 {
        let seconds = self.handover.seconds(flight.job.missing_tokens);
        if flight.events == 0 {
            flight.checkpoint = Checkpoint { at: at + seconds, ..self.checkpoint(at, context_tokens) };
        }
        flight.handed_over_at = Some(at);
        seconds
    }

    /// Learns the backend's speed from a stream that has had `new_tokens` since its last report, by `at`.
    pub fn time_stream(
        &mut self,
        flights: &mut Slab<Flight>,
        position: FlightIndex,
        at: Time,
        new_tokens: f64,
        context_tokens: f64,
    ) {
        let flight = &flights[position.0];
        let (start, end) = (flight.checkpoint, self.checkpoint(at, context_tokens));
        if flight.events == 0 && flight.leg() == Leg::Decode {
            // An engine that pushes the KV may answer only after the decode backend has.
            let seconds = flight.handed_over_at.map_or(0.0, |handed_over_at| (at - handed_over_at).max(0.0));
            self.handover.observe(flight.job.missing_tokens, seconds);
        } else if flight.events == 0 {
            self.prefill.correct(at, flight.prefill_end);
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
            let steps = new_tokens / f64::from(flight.request().sequences());
            let work = start.work_until(end, steps);
            // A late first token can move the estimate of the prefill done backwards.
            self.speed.observe(Work { prefill_tokens: work.prefill_tokens.max(0.0), ..work }, at - start.at);
        }
        flights[position.0].checkpoint = self.checkpoint(at, context_tokens);
    }

    /// Learns the backend's speed from a whole reply. `is_length_known` says that its `usage` gave its
    /// output.
    pub fn time_reply(&mut self, flight: &Flight, at: Time, is_length_known: bool, context_tokens: f64) {
        // A stream has been timed as it went. A decode leg may have begun later than its reply ended, by estimate.
        if flight.events > 0 || flight.awaits_handover() || at < flight.checkpoint.at {
            return;
        }
        if flight.request().route.generates() {
            self.prefill.confirm(at, flight.prefill_end);
        } else {
            self.prefill.correct(at, flight.prefill_end);
        }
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
        let charge = PrefillCharge {
            end: flight.prefill_end,
            tokens: flight.prefill_tokens() as f64,
            pace_seconds: flight.job.pace_seconds,
        };
        let tokens = match (flight.events > 0, has_begun) {
            (true, _) => 0.0,
            (false, true) => self.tokens_left(charge, now),
            (false, false) => charge.tokens,
        };
        self.refund(flights, charge, tokens, now);
        (charge.tokens - tokens) as u64
    }

    fn tokens_left(&self, charge: PrefillCharge, now: Time) -> f64 {
        (charge.end - self.prefill.done_up_to(now, &self.speed)).clamp(0.0, charge.tokens)
    }

    /// Takes the last `tokens` of a charge out of the prefill queue.
    fn refund(&mut self, flights: &mut Slab<Flight>, charge: PrefillCharge, tokens: f64, now: Time) {
        if tokens <= 0.0 {
            return;
        }
        self.pacer.refund(charge.pace_seconds * tokens / charge.tokens);
        let withdrawal = Withdrawal { end: charge.end, tokens };
        self.prefill.withdraw(now, &self.speed, withdrawal);
        for (_, other) in flights {
            other.prefill_end = withdrawal.apply(other.prefill_end);
            other.checkpoint.prefill_done = withdrawal.apply(other.checkpoint.prefill_done);
        }
        self.sibling_prefills.iter_mut().for_each(|(_, other)| other.end = withdrawal.apply(other.end));
    }

    /// An engine with nothing waiting has begun every request that it counts as running. Whatever was
    /// estimated, only the newest of those, and the `uncounted` ones, can still need prefill.
    pub fn confirm_started(&mut self, flights: &Slab<Flight>, now: Time, uncounted: usize) {
        let mut starts: Vec<f64> = flights.iter().map(|(_, flight)| flight.prefill_start()).collect();
        if uncounted < starts.len() {
            let (_, &mut newest_started, _) = starts.select_nth_unstable_by(uncounted, |a, b| b.total_cmp(a));
            if newest_started > self.prefill.done_up_to(now, &self.speed) {
                self.prefill.confirm(now, newest_started);
                self.speed.note_engine_ahead();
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
