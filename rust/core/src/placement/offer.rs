//! Chooses the backend for one waiting request, or says why it should go on waiting.

use crate::Time;
use crate::backend::state::Backend;
use crate::config::{Admission, Config, Mechanism, Policy};
use crate::memory::growth::GrowthForecast;
use crate::memory::reserve::OutputForecast;
use crate::placement::gates::{is_in_time, is_ready};
use crate::prefix::index::PrefixMatch;
use crate::queue::lanes::Waiter;

// A placement's cost is counted in tokens of prefill.
/// Prefill delays the request itself and evicts something, besides stalling each running sequence.
const OWN_PREFILL: f64 = 3.0;
/// Sharing each decode step with one more sequence.
const A_SEQUENCE: f64 = 30.0;
/// Taking an adapter slot, for each adapter that is there already and for its own.
const AN_ADAPTER: f64 = 1000.0;
/// Speeds and costs that differ by less than this factor are within the noise of their estimates.
const CLEARLY: f64 = 1.2;
/// A request waits for its warm backend at most this many times the prefill that it would save.
const MOST_PATIENCE: u32 = 32;

/// What one backend would make of a request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offer {
    pub slot: usize,
    pub found: PrefixMatch,
    pub uncached: u64,
    /// Tokens of budget that it lacks; 0 if it fits.
    shortfall: u64,
    /// The further lease that it needs there; 0 if it has enough.
    pub lease_deficit: u64,
    /// Whether it would take the request now, given the lease.
    pub open: bool,
    /// Whether the request would meet its target there, if it has one.
    pub in_time: bool,
    /// Its health allows the request, whether or not it has room.
    health_allows: bool,
    cost: f64,
    last_turn: u64,
    /// Seconds by which each token of prefill there would delay the request and the running ones together.
    stall_per_token: f64,
}

pub(crate) enum Choice {
    Place(Offer),
    /// The best offer, once its lease has come. Taking a worse one would only save milliseconds.
    Borrow(Offer),
    /// `nearest` is the backend that is closest to having the memory, if memory is what lacks.
    Wait {
        nearest: Option<usize>,
    },
}

pub(crate) struct Placer<'a> {
    pub config: &'a Config,
    pub now: Time,
    pub queued_for: f64,
    pub waiter: &'a Waiter,
    /// The leases are even shares, and cannot be changed.
    pub is_cut_off: bool,
    pub forecast: OutputForecast<'a>,
}

impl Placer<'_> {
    /// Chooses among `backends`, each with its slot and whether another request has claimed it.
    pub fn choose<'b>(
        &self,
        backends: impl Iterator<Item = (usize, &'b Backend, bool)> + Clone,
        offers: &mut Vec<Offer>,
    ) -> Choice {
        offers.clear();
        offers.extend(backends.clone().map(|(slot, backend, claimed)| self.offer(slot, backend, claimed)));
        let popular = offers.iter().map(|offer| offer.found.popular).fold(0.0, f64::max);
        let popular = if self.config.uses(Mechanism::SpreadPopular) { popular } else { 0.0 };
        let paces = backends.clone().filter_map(|(_, backend, _)| backend.speed.pace());
        let fastest = paces.fold(f64::INFINITY, f64::min);
        for (offer, (_, backend, _)) in offers.iter_mut().zip(backends) {
            offer.cost = self.cost(offer, backend, popular, fastest);
        }

        // Equal offers take turns.
        let cheaper = |a: &&Offer, b: &&Offer| a.cost.total_cmp(&b.cost).then(a.last_turn.cmp(&b.last_turn));
        let Some(cheapest) = offers.iter().min_by(cheaper) else { return Choice::Wait { nearest: None } };
        if !self.config.admission.holds_back() {
            let health_allows = offers.iter().filter(|offer| offer.health_allows).min_by(cheaper);
            return Choice::Place(*health_allows.unwrap_or(cheapest));
        }
        let acceptable = offers.iter().filter(|offer| !self.should_wait_for(cheapest, offer));
        match acceptable.clone().filter(|offer| offer.open).min_by(cheaper) {
            Some(best) if best.lease_deficit > 0 => Choice::Borrow(*best),
            Some(best) => Choice::Place(*best),
            None => {
                let nearest = acceptable.min_by_key(|offer| offer.shortfall);
                Choice::Wait { nearest: nearest.filter(|offer| offer.shortfall > 0).map(|offer| offer.slot) }
            }
        }
    }

    /// A request waits for the backend that has its prefix until the wait has cost as much as moving would.
    /// Moving sooner copies prefixes all over the fleet just when it has no time or room for them.
    fn should_wait_for(&self, warm: &Offer, instead_of: &Offer) -> bool {
        let extra = instead_of.uncached.saturating_sub(warm.uncached) as f64;
        self.config.policy == Policy::Prefix
            && instead_of.cost > CLEARLY * warm.cost
            && self.now - self.waiter.job.arrived < extra * instead_of.stall_per_token
            && self.config.uses(Mechanism::WaitForWarm)
    }

    fn offer(&self, slot: usize, backend: &Backend, claimed: bool) -> Offer {
        let Self { config, now, waiter, .. } = *self;
        let (request, spec) = (&*waiter.job.request, &backend.spec);
        let reserve = self.forecast.reserve(spec, backend.progress_lag_tokens(request));
        let (mut found, mut uncached, mut need, mut outlook) =
            (PrefixMatch::default(), 0, 0, GrowthForecast::default());
        for (chain, tokens) in waiter.price.chains(request) {
            let one = backend.index.find(chain);
            let hit = if spec.memory == Some(0) { 0 } else { one.tokens };
            found.tokens += hit;
            found.pinned += one.pinned;
            found.popular += one.popular;
            found.last_used = one.last_used;
            uncached += tokens - hit;
            need += backend.pinning(tokens - one.pinned) + spec.private(tokens, one.pinned, 0, request.n);
            outlook += &spec.outlook(tokens, one.pinned, 0, request.n, &reserve);
        }
        let mut shortfall = spec.budget.map_or(0, |budget| {
            let room = if config.uses(Mechanism::EngineFeedback) {
                backend.feedback.room(now, budget)
            } else {
                budget
            };
            backend.shortfall(
                if config.admission == Admission::Strict { room.min(budget) } else { room },
                need,
                outlook,
            )
        });
        let mut lease_deficit = backend.lease.as_ref().zip(spec.budget).map_or(0, |(lease, budget)| {
            // What another gateway has pinned is in its lease, and passes to this one only with the next exchange.
            let charge = backend.charge_with(need, outlook);
            // With the whole budget, nothing of another gateway's can be there.
            if charge.min(budget) <= lease.tokens {
                0
            } else {
                charge - backend.charge_with(0, GrowthForecast::default()).min(charge - 1)
            }
        });
        if self.is_cut_off {
            shortfall = shortfall.max(std::mem::take(&mut lease_deficit));
        }
        let sequences = backend.sequences.saturating_add(request.sequences());
        let has_slots = backend.max_sequences().is_none_or(|most| sequences <= most);
        let fits = shortfall == 0 && has_slots;
        let health_allows = backend.health.allows(backend.sequences, now);
        let in_time = is_in_time(config, backend, waiter, uncached, now);
        // An idle backend takes one request whatever the estimate says; the engine has the last word.
        let open = !claimed
            && health_allows
            && (backend.sequences == 0
                || fits && in_time && is_ready(config, backend, waiter, now, self.queued_for));
        // Single slots come free in turn, but several at once have to be saved up like memory.
        let shortfall =
            if claimed { u64::MAX } else { shortfall.max((request.sequences() > 1 && !has_slots).into()) };
        let stall_per_token = backend.speed.prefill((backend.sequences + 1).min(MOST_PATIENCE).into());
        Offer {
            slot,
            found,
            uncached,
            shortfall,
            lease_deficit,
            open,
            in_time,
            health_allows,
            cost: 0.0,
            last_turn: backend.last_turn,
            stall_per_token,
        }
    }

    fn cost(&self, offer: &Offer, backend: &Backend, popular: f64, fastest: f64) -> f64 {
        let running = f64::from(backend.sequences);
        match self.config.policy {
            Policy::RoundRobin => 0.0,
            Policy::LeastLoad => running,
            Policy::Prefix => {
                // Copying a prefix that many requests want is paid once and serves them all.
                let prefill = offer.uncached as f64 - (popular - offer.found.tokens as f64).max(0.0);
                let mut tokens = backend.speed.backlog(self.now)
                    + prefill * (OWN_PREFILL + running)
                    + A_SEQUENCE * running;
                let adapter = self.waiter.adapter.filter(|_| self.config.uses(Mechanism::AdapterAffinity));
                if adapter.is_some() && !backend.runs(adapter) {
                    tokens += AN_ADAPTER * (1 + backend.adapters.len()) as f64;
                }
                let pace = backend.speed.pace().filter(|_| self.config.uses(Mechanism::LearnedSpeeds));
                tokens * pace.map_or(1.0, |pace| (pace / fastest / CLEARLY).max(1.0))
            }
        }
    }
}
