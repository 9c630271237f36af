//! Moves a request from the queue onto the backend that has been chosen for it.

use super::{Scheduler, lengths_for};
use crate::Time;
use crate::backend::state::{Checkpoint, Flight};
use crate::config::{Admission, Policy};
use crate::ids::TicketId;
use crate::job::reservation::{FlightEnd, Placement, PlacementReason, Reservation, StreamProgress};
use crate::memory::reserve::OutputForecast;
use crate::placement::gates::{pace, pace_of};
use crate::placement::offer::Offer;
use crate::queue::lanes::Waiter;
use crate::request::Feature;
use crate::siblings::SiblingEvent;

impl Scheduler {
    /// `self.offers` must still hold all the offers that `offer` was chosen from.
    pub(super) fn admit(&mut self, now: Time, ticket: TicketId, offer: &Offer) -> Reservation {
        if self.config.admission == Admission::Observe {
            self.observe(ticket, offer);
        }
        let reason = self.reason(&self.queue.waiters[&ticket], offer);
        let Waiter { job, lane, .. } = &self.queue.waiters[&ticket];
        let (lane, backend) = (*lane, &self.fleet.backends[offer.slot]);
        let family_id = self.fleet.pools[&lane.pool].family;
        let forecast = OutputForecast::new(
            &self.config,
            lengths_for(&self.lengths, family_id, job.tenant),
            &job.request,
            0,
        );
        let reserve = forecast.reserve(&backend.spec, backend.progress_lag_tokens(&job.request));
        let output = u64::from(reserve.expected()) * u64::from(job.request.sequences());
        // An output token takes a decode step, and holds the whole context in memory for it.
        self.queue.charge(lane, ((1 + offer.uncached + 2 * output) as f64 / job.share).ceil() as u64);
        let Waiter { job, price, target, adapter, .. } =
            self.queue.remove(ticket).expect("it was just considered");
        self.released.add(now, 1.0);
        self.turns += 1;

        let backend = &mut self.fleet.backends[offer.slot];
        // What is only observed must not run up a debt of time that it is never made to pay.
        let paced = if target.is_some() && offer.open {
            pace_of(&self.config, backend, now, offer.uncached)
        } else {
            0.0
        };
        pace(backend, now, paced);
        if backend.flights.is_empty() {
            backend.presumed_at = now;
        }
        // The ledger's tokens carry a margin, which statistics and timings should not.
        let padded = (offer.found.tokens + offer.uncached).max(1);
        let matched = offer.found.tokens * price.estimate / padded;
        backend.last_turn = self.turns;
        backend.prompt_tokens += price.estimate;
        backend.matched_tokens += matched;
        let prefill = price.estimate - matched;
        let (before, mark) = (backend.checkpoint(now), backend.give(now, prefill));
        let flight = Flight {
            turn: self.turns,
            held: backend.pin(&job.request, &price, adapter),
            adapter,
            family: family_id,
            tenant: job.tenant,
            charge: Default::default(),
            generation: backend.generation,
            expected_hit: offer.found.last_used.map(|at| (matched, at)),
            since: Checkpoint { joins: backend.joins, ..before },
            mark,
            output: 0.0,
            reported: 0,
            progress: StreamProgress::default(),
            abandoned: false,
            request: job.request.clone(),
        };
        let room = backend.spec.context.map(|context| context.saturating_sub(price.longest_tokens));
        let placement = Placement {
            reason,
            prompt_tokens: price.estimate,
            matched_tokens: matched,
            longest_prompt: price.longest,
            longest_prompt_tokens: price.longest_tokens,
            context: backend.spec.context,
            output_limit: backend.spec.max_tokens(&job.request).map(u64::from).into_iter().chain(room).min(),
            first_token_seconds: backend.first_token_seconds(backend.speed.backlog(now)),
            step_seconds: backend.step_seconds(),
        };
        let flight = backend.flights.insert(flight);
        backend.recharge(flight, &reserve);
        let backend_key = backend.key;
        if let Some(session) = job.session {
            self.sessions.put(session, backend_key);
        }
        let turn = self.turns;
        self.tell_others(|| {
            let prompts =
                price.chains(&job.request).map(|(chain, tokens)| (chain.hashes.to_vec(), tokens as u32));
            SiblingEvent::Placed {
                backend: backend_key,
                flight: turn,
                prompts: prompts.collect(),
                prefill,
                paced,
                session: job.session,
            }
        });

        let (request, prompt) = (&job.request, &job.request.prompts[0]);
        let family = self.fleet.families.get_mut(&family_id).expect("every pool has a family");
        family.admitted.add(now, 1.0);
        let countable = request.calibrates() && !prompt.is_exact() && prompt.total(Feature::Media) == 0;
        let interval = if padded as f64 > 1.1 * price.estimate as f64 { 0.2 } else { 2.0 };
        let wants_count = countable && family.counted_at.is_none_or(|at| now - at > interval);
        if wants_count {
            family.counted_at = Some(now);
        }
        Reservation {
            backend: backend_key,
            slot: offer.slot,
            placement,
            wants_count,
            flight,
            mailbox: self.mailbox.clone(),
            end: FlightEnd::Unserved,
            progress: StreamProgress::default(),
        }
    }

    fn reason(&self, waiter: &Waiter, offer: &Offer) -> PlacementReason {
        let key = self.fleet.backends[offer.slot].key;
        if waiter.continues.is_some_and(|(home, _)| home == key) {
            PlacementReason::StoredResponse
        } else if waiter.job.session.is_some_and(|session| self.sessions.peek(&session) == Some(&key)) {
            PlacementReason::Session
        } else if self.offers.len() == 1 {
            PlacementReason::OnlyBackend
        } else {
            match self.config.policy {
                Policy::RoundRobin => PlacementReason::RoundRobin,
                Policy::Prefix if self.offers.iter().any(|other| other.uncached > offer.uncached) => {
                    PlacementReason::Prefix
                }
                _ => PlacementReason::Load,
            }
        }
    }

    fn observe(&mut self, ticket: TicketId, offer: &Offer) {
        let (limit, _) = self.fleet.backends[offer.slot].spec.prompt_limit();
        let Waiter { job, price, .. } = &self.queue.waiters[&ticket];
        let too_long = job.request.truncate.is_none() && price.longest_tokens > limit;
        if too_long || !self.offers.iter().any(|offer| offer.open || offer.in_time) {
            self.observed.1 += 1;
        } else if !self.offers.iter().any(|offer| offer.open) {
            self.observed.0 += 1;
        }
    }
}
