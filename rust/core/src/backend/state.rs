//! One backend's ledger: its index, and the charge of each request in flight.

use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;

use crate::Time;
use crate::backend::feedback::{EngineFeedback, EngineLoad, Own};
use crate::backend::health::Health;
use crate::ids::{BackendId, TenantId};
use crate::job::description::Price;
use crate::job::reservation::StreamProgress;
use crate::math::rate::RecentRate;
use crate::memory::growth::GrowthForecast;
use crate::memory::reserve::OutputReserve;
use crate::memory::spec::BackendSpec;
use crate::predict::speed::{Speed, Work};
use crate::prefix::index::{Pin, PrefixIndex};
use crate::request::Request;
use crate::siblings::lease::Lease;
use crate::siblings::mirror::Mirror;
use crate::siblings::{GatewayUsage, SiblingEvent};

/// Seconds between two looks at the requests that show no progress.
pub(crate) const PRESUME_EVERY: f64 = 0.1;

pub(crate) struct Held {
    pin: Pin,
    tokens: u64,
    shared: u64,
}

/// What a flight adds to its backend's totals.
#[derive(Clone, Copy, Default)]
pub(crate) struct Charge {
    /// Beyond the index, at this moment.
    used: u64,
    outlook: GrowthForecast,
    /// Prompt and output so far, over all its sequences. A decode step reads all of it.
    context: u64,
}

/// A request that has been given to a backend.
pub(crate) struct Flight {
    pub request: Arc<Request>,
    pub family: u64,
    pub tenant: TenantId,
    /// Its number among all admissions.
    pub turn: u64,
    /// The key of its LoRA adapter.
    pub adapter: Option<u64>,
    pub held: Vec<Held>,
    pub charge: Charge,
    /// The backend's generation when it began.
    pub generation: u64,
    /// The prompt tokens that were expected to be in the cache, and when they had last been used.
    pub expected_hit: Option<(u64, Time)>,
    /// The value of `Speed::done` at which its prefill is through.
    pub mark: f64,
    /// Output so far in each sequence, seen or presumed; and how much of it `OutputLengths` has been told.
    pub output: f64,
    pub reported: u32,
    pub progress: StreamProgress,
    pub since: Checkpoint,
    /// Set once its reservation has been dropped, while the engine has yet to notice.
    pub abandoned: bool,
}

/// Where a backend stood when a flight was last heard of.
#[derive(Clone, Copy)]
pub(crate) struct Checkpoint {
    pub at: Time,
    pub prefill_done: f64,
    pub joins: f64,
    pub context: f64,
}

pub(crate) struct Backend {
    pub spec: BackendSpec,
    pub key: BackendId,
    pub health: Health,
    /// No longer configured; it goes with its last flight.
    pub retired: bool,
    pub generation: u64,
    pub index: PrefixIndex,
    pub flights: Slab<Flight>,
    /// Those of other gateways too.
    pub sequences: u32,
    /// `None` unless the budget is shared.
    pub lease: Option<Lease>,
    pub mirror: Mirror,
    /// The flights of each LoRA adapter.
    pub adapters: HashMap<u64, u32>,
    totals: Charge,
    pub speed: Speed,
    pub feedback: EngineFeedback,
    /// Prefill is spaced out until this time, to leave running streams their share of the engine.
    pub paced_until: Time,
    pub presumed_at: Time,
    pub timed_at: Time,
    /// The times that it has been given requests, one or several together, and the last of them.
    pub joins: f64,
    pub joined_at: Time,
    /// The number of the last request that it was given.
    pub last_turn: u64,
    pub prompt_tokens: u64,
    pub matched_tokens: u64,
    /// Seconds of prefill handed over.
    pub prefill_load: RecentRate,
}

impl Backend {
    pub fn new(spec: BackendSpec) -> Self {
        Self {
            key: BackendId::named(&spec.name),
            spec,
            health: Health::default(),
            retired: false,
            generation: 0,
            index: PrefixIndex::default(),
            flights: Slab::new(),
            sequences: 0,
            lease: None,
            mirror: Mirror::default(),

            adapters: HashMap::default(),
            totals: Charge::default(),
            speed: Speed::default(),
            feedback: EngineFeedback::default(),
            paced_until: Time::START,
            presumed_at: Time::START,
            timed_at: Time::START,
            joins: 0.0,
            joined_at: Time::START - 1.0,
            last_turn: 0,
            prompt_tokens: 0,
            matched_tokens: 0,
            prefill_load: RecentRate::default(),
        }
    }

    /// The charge for newly pinning prompt tokens.
    pub fn pinning(&self, tokens: u64) -> u64 {
        if self.spec.shares_prefixes { self.spec.cost.linear * tokens } else { 0 }
    }

    /// Pinned prompts, output so far and output reserves.
    pub fn reserved(&self) -> u64 {
        self.used() + self.totals.outlook.peak() + self.mirror.total.growth
    }

    /// How much of `budget` is lacking for one more request, which needs `need` at once.
    pub fn shortfall(&self, budget: u64, need: u64, mut outlook: GrowthForecast) -> u64 {
        let now = self.used() + self.mirror.total.growth + need;
        if now + outlook.most() + self.totals.outlook.most() <= budget {
            return 0;
        }
        outlook += &self.totals.outlook;
        (now + outlook.peak()).saturating_sub(budget)
    }

    /// This gateway's part of `reserved`, with one more request that needs `need` at once.
    pub fn charge_with(&self, need: u64, mut outlook: GrowthForecast) -> u64 {
        outlook += &self.totals.outlook;
        self.pinning(self.index.charged()) + self.totals.used + need + outlook.peak()
    }

    pub fn own_use(&self) -> GatewayUsage {
        GatewayUsage {
            charge: self.charge_with(0, GrowthForecast::default()),
            private: self.totals.used,
            growth: self.totals.outlook.peak(),
            sequences: self.sequences - self.mirror.total.sequences,
            context: self.totals.context,
            oldest: self.flights.iter().map(|(_, flight)| flight.turn).min().unwrap_or(0),
            speeds: self.speed.learned().filter(|_| !self.flights.is_empty()),
            want: None,
        }
    }

    pub fn set_others(&mut self, total: GatewayUsage) {
        self.sequences = self.sequences - self.mirror.total.sequences + total.sequences;
        self.mirror.total = total;
        self.trim();
    }

    /// Hands over prefill, and returns the value of `Speed::done` at which it will be through.
    pub fn give(&mut self, now: Time, tokens: u64) -> f64 {
        self.joins += f64::from(self.joined_at < now);
        self.joined_at = now;
        self.prefill_load.add(now, self.speed.prefill(tokens as f64));
        self.speed.give(now, tokens as f64)
    }

    /// What the engine holds at this moment, by the ledger.
    pub fn used(&self) -> u64 {
        self.pinning(self.index.pinned()) + self.totals.used + self.mirror.total.private
    }

    pub fn context(&self) -> f64 {
        (self.totals.context + self.mirror.total.context) as f64
    }

    pub fn step_seconds(&self) -> f64 {
        self.speed.step(self.context())
    }

    pub fn first_token_seconds(&self, prefill: f64) -> f64 {
        self.speed.seconds(Work { requests: 1.0, steps: 1.0, context: self.context(), prefill, joins: 0.0 })
    }

    pub fn max_sequences(&self) -> Option<u32> {
        self.spec.max_sequences.or(self.feedback.inferred_sequences())
    }

    pub fn checkpoint(&self, at: Time) -> Checkpoint {
        Checkpoint { at, prefill_done: self.speed.done(at), joins: self.joins, context: self.context() }
    }

    /// The tokens by which the ledger may lag a request's progress here, if that can be told at all.
    pub fn progress_lag_tokens(&self, request: &Request) -> Option<u32> {
        if request.stream {
            Some(0)
        } else {
            self.speed.is_known().then(|| (PRESUME_EVERY / self.step_seconds()) as u32)
        }
    }

    /// Whether it has requests for this adapter already.
    pub fn runs(&self, adapter: Option<u64>) -> bool {
        adapter.is_some_and(|adapter| self.adapters.contains_key(&adapter))
    }

    pub fn pin(&mut self, request: &Request, price: &Price, adapter: Option<u64>) -> Vec<Held> {
        if let Some(adapter) = adapter {
            *self.adapters.entry(adapter).or_default() += 1;
        }
        self.sequences += request.sequences();
        let hold = |(chain, tokens)| {
            let shared = self.index.find(chain).pinned;
            Held { pin: self.index.pin(chain), tokens, shared }
        };
        price.chains(request).map(hold).collect()
    }

    /// Charges a flight for its output so far and for what may follow.
    pub fn recharge(&mut self, id: usize, reserve: &OutputReserve) {
        let flight = &mut self.flights[id];
        let (output, n) = (flight.output as u64, flight.request.n);
        let mut charge = Charge::default();
        for held in &flight.held {
            charge.outlook += &self.spec.outlook(held.tokens, held.shared, output, n, reserve);
            charge.used += self.spec.private(held.tokens, held.shared, output, n);
            charge.context += (held.tokens + output) * u64::from(n);
        }
        let before = std::mem::replace(&mut flight.charge, charge);
        self.replace(before, charge);
    }

    /// `computed` says that the engine got through the prompt.
    pub fn release(&mut self, id: usize, computed: bool, now: Time) -> SiblingEvent {
        let flight = self.flights.remove(id);
        // What a request left in an engine that has restarted since is gone.
        let computed = computed && flight.generation == self.generation;
        let output = if computed { flight.output as u64 * u64::from(flight.request.sequences()) } else { 0 };
        self.index.add_output_tokens(output, now);
        for held in flight.held {
            self.index.unpin(held.pin, computed, now);
        }
        self.sequences -= flight.request.sequences();
        if let Some(adapter) = flight.adapter {
            self.adapters.entry(adapter).and_modify(|flights| *flights -= 1);
            self.adapters.retain(|_, flights| *flights > 0);
        }
        self.replace(flight.charge, Charge::default());
        if self.sequences == 0 {
            self.speed.reached(now, flight.mark);
        }
        SiblingEvent::Ended { backend: self.key, flight: flight.turn, computed, output }
    }

    pub fn restart(&mut self, now: Time) {
        self.health.restarted(now);
        self.generation += 1;
        self.index.forget();
        self.feedback = EngineFeedback::default();
    }

    pub fn report(&mut self, now: Time, load: EngineLoad) {
        let budget = self.spec.budget.unwrap_or(0) as f64;
        let before = self.feedback.last;
        if before.generated_tokens.zip(load.generated_tokens).is_some_and(|(before, now)| now > before)
            || before.kv_usage.zip(load.kv_usage).is_some_and(|(before, now)| now > before)
        {
            self.health.progress_at = Some(now);
        }
        let done = self.speed.done(now);
        let prefilling = self.flights.iter().filter(|(_, flight)| flight.mark > done).count() as u32;
        let own = Own {
            budget,
            used: self.used() as f64,
            overpriced: self.spec.cost_is_bound,
            sequences: self.sequences,
            prefilling,
        };
        self.feedback.observe(now, load, &own);
    }

    /// The share that is in use of whatever it has least of: memory, sequence slots or time for prefill.
    pub fn utilization(&self, now: Time) -> f64 {
        let memory = self
            .spec
            .budget
            .map_or(0.0, |budget| self.reserved() as f64 / self.feedback.room(now, budget).max(1) as f64);
        let slots = self.max_sequences().map_or(0.0, |most| f64::from(self.sequences) / f64::from(most));
        memory.max(slots).max(self.prefill_load.per_second(now)).min(1.0)
    }

    /// Evicts what no longer fits beside the requests in flight.
    pub fn trim(&mut self) {
        self.index.shrink(self.spec.memory().saturating_sub(self.used()) / self.spec.cost.linear.max(1));
    }

    fn replace(&mut self, before: Charge, after: Charge) {
        self.totals.outlook += &after.outlook;
        self.totals.outlook -= &before.outlook;
        self.totals.used = self.totals.used + after.used - before.used;
        self.totals.context = self.totals.context + after.context - before.context;
        self.trim();
    }
}
