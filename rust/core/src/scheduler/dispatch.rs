//! Goes through the queue in the order of service, and admits every job that has a backend.

use super::admit::{Admitter, ObservedCounts};
use super::progress::presume_output;
use super::refuse::{Stranding, refuse_next, stranding};
use super::state::State;
use crate::config::Mechanism;
use crate::ids::{BackendIndex, TicketId};
use crate::job::{Price, Refusal, Reservation};
use crate::memory::OutputForecast;
use crate::placement::{Choice, Conditions, Offer, choose, find_eligible};
use crate::queue::{QueuePass, Visit, Waiter};
use crate::time::Time;

/// A job may claim a backend once it has waited this long; or, if it has a TTFT target, this fraction of
/// that. A claim leaves memory idle, so it should be rare.
pub(super) const CLAIM_AFTER_SECONDS: f64 = 2.0;
const CLAIM_AFTER_TARGET_FRACTION: f64 = 0.3;

/// The end of a job's wait. There is one for each ticket, unless the ticket is dropped first.
pub struct Decision {
    pub ticket: TicketId,
    pub outcome: Result<Reservation, Refusal>,
}

/// Runs the passes over the queue. Its lists are kept from one pass to the next only to save allocations.
#[derive(Default)]
pub(super) struct QueueWalker {
    admitter: Admitter,
    /// The backends that are being emptied for a job earlier in this pass.
    claimed: Vec<BackendIndex>,
    /// For the job in hand.
    eligible: Vec<BackendIndex>,
    offers: Vec<Offer>,
}

impl QueueWalker {
    pub fn observed(&self) -> ObservedCounts {
        self.admitter.observed()
    }

    /// Admits what can be admitted, and then refuses what may not wait any longer.
    pub fn dispatch(&mut self, state: &mut State, now: Time, decisions: &mut Vec<Decision>) {
        if state.store.is_some() {
            state
                .fleet
                .iter_mut()
                .filter_map(|backend| backend.lease_mut())
                .for_each(|lease| lease.clear_deficit());
        }
        self.claimed.clear();
        let mut pass = QueuePass::new(&state.config, &state.queue);
        while let Some(visit) = pass.next() {
            let ticket = visit.ticket();
            match stranding(state, now, state.queue.waiter(ticket)) {
                Some(Stranding::Refuse(refusal)) => {
                    state.queue.remove(ticket);
                    decisions.push(Decision { ticket, outcome: Err(refusal) });
                    pass.after_removal(&state.queue, visit);
                }
                Some(Stranding::KeepWaiting) => pass.after_skipping_lane(&state.queue, visit),
                None if !self.pool_has_an_opening(state, now, visit) => {}
                None => match self.find_offer(state, now, visit) {
                    Some(offer) => {
                        let reservation = self.admitter.admit(state, now, ticket, &offer, &self.offers);
                        decisions.push(Decision { ticket, outcome: Ok(reservation) });
                        pass.after_removal(&state.queue, visit);
                    }
                    None => pass.after_hold(&state.queue, visit),
                },
            }
        }
        while let Some((ticket, refusal)) = refuse_next(state, now) {
            decisions.push(Decision { ticket, outcome: Err(refusal) });
        }
    }

    /// Spares a saturated pool the matching of prompts that could not go anyway. It first brings the charges
    /// of the pool's replies that are not streamed up to date.
    fn pool_has_an_opening(&self, state: &mut State, now: Time, visit: Visit) -> bool {
        let member = |state: &State, nth: usize| state.fleet.pool(visit.pool())?.backends.get(nth).copied();
        let (mut nth, mut has_opening) = (0, false);
        while let Some(position) = member(state, nth) {
            presume_output(state, now, position);
            has_opening = has_opening
                || !self.claimed.contains(&position)
                    && conditions(state, now)
                        .has_an_opening(&state.fleet[position], state.queue.waiter(visit.ticket()));
            nth += 1;
        }
        has_opening
    }

    /// The offer that a job should take now, if any. A job that has to wait may claim a backend or ask for
    /// lease.
    fn find_offer(&mut self, state: &mut State, now: Time, visit: Visit) -> Option<Offer> {
        let ticket = visit.ticket();
        let wanted = match self.choose_backend(state, now, visit)? {
            Choice::Admit(offer) => return Some(offer),
            Choice::WaitForLease(offer) => offer.position,
            Choice::Wait { closest_to_fitting } => self.claim(state, now, visit, closest_to_fitting?)?,
        };
        // Sibling gateways have to make way too.
        let offer = self.offers.iter().find(|offer| offer.position == wanted)?;
        let effective_arrival = state.queue.waiter(ticket).effective_arrival;
        state.fleet[wanted].lease_mut()?.add_deficit(offer.lease_deficit, effective_arrival);
        None
    }

    /// Leaves the job's eligible backends in `self.eligible`, and their offers in `self.offers`.
    fn choose_backend(&mut self, state: &mut State, now: Time, visit: Visit) -> Option<Choice> {
        let pool = state.fleet.pool(visit.pool())?;
        let waiter = state.queue.waiter_mut(visit.ticket());
        let estimator = state.models.estimator(pool.model);
        if waiter.price.is_stale(estimator) {
            let stored_tokens = waiter.continues.map_or(0, |stored| stored.tokens);
            waiter.price = Price::new(&waiter.job, estimator, stored_tokens, state.config.admission);
        }
        find_eligible(&state.fleet, pool, &state.affinity, waiter, &mut self.eligible);

        let (conditions, waiter) = (conditions(state, now), state.queue.waiter(visit.ticket()));
        let lengths = state.models.output_lengths(pool.model, waiter.job.tenant);
        let forecast = OutputForecast::new(&state.config, lengths, &waiter.job.request, 0);
        self.offers.clear();
        self.offers.extend(self.eligible.iter().map(|&position| {
            Offer::new(
                &conditions,
                waiter,
                &forecast,
                position,
                &state.fleet[position],
                self.claimed.contains(&position),
            )
        }));
        Some(choose(&conditions, &state.fleet, waiter, &mut self.offers))
    }

    /// Lets the first job of a lane claim a backend, once it has long lacked memory. The backend then admits
    /// no later job until this one fits. Small jobs would otherwise keep using up the memory as it is freed.
    fn claim(
        &mut self,
        state: &mut State,
        now: Time,
        visit: Visit,
        closest_to_fitting: BackendIndex,
    ) -> Option<BackendIndex> {
        let waiter = state.queue.waiter_mut(visit.ticket());
        if !(visit.is_first_in_lane() && has_waited_long(waiter, now) && state.config.uses(Mechanism::Claims))
        {
            return None;
        }
        // It stays with the backend that it claimed before, which has been emptying for it since.
        let is_earlier_claim = |position: &BackendIndex| {
            Some(state.fleet[*position].id()) == waiter.claim && !self.claimed.contains(position)
        };
        let position = self.eligible.iter().copied().find(is_earlier_claim).unwrap_or(closest_to_fitting);
        waiter.claim = Some(state.fleet[position].id());
        self.claimed.push(position);
        Some(position)
    }
}

fn has_waited_long(waiter: &Waiter, now: Time) -> bool {
    let seconds =
        waiter.target.map_or(CLAIM_AFTER_SECONDS, |target| CLAIM_AFTER_TARGET_FRACTION * target.seconds);
    now - waiter.job.arrived >= seconds
}

fn conditions(state: &State, now: Time) -> Conditions<'_> {
    Conditions {
        config: &state.config,
        now,
        seconds_since_queue_was_empty: state.queue.seconds_since_empty(now),
        leases_are_fixed: state.store.as_ref().is_some_and(|store| !store.is_up()),
    }
}
