//! Takes requests out of the queue: onto a backend, or with a refusal.

use super::{Decision, Scheduler, lengths_for};
use crate::Time;
use crate::backend::state::Backend;
use crate::config::Mechanism;
use crate::ids::TicketId;
use crate::job::description::{Price, Refusal};
use crate::memory::reserve::OutputForecast;
use crate::placement::gates::is_ready;
use crate::placement::offer::{Choice, Offer, Placer};
use crate::queue::lanes::Waiter;
use crate::queue::pass::QueuePass;

/// How many requests that cannot go are looked past in a lane, and in all, in one step.
const LOOK_AHEAD: usize = 32;
const LOOK_AHEAD_IN_ALL: usize = 256;
/// Seconds for which waiting requests outlast the loss of every backend that could serve them.
const STRANDED_AFTER: f64 = 60.0;
/// A request claims a backend once it has waited this many seconds, or this share of its target. A claim
/// leaves room idle, so it should be rare.
const CLAIM_AFTER: (f64, f64) = (2.0, 0.3);

impl Scheduler {
    /// Goes through the lanes by class and then by least work served, placing all that can be placed.
    pub(super) fn release(&mut self, now: Time, decisions: &mut Vec<Decision>) {
        for (_, backend) in self.fleet.backends.iter_mut().filter(|_| self.sharing.is_some()) {
            backend.lease.as_mut().and_then(|lease| lease.want.take());
        }
        let look_ahead = if self.config.uses(Mechanism::LookAhead) { LOOK_AHEAD } else { 1 };
        let (mut round, mut claimed, mut passed_in_all) = (QueuePass::new(&self.queue), Vec::new(), 0);

        while let Some((turn, mut passed)) = round.pop() {
            let (ticket, pool) = (turn.ticket(), turn.lane.pool);
            let outcome = if let Some((refusal, patience)) = self.loss_of(now, pool) {
                if now - self.queue.waiters[&ticket].job.arrived < patience {
                    round.open_next_lane(&self.queue, turn, passed.lanes);
                    continue;
                }
                self.queue.remove(ticket);
                Some(Err(refusal))
            } else if self.has_an_opening(now, ticket, pool, &claimed) {
                let offer = self.consider(now, ticket, passed.in_lane == 0, &mut claimed);
                offer.map(|offer| Ok(self.admit(now, ticket, &offer)))
            } else {
                continue;
            };
            round.open_next_lane(&self.queue, turn, passed.lanes + usize::from(outcome.is_none()));
            if let Some(outcome) = outcome {
                decisions.push(Decision { ticket, outcome });
            } else {
                (passed.in_lane, passed_in_all) = (passed.in_lane + 1, passed_in_all + 1);
                if passed.in_lane >= look_ahead || passed_in_all >= LOOK_AHEAD_IN_ALL {
                    continue;
                }
            }
            round.continue_lane(&self.queue, turn, passed);
        }
    }

    /// Refuses those whose time is up, and those for whom the queue has no room.
    pub(super) fn refuse(&mut self, now: Time, decisions: &mut Vec<Decision>) {
        loop {
            let (waiting, bytes) = (self.queue.waiters.len(), self.queue.bytes);
            let expired = self.queue.next_deadline().filter(|&(deadline, _)| deadline <= now);
            let over = waiting > self.config.queue_size || bytes > self.config.queue_bytes;
            let Some(ticket) =
                expired.map(|(_, ticket)| ticket).or_else(|| over.then(|| self.queue.last())?)
            else {
                return;
            };
            let Some(Waiter { job, target, lane, .. }) = self.queue.remove(ticket) else { return };
            let family = self.fleet.pools.get(&lane.pool).map(|pool| pool.family);
            if let Some(family) = family.and_then(|family| self.fleet.families.get_mut(&family)) {
                family.refused.add(now, 1.0);
            }
            // Until those who wait now will have gone. OpenAI's clients ignore more than a minute.
            let drained = (waiting - 1) as f64 / self.released.per_second(now).max(0.1);
            let (waited, retry_after) = (now - job.arrived, drained.ceil().clamp(1.0, 60.0) as u32);
            let refusal = match (expired, target) {
                (None, _) => {
                    Refusal::QueueFull { waiting: waiting - 1, bytes: self.queue.bytes, retry_after }
                }
                (_, Some(target)) if waited < self.config.queue_timeout => {
                    Refusal::WouldBeLate { target: target.seconds, retry_after }
                }
                _ => Refusal::QueueTimeout { waited, retry_after },
            };
            decisions.push(Decision { ticket, outcome: Err(refusal) });
        }
    }

    /// If a pool is gone or has long been down: the refusal for its requests, and the wait that earns it.
    fn loss_of(&self, now: Time, pool: u64) -> Option<(Refusal, f64)> {
        let Some(pool) = self.fleet.pools.get(&pool) else {
            return Some((self.fleet.no_pool(), f64::NEG_INFINITY));
        };
        let is_lost = |&slot: &usize| self.fleet.backends[slot].health.down_for(now) > STRANDED_AFTER;
        pool.backends.iter().all(is_lost).then_some((Refusal::NoBackend, STRANDED_AFTER))
    }

    /// A quick test that spares a saturated pool the matching of prompts that could not go anyway. The
    /// answer is the same for all of a pool's requests.
    fn has_an_opening(&mut self, now: Time, ticket: TicketId, pool: u64, claimed: &[usize]) -> bool {
        let mut found = false;
        for i in 0..self.fleet.pools[&pool].backends.len() {
            let slot = self.fleet.pools[&pool].backends[i];
            self.presume_progress(now, slot);
            let backend = &self.fleet.backends[slot];
            found = found
                || (backend.health.is_good() && !claimed.contains(&slot))
                    && (!self.config.admission.holds_back()
                        || backend.sequences == 0
                        || backend.max_sequences().is_none_or(|most| backend.sequences < most)
                            && is_ready(
                                &self.config,
                                backend,
                                &self.queue.waiters[&ticket],
                                now,
                                now - self.queued_since,
                            ));
        }
        found
    }

    /// The offer that a waiter should take now, if any. The head of a lane that has long lacked memory
    /// claims a backend, which takes no one who comes after it: small requests would otherwise keep
    /// using up the room as it is freed.
    fn consider(
        &mut self,
        now: Time,
        ticket: TicketId,
        is_head: bool,
        claimed: &mut Vec<usize>,
    ) -> Option<Offer> {
        let waiter = self.queue.waiters.get_mut(&ticket)?;
        let pool = &self.fleet.pools[&waiter.lane.pool];
        let estimator = &self.fleet.families[&pool.family].estimator;
        if waiter.price.is_stale(estimator) {
            waiter.price = Price::new(
                &waiter.job,
                estimator,
                waiter.continues.map_or(0, |(_, tokens)| tokens),
                self.config.admission,
            );
        }

        let members = pool.backends.iter().map(|&slot| (slot, &self.fleet.backends[slot]));
        let healthy = members.filter(|(_, backend)| backend.health.is_good());
        // The backends that a retry was waiting for may have gone since.
        if healthy.clone().all(|(_, backend)| waiter.job.failed_backends.contains(&backend.key)) {
            waiter.job.failed_backends.clear();
        }
        let usable = healthy.filter(|(_, backend)| !waiter.job.failed_backends.contains(&backend.key));
        // A prompt that seems too long for all of them goes to one of the largest, whose engine decides.
        let largest = usable.clone().map(|(_, backend)| backend.spec.prompt_limit().0).max()?;
        let prompt = waiter.price.longest_tokens.min(largest);
        // A shorter context would refuse the request, or cut its output short.
        let whole = prompt + u64::from(waiter.job.request.max_tokens.unwrap_or(0));
        let holds = |backend: &Backend, whole: u64| {
            backend.spec.prompt_limit().0 >= prompt
                && backend.spec.context.is_none_or(|context| context >= whole)
        };
        let whole = if usable.clone().any(|(_, backend)| holds(backend, whole)) { whole } else { 0 };
        let large_enough = move |backend: &Backend| holds(backend, whole);
        let home =
            waiter.continues.map(|(key, _)| key).filter(|&key| usable.clone().any(|(_, b)| b.key == key));
        let home = home.or_else(|| {
            let key = *self.sessions.peek(&waiter.job.session?)?;
            usable.clone().any(|(_, backend)| backend.key == key && large_enough(backend)).then_some(key)
        });
        let eligible = usable.filter(move |(_, b)| home.map_or_else(|| large_enough(b), |key| b.key == key));

        let lengths = lengths_for(&self.lengths, pool.family, waiter.job.tenant);
        let forecast = OutputForecast::new(&self.config, lengths, &waiter.job.request, 0);
        let is_cut_off = self.sharing.as_ref().is_some_and(|sharing| sharing.leased_until.is_none());
        let placer = Placer {
            config: &self.config,
            now,
            queued_for: now - self.queued_since,
            waiter,
            is_cut_off,
            forecast,
        };
        let marked = eligible.clone().map(|(slot, b)| (slot, b, claimed.contains(&slot)));
        let wanted = match placer.choose(marked, &mut self.offers) {
            Choice::Place(offer) => return Some(offer),
            Choice::Borrow(offer) => offer.slot,
            Choice::Wait { nearest } => {
                let age = waiter.target.map_or(CLAIM_AFTER.0, |target| CLAIM_AFTER.1 * target.seconds);
                let claims =
                    is_head && now - waiter.job.arrived >= age && self.config.uses(Mechanism::Claims);
                let kept =
                    eligible.clone().find(|(slot, b)| Some(b.key) == waiter.claim && !claimed.contains(slot));
                let nearest = nearest.filter(|_| claims)?;
                let slot = kept.map_or(nearest, |(slot, _)| slot);
                waiter.claim = Some(self.fleet.backends[slot].key);
                claimed.push(slot);
                slot
            }
        };
        // The other gateways have to make way too.
        if let Some(lease) = &mut self.fleet.backends[wanted].lease {
            let offer = self.offers.iter().find(|offer| offer.slot == wanted)?;
            lease.lack(offer.lease_deficit, waiter.rank);
        }
        None
    }
}
