//! The state machine that ties the queue to the ledgers.

mod admit;
mod dispatch;
mod intake;
mod progress;
mod sharing;
pub(crate) mod snapshot;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;

pub use self::intake::Submitted;
use crate::Time;
use crate::backend::feedback::EngineLoad;
use crate::backend::state::Backend;
use crate::config::Config;
use crate::fleet::members::Fleet;
use crate::ids::{BackendId, ResponseId, SessionId, TenantId, TicketId};
use crate::job::description::Refusal;
use crate::job::reservation::{EventQueue, FlightEvent, Reservation};
use crate::math::rate::RecentRate;
use crate::memory::spec::BackendSpec;
use crate::placement::offer::Offer;
use crate::predict::output_length::OutputLengths;
use crate::queue::lanes::Queue;
use crate::request::Request;
use crate::siblings::SiblingEvent;

/// While requests wait, gates that open with time alone are looked at this often.
const TICK: f64 = 0.005;
/// A cached prefix is forgotten after this long unused, in case its engine was reset unnoticed.
const PREFIX_LIFETIME: f64 = 3600.0;
const REMEMBERED_IDS: NonZeroUsize = NonZeroUsize::new(200_000).unwrap();
const REMEMBERED_TENANTS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub struct Decision {
    pub ticket: TicketId,
    pub outcome: Result<Reservation, Refusal>,
}

pub struct Scheduler {
    pub(crate) config: Config,
    pub(crate) fleet: Fleet,
    pub(crate) queue: Queue,
    mailbox: Arc<EventQueue>,
    /// For each model, and for each model and tenant.
    lengths: LruCache<(u64, Option<TenantId>), OutputLengths>,
    /// The key of each session's backend.
    sessions: LruCache<SessionId, BackendId>,
    /// The key of the backend that stores each response, and the conversation's tokens.
    responses: LruCache<ResponseId, (BackendId, u32)>,
    /// Abandoned flights by the time at which their engine will have noticed.
    awaiting_abort: BinaryHeap<Reverse<(Time, usize, usize)>>,
    /// How fast the queue has been emptying.
    released: RecentRate,
    /// Under `Admission::Observe`, the requests that would have been queued, and refused.
    pub(crate) observed: (u64, u64),
    pub(crate) sharing: Option<sharing::Sharing>,
    tickets: TicketId,
    turns: u64,
    stepped_at: Time,
    /// When the queue was last empty.
    queued_since: Time,
    swept_at: Time,
    // Kept between steps to save allocations.
    notes: Vec<FlightEvent>,
    offers: Vec<Offer>,
}

impl Scheduler {
    /// `wake` is called, from any thread, whenever `step` has something new to do.
    pub fn new(config: Config, wake: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            config,
            fleet: Fleet::default(),
            queue: Queue::default(),
            mailbox: EventQueue::new(wake),
            lengths: LruCache::sparse(REMEMBERED_TENANTS),
            sessions: LruCache::sparse(REMEMBERED_IDS),
            responses: LruCache::sparse(REMEMBERED_IDS),
            awaiting_abort: BinaryHeap::new(),
            released: RecentRate::default(),
            observed: (0, 0),
            sharing: None,
            tickets: TicketId::MIN,
            turns: 0,
            stepped_at: Time::START,
            queued_since: Time::START,
            swept_at: Time::START,
            notes: Vec::new(),
            offers: Vec::new(),
        }
    }

    /// Makes `specs` the fleet. A backend that stays keeps its ledger, even if
    /// its budget is now below what it holds.
    pub fn set_backends(&mut self, specs: Vec<BackendSpec>) {
        self.fleet.configure(specs);
        self.lease_new_backends();
    }

    /// Requests that wait already keep their deadlines.
    pub fn set_config(&mut self, config: Config) {
        self.config = config;
    }

    pub fn set_healthy(&mut self, now: Time, id: BackendId, healthy: bool) {
        self.with(id, |backend| backend.health.set_up(healthy, now));
    }

    /// The engine has lost its cache.
    pub fn note_restart(&mut self, now: Time, id: BackendId) {
        self.read_notes(now);
        self.with(id, |backend| backend.restart(now));
    }

    /// The backend answered with an error a request that another then served.
    pub fn record_failure(&mut self, now: Time, id: BackendId) {
        self.read_notes(now);
        if let Some(slot) = self.fleet.slot(id)
            && self.fleet.backends[slot].health.failed()
        {
            self.fleet.eject(slot, now);
        }
    }

    /// Seconds since the backend was last seen to generate, for any client.
    pub fn seconds_since_progress(&self, now: Time, id: BackendId) -> Option<f64> {
        Some(now - self.fleet.backends[self.fleet.slot(id)?].health.progress_at?)
    }

    pub fn report_load(&mut self, now: Time, id: BackendId, load: EngineLoad) {
        self.read_notes(now);
        let Some(slot) = self.fleet.slot(id) else { return };
        self.presume_progress(now, slot);
        self.with(id, |backend| backend.report(now, load));
    }

    /// Learns that one of a request's prompts is `tokens` long.
    pub fn calibrate(&mut self, now: Time, request: &Request, prompt: usize, tokens: u32) {
        let Ok(pool) = self.fleet.pool_for(request.model.as_deref()) else { return };
        if let Some(family) = self.fleet.families.get_mut(&self.fleet.pools[&pool].family) {
            family.estimator.observe(&request.prompts[prompt], tokens);
            family.counted_at = Some(now);
        }
    }

    /// The healthy backend that stores a response.
    pub fn backend_storing(&mut self, now: Time, response: ResponseId) -> Option<BackendId> {
        self.read_notes(now);
        let id = self.responses.get(&response)?.0;
        self.fleet.backends[self.fleet.slot(id)?].health.is_good().then_some(id)
    }

    /// The healthy backends that serve a model.
    pub fn healthy_backends(&self, model: Option<&str>) -> Result<Vec<BackendId>, Refusal> {
        let slots = self.fleet.pools[&self.fleet.pool_for(model)?].backends.iter().copied();
        let backends = slots.map(|slot| &self.fleet.backends[slot]);
        let ids: Vec<_> = backends.filter(|b| b.health.is_good()).map(|b| b.key).collect();
        if ids.is_empty() { Err(Refusal::NoBackend) } else { Ok(ids) }
    }

    /// Takes in what has happened, and adds to `decisions` every request that can now be settled.
    pub fn step(&mut self, now: Time, decisions: &mut Vec<Decision>) {
        self.stepped_at = now;
        self.read_notes(now);
        self.keep_leases(now);
        if now - self.swept_at >= 1.0 {
            self.swept_at = now;
            self.fleet.backends.retain(|_, backend| {
                backend.health.tick(now);
                backend.index.expire(now - PREFIX_LIFETIME);
                !backend.retired || !backend.flights.is_empty()
            });
        }
        if !self.queue.waiters.is_empty() {
            self.release(now, decisions);
            self.refuse(now, decisions);
        }
    }

    pub fn queue_len(&self) -> usize {
        self.queue.waiters.len()
    }

    /// When to step again if nothing else happens first.
    pub fn next_step(&self) -> Option<Time> {
        let tick = (!self.queue.waiters.is_empty()).then_some(self.stepped_at + TICK);
        let awaiting_abort = self.awaiting_abort.peek().map(|Reverse((at, ..))| *at);
        tick.into_iter().chain(awaiting_abort).min()
    }

    fn tell_others(&mut self, event: impl FnOnce() -> SiblingEvent) {
        if let Some(sharing) = &mut self.sharing {
            sharing.tell(event());
        }
    }

    fn with(&mut self, id: BackendId, change: impl FnOnce(&mut Backend)) {
        if let Some(slot) = self.fleet.slot(id) {
            change(&mut self.fleet.backends[slot]);
        }
    }
}

/// A tenant's own lengths once there are enough of them, and until then the model's.
fn lengths_for(
    all: &LruCache<(u64, Option<TenantId>), OutputLengths>,
    family: u64,
    tenant: TenantId,
) -> Option<&OutputLengths> {
    all.peek(&(family, Some(tenant))).filter(|own| own.has_evidence()).or_else(|| all.peek(&(family, None)))
}
