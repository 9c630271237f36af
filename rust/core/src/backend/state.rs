//! One backend: its flights, and the parts that each event has to reach together.

use foldhash::HashMap;
use slab::Slab;

use super::arrivals::Arrivals;
use super::feedback::EngineFeedback;
use super::flight::{Flight, NewFlight};
use super::health::Health;
use super::ledger::{Ledger, RunningPart};
use super::pacer::Pacer;
use super::prefill_queue::PrefillQueue;
use super::report::{EngineLoad, LedgerView, WaitingJobs};
use super::timeout_limit::{Load, TimeoutLimit};
use super::timing::Timing;
use super::turnover::Turnover;
use crate::config::Config;
use crate::ids::{AdapterId, BackendId, FlightIndex, FlightNumber, PoolId};
use crate::job::{Price, Usage};
use crate::memory::{BackendSpec, Leg, OutputForecast, OutputReserve, Role, Transfer};
use crate::predict::{OutputLengths, SpeedModel};
use crate::request::Request;
use crate::siblings::{Announcement, GatewayUsage, Lease, SiblingEvent, SiblingFlight, StoreLink};
use crate::time::Time;

/// How often the output of replies that are not streamed is brought up to date.
const PRESUME_INTERVAL_SECONDS: f64 = 0.1;
/// Output that was presumed before the backend's speed was known is taken back, once it is this many times
/// what the speed now gives.
const MAX_PRESUMED_OUTPUT_LEAD: f64 = 1.25;
/// In timing a stream, an estimate of fewer tokens than this in each event is taken for long words, and for
/// one.
const MIN_SURE_TOKENS_PER_EVENT: f64 = 1.5;
/// If an expected hit of this length comes back as no hit at all, rounding to blocks is not the reason.
const SURE_HIT_TOKENS: u64 = 512;
/// A cached prefix is forgotten after this long unused, in case the engine's cache was reset unnoticed.
const PREFIX_LIFETIME_SECONDS: f64 = 3600.0;

/// Everything that this gateway has sent to one backend, for the metrics and for taking turns.
#[derive(Clone, Copy, Default)]
pub(crate) struct SentTotals {
    pub last_flight: FlightNumber,
    pub last_at: Option<Time>,
    /// By estimate.
    pub prompt_tokens: u64,
    pub matched_tokens: u64,
}

/// This gateway's streams on one backend that have had no token yet.
#[derive(Clone, Copy, Default)]
pub(crate) struct AwaitedStreams {
    pub count: usize,
    pub prefill_tokens: u64,
}

impl AwaitedStreams {
    fn add(&mut self, job: &NewFlight) {
        self.count += 1;
        self.prefill_tokens += job.prefill_tokens();
    }

    fn remove(&mut self, job: &NewFlight) {
        self.count -= 1;
        self.prefill_tokens -= job.prefill_tokens();
    }
}

/// A replica, or one data-parallel rank of it: one KV cache that jobs are placed on.
pub(crate) struct Backend {
    id: BackendId,
    health: Health,
    ledger: Ledger,
    timing: Timing,
    feedback: EngineFeedback,
    timeout_limit: TimeoutLimit,
    turnover: Turnover,
    arrivals: Arrivals,
    /// `None` unless the budget is shared with sibling gateways.
    lease: Option<Lease>,

    flights: Slab<Flight>,
    flights_by_adapter: HashMap<AdapterId, u32>,
    awaited: AwaitedStreams,
    sent: SentTotals,
    restarts: u64,
    output_presumed_at: Time,
}

/// The parts, and what follows from several of them together.
impl Backend {
    pub fn new(spec: BackendSpec) -> Self {
        Self {
            id: BackendId::named(&spec.name),
            health: Health::default(),
            ledger: Ledger::new(spec),
            timing: Timing::default(),
            feedback: EngineFeedback::default(),
            timeout_limit: TimeoutLimit::default(),
            turnover: Turnover::default(),
            arrivals: Arrivals::default(),
            lease: None,
            flights: Slab::new(),
            flights_by_adapter: HashMap::default(),
            awaited: AwaitedStreams::default(),
            sent: SentTotals::default(),
            restarts: 0,
            output_presumed_at: Time::START,
        }
    }

    pub fn id(&self) -> BackendId {
        self.id
    }

    pub fn spec(&self) -> &BackendSpec {
        self.ledger.spec()
    }

    pub fn health(&self) -> &Health {
        &self.health
    }

    pub fn health_mut(&mut self) -> &mut Health {
        &mut self.health
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn speed(&self) -> &SpeedModel {
        self.timing.speed()
    }

    pub fn prefill(&self) -> &PrefillQueue {
        self.timing.prefill()
    }

    pub fn pacer(&self) -> &Pacer {
        self.timing.pacer()
    }

    pub fn feedback(&self) -> &EngineFeedback {
        &self.feedback
    }

    pub fn lease(&self) -> Option<&Lease> {
        self.lease.as_ref()
    }

    pub fn lease_mut(&mut self) -> Option<&mut Lease> {
        self.lease.as_mut()
    }

    pub fn flight(&self, position: FlightIndex) -> &Flight {
        &self.flights[position.0]
    }

    pub fn flight_mut(&mut self, position: FlightIndex) -> &mut Flight {
        &mut self.flights[position.0]
    }

    pub fn flight_count(&self) -> usize {
        self.flights.len()
    }

    pub fn sent(&self) -> SentTotals {
        self.sent
    }

    /// The sequences running here, including those that sibling gateways sent.
    pub fn sequences(&self) -> u32 {
        self.ledger.sequences()
    }

    pub fn max_sequences(&self) -> Option<u32> {
        self.engine_slots().into_iter().chain(self.timeout_limit.max_sequences()).min()
    }

    fn engine_slots(&self) -> Option<u32> {
        self.spec().max_sequences.or(self.feedback.inferred_max_sequences())
    }

    /// Whether there are slots for `sequences` more, if `not_running` of those in the ledger take none.
    pub fn has_slots_beside(&self, sequences: u32, not_running: u32) -> bool {
        let total = self.sequences().saturating_add(sequences);
        let is_cap = self.spec().max_sequences_is_cap;
        // A prefill leg has a slot for a step or a few, and none while it waits for its decode backend.
        let slots = self.engine_slots().filter(|_| is_cap || self.spec().role != Role::Prefill);
        let fits_engine = slots.is_none_or(|slots| {
            let ahead = if is_cap { 0 } else { self.turnover.replacements(slots) };
            total - not_running <= slots.saturating_add(ahead)
        });
        fits_engine
            && self
                .timeout_limit
                .max_sequences()
                .is_none_or(|limit| self.ledger.own_sequences().saturating_add(sequences) <= limit)
    }

    /// See [`Arrivals::replacements`].
    pub fn replacements_in_prefill(&self, now: Time) -> u32 {
        self.arrivals.replacements(now)
    }

    /// Whether one of this gateway's flights here uses `adapter`, so that the engine has it loaded.
    pub fn is_running(&self, adapter: AdapterId) -> bool {
        self.flights_by_adapter.contains_key(&adapter)
    }

    pub fn running_adapters(&self) -> usize {
        self.flights_by_adapter.len()
    }

    pub fn awaited(&self) -> AwaitedStreams {
        self.awaited
    }

    pub fn backlog_tokens(&self, now: Time) -> f64 {
        self.prefill().backlog_tokens(now, self.speed())
    }

    /// The time of a decode step at the present load.
    pub fn step_seconds(&self) -> f64 {
        self.speed().step_seconds(self.ledger.context_tokens())
    }

    /// The time to a first token at the present load, with `prefill_tokens` to do before it.
    pub fn first_token_seconds(&self, prefill_tokens: f64) -> f64 {
        self.speed().first_token_seconds(self.ledger.context_tokens(), prefill_tokens)
    }

    /// The time from the end of a prefill leg to the first token here, with `transfer_tokens` of KV to get.
    pub fn handover_seconds(&self, transfer_tokens: u64) -> f64 {
        self.timing.handover().seconds(transfer_tokens)
    }

    /// The fraction in use of whichever is scarcest: memory, sequence slots or time for prefill.
    pub fn utilization(&self, now: Time) -> f64 {
        let usable_budget = self.spec().budget.map(|budget| self.feedback.usable_budget(now, budget).max(1));
        let memory = usable_budget.map_or(0.0, |budget| self.ledger.total_charge() as f64 / budget as f64);
        let slots = self.max_sequences().map_or(0.0, |max| f64::from(self.sequences()) / f64::from(max));
        memory.max(slots).max(self.prefill().utilization(now)).min(1.0)
    }

    /// The output to reserve for here.
    pub fn output_reserve(&self, forecast: &OutputForecast, request: &Request) -> OutputReserve {
        // The ledger follows a stream as it happens, but any other reply only at intervals, by the speed.
        let progress_lag_tokens = if request.stream {
            Some(0)
        } else {
            self.speed().is_known().then(|| (PRESUME_INTERVAL_SECONDS / self.step_seconds()) as u32)
        };
        forecast.reserve(self.spec(), progress_lag_tokens)
    }
}

/// The life of a flight, in order.
impl Backend {
    /// Charges a job to the ledger, the prefill queue and the pacer.
    pub fn admit(
        &mut self,
        now: Time,
        job: NewFlight,
        price: &Price,
        reserve: &OutputReserve,
        part: RunningPart,
    ) -> FlightIndex {
        if self.flights.is_empty() {
            self.output_presumed_at = now;
        }
        (self.sent.last_flight, self.sent.last_at) = (job.number, Some(now));
        self.sent.prompt_tokens += price.estimated_tokens;
        self.sent.matched_tokens += price.estimated_tokens - job.missing_tokens;
        if let Some(adapter) = job.adapter {
            *self.flights_by_adapter.entry(adapter).or_default() += 1;
        }
        if job.leg == Leg::Decode {
            self.arrivals.promise();
        }
        if job.shows_prefill() {
            self.awaited.add(&job);
        }
        let (checkpoint, prefill_end) = self.timing.admit(now, &job, self.ledger.context_tokens());
        FlightIndex(self.flights.insert(Flight {
            entry: self.ledger.open(&job.request, price, reserve, part),
            job,
            restarts_before: self.restarts,
            prefill_end,
            checkpoint,
            handed_over_at: None,
            first_token_at: None,
            events: 0,
            output_tokens: 0.0,
            output_tokens_learned: 0,
            is_abandoned: false,
        }))
    }

    /// See [`Timing::hand_over`].
    pub fn hand_over(&mut self, position: FlightIndex, at: Time) -> f64 {
        self.arrivals.arrive(at - self.flights[position.0].stay().admitted_at());
        self.timing.hand_over(&mut self.flights[position.0], at, self.ledger.context_tokens())
    }

    /// Learns the backend's speed from a stream that has had `events` by `at`.
    pub fn time_stream(&mut self, position: FlightIndex, at: Time, events: u32, tokens_per_event: f64) {
        let tokens_per_event =
            if tokens_per_event < MIN_SURE_TOKENS_PER_EVENT { 1.0 } else { tokens_per_event };
        let new_tokens = f64::from(events - self.flights[position.0].events) * tokens_per_event;
        let flight = &mut self.flights[position.0];
        if flight.is_awaited() {
            self.awaited.remove(&flight.job);
        }
        flight.first_token_at.get_or_insert(at);
        self.timing.time_stream(&mut self.flights, position, at, new_tokens, self.ledger.context_tokens());
    }

    /// A reply that is not streamed shows nothing until it ends, so its output is advanced by the learned
    /// speed. Returns the flights that were advanced, each of which is then due for [`Self::recharge`].
    pub fn presume_output(&mut self, now: Time) -> Vec<FlightIndex> {
        let elapsed = now - self.output_presumed_at;
        if elapsed < PRESUME_INTERVAL_SECONDS {
            return Vec::new();
        }
        self.output_presumed_at = now;
        let (present, step_seconds) =
            (self.timing.checkpoint(now, self.ledger.context_tokens()), self.step_seconds());
        let mut advanced = Vec::new();
        for (position, flight) in &mut self.flights {
            let has_begun = flight.prefill_end <= present.prefill_done && !flight.awaits_handover();
            if flight.request().stream || flight.is_abandoned || !has_begun {
                continue;
            }
            let work = flight.checkpoint.work_until(present, 0.0);
            let stalled = self.timing.speed().stall_seconds(work.admission_batches, work.prefill_tokens);
            let steps = (now - flight.checkpoint.at - stalled) / step_seconds;
            let limit = self.ledger.spec().max_tokens(flight.request()).unwrap_or(u32::MAX);
            let before = flight.output_tokens;
            let least = before.min(MAX_PRESUMED_OUTPUT_LEAD * steps.max(0.0));
            flight.output_tokens = steps.clamp(least, before + elapsed / step_seconds).min(limit.into());
            advanced.push(FlightIndex(position));
        }
        advanced
    }

    /// Brings a flight's charge up to date with its output so far.
    pub fn recharge(&mut self, position: FlightIndex, config: &Config, lengths: Option<&OutputLengths>) {
        let flight = &self.flights[position.0];
        let limit = self.spec().max_tokens(flight.request()).unwrap_or(u32::MAX);
        let output_tokens = flight.output_tokens.min(limit.into());
        let forecast = OutputForecast::new(config, lengths, flight.request(), output_tokens as u32);
        let reserve = self.output_reserve(&forecast, flight.request());
        let flight = &mut self.flights[position.0];
        flight.output_tokens = output_tokens;
        self.ledger.recharge(&mut flight.entry, output_tokens as u64, &reserve);
    }

    /// Learns from a reply that came whole at `at`: what the engine had cached, and how fast it is.
    pub fn learn_from_reply(&mut self, position: FlightIndex, at: Time, usage: Usage) {
        let admitted_at = self.flights[position.0].stay().admitted_at();
        self.timeout_limit.record_whole_reply(at - admitted_at);
        self.revise_timeout_limit(at);
        let flight = &mut self.flights[position.0];
        if let Some(hit) = flight.job.expected_hit
            && usage.cached_tokens == Some(0)
            && hit.tokens >= SURE_HIT_TOKENS.max(2 * self.ledger.spec().cost.block)
        {
            // The engine evicts in the same order as the index, so all that is older has gone too.
            self.ledger.forget_cached_up_to(hit.last_used);
        }
        if let Some(tokens) = usage.output_tokens {
            flight.output_tokens = f64::from(tokens) / f64::from(flight.request().sequences());
        }
        self.timing.time_reply(flight, at, usage.output_tokens.is_some(), self.ledger.context_tokens());
    }

    /// See [`TimeoutLimit::record_timeout`].
    pub fn record_timeout(&mut self, now: Time, pool: PoolId, patience_seconds: f64) {
        self.timeout_limit.record_timeout(pool, patience_seconds);
        self.revise_timeout_limit(now);
    }

    fn revise_timeout_limit(&mut self, now: Time) {
        let (ledger, timing) = (&self.ledger, &self.timing);
        let load = || Load {
            sequences: ledger.own_sequences(),
            crowding: timing.crowding(now, ledger.context_tokens()),
        };
        self.timeout_limit.revise_if_due(now, load);
    }

    /// See [`TimeoutLimit::reset_unless`].
    pub fn reset_timeout_limit_unless(&mut self, now: Time, is_giving_up: impl FnOnce(PoolId) -> bool) {
        self.timeout_limit.reset_unless(now, is_giving_up);
    }

    /// Whether the engine process that got the flight has been replaced by another.
    pub fn has_restarted_since(&self, position: FlightIndex) -> bool {
        self.flights[position.0].restarts_before != self.restarts
    }

    /// See [`Timing::settle_prefill`].
    pub fn settle_prefill(&mut self, position: FlightIndex, has_begun: bool, now: Time) -> u64 {
        self.timing.settle_prefill(&mut self.flights, position, has_begun, now)
    }

    /// Releases a flight's charge, and returns what to tell the siblings of that. `computed` says that the
    /// engine prefilled its prompts.
    pub fn release(&mut self, position: FlightIndex, computed: bool, now: Time) -> SiblingEvent {
        // What a request left in the cache of an engine that has restarted since is gone.
        let computed = computed && !self.has_restarted_since(position);
        if self.flights[position.0].is_awaited() {
            self.awaited.remove(&self.flights[position.0].job);
        }
        if self.flights[position.0].leg() == Leg::Decode {
            self.arrivals.end(now, !self.flights[position.0].awaits_handover());
        }
        let Flight { job, entry, prefill_end, output_tokens, .. } = self.flights.remove(position.0);
        let output = if computed { output_tokens as u64 * u64::from(job.request.sequences()) } else { 0 };
        if computed {
            self.turnover.record_end(if job.request.route.generates() { output_tokens } else { 1.0 });
        }
        self.ledger.close(entry, computed, output, now);
        if let Some(adapter) = job.adapter {
            self.flights_by_adapter.entry(adapter).and_modify(|flights| *flights -= 1);
            self.flights_by_adapter.retain(|_, flights| *flights > 0);
        }
        if self.sequences() == 0 {
            self.timing.confirm_idle(now, prefill_end);
        }
        SiblingEvent::Ended { backend: self.id, flight: job.number, computed, output }
    }
}

/// News from the control plane and from sibling gateways.
impl Backend {
    pub fn set_spec(&mut self, spec: BackendSpec) {
        self.ledger.set_spec(spec);
    }

    /// Ends what lapses with time alone: an ejection, a slow start, and the life of an unused prefix.
    pub fn tick(&mut self, now: Time) {
        self.health.tick(now);
        self.timing.tick(now, self.sequences() > 0);
        self.ledger.forget_cached_up_to(now - PREFIX_LIFETIME_SECONDS);
    }

    pub fn note_process_gone(&mut self, now: Time) {
        self.restarts += 1;
        self.health.note_process_gone(now);
        self.ledger.forget_all_cached();
        self.feedback = EngineFeedback::default();
        self.timeout_limit = TimeoutLimit::default();
    }

    pub fn report_load(&mut self, now: Time, load: EngineLoad, waiting: WaitingJobs) {
        if self.feedback.shows_progress(load) {
            self.health.record_progress(now);
        }
        let mut speeds = self.feedback.speeds_in(load);
        // A decode backend counts a whole step as the prefill of the one token that it computes again.
        speeds.seconds_per_prefill_token.take_if(|_| self.spec().role == Role::Decode);
        self.timing.speed_mut().apply_engine_speeds(speeds);
        if let (Some(0), Some(running)) = (load.waiting, load.running) {
            self.timing.confirm_started(
                &self.flights,
                now,
                self.sequences().saturating_sub(running) as usize,
            );
        }
        let prefill_done = self.prefill().done_up_to(now, self.speed());
        let awaiting_prefill = self.flights.iter().filter(|(_, flight)| match flight.leg() {
            // It waits in the engine while its KV is on the way, and until then only if that is pushed.
            Leg::Decode if flight.awaits_handover() => self.spec().transfer == Transfer::Push,
            Leg::Decode => flight.events == 0 && now < flight.checkpoint.at,
            Leg::Whole | Leg::Prefill => flight.prefill_end > prefill_done,
        });
        let awaiting_prefill = awaiting_prefill.count() as u32;
        let uncharged =
            |flight: &Flight| flight.request().engine_requests().saturating_sub(flight.running_sequences());
        let view = LedgerView {
            uncharged_sequences: self
                .flights
                .iter()
                .map(|(_, flight)| uncharged(flight))
                .fold(0, u32::saturating_add),
            budget: self.spec().budget.unwrap_or(0) as f64,
            used: self.ledger.used() as f64,
            reserved: (self.ledger.total_charge() - self.ledger.used()) as f64,
            used_is_upper_bound: self.spec().cost_is_upper_bound,
            sequences: self.sequences(),
            max_sequences: self.spec().max_sequences,
            adapters: self.running_adapters(),
            flights_ended: self.turnover.take_ended_since_report(),
            waiting,
            awaiting_prefill,
        };
        self.feedback.observe(now, load, &view);
    }

    /// Puts the budget under a lease, if it is not under one already. A new lease is empty.
    pub fn require_lease(&mut self) -> &mut Lease {
        self.lease.get_or_insert_default()
    }

    /// What to tell the siblings of this gateway's flights here.
    pub fn own_usage(&self) -> GatewayUsage {
        GatewayUsage {
            oldest: self.flights.iter().map(|(_, flight)| flight.job.number).min().unwrap_or_default(),
            speeds: self.speed().known_weights().filter(|_| !self.flights.is_empty()),
            ..self.ledger.own_usage()
        }
    }

    /// Follows a sibling's flight on this backend, as it begins or ends.
    pub fn mirror(&mut self, now: Time, announcement: &Announcement) {
        let gateway = announcement.sender;
        match announcement.event {
            SiblingEvent::Placed { flight: number, ref prompts, prefill, paced, .. } => {
                self.ledger.pin_sibling_flight(
                    SiblingFlight { gateway, number },
                    announcement.pin_owner,
                    prompts,
                    now,
                );
                if announcement.is_recent {
                    self.timing.admit_for_sibling(now, SiblingFlight { gateway, number }, prefill, paced);
                }
            }
            SiblingEvent::Ended { flight: number, computed, output, .. } => {
                let flight = SiblingFlight { gateway, number };
                self.ledger.unpin_sibling_flight(flight, computed, output, now);
                if !computed {
                    self.timing.settle_sibling_prefill(&mut self.flights, flight, now);
                }
            }
            SiblingEvent::Stored { .. } | SiblingEvent::Returned { .. } => {}
        }
    }

    /// Takes over what the siblings last said that they have on this backend.
    pub fn update_sibling_usage(&mut self, now: Time, link: &StoreLink) {
        let siblings = link.siblings_on(self.id);
        // The gateway with the most sequences here has the best view of the speed. One that took the backend
        // for slower than it is would send it nothing, and so would never learn better by itself.
        let busiest = siblings.clone().map(|(_, usage)| usage).max_by_key(|usage| usage.sequences);
        if let Some(busiest) = busiest
            && busiest.sequences > self.ledger.own_sequences()
            && let Some(weights) = busiest.speeds
        {
            self.timing.speed_mut().adopt(weights);
        }
        self.ledger.set_sibling_usage(siblings, now);
    }
}
