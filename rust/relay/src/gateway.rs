//! The scheduler under a lock, with a clock and a task to drive it; and what the control plane tells it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use kvgate_core::{
    BackendId, Decision, EngineLoad, ExchangeReply, ExchangeRequest, Job, Refusal, Request, Reservation,
    ResponseId, Scheduler, Snapshot, Submitted, Ticket, TicketId, Time,
};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore, oneshot};

use crate::proxy::retry::Budget;
use crate::settings::{GatewayConfig, Rules};
use crate::telemetry::stats::Stats;
use crate::upstream::client::{BackendConfig, Upstream};

/// Counts that may be asked of the engines at once.
const COUNTS_AT_ONCE: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct Clock(Instant);

impl Clock {
    pub fn now(self) -> Time {
        Time::from_seconds(self.0.elapsed().as_secs_f64())
    }

    pub fn at(self, time: Time) -> tokio::time::Instant {
        (self.0 + Duration::from_secs_f64(time.seconds())).into()
    }
}

pub(crate) type Admitted = Result<(Reservation, Arc<Upstream>), Refusal>;

pub(crate) enum Entry {
    Decided(Admitted),
    Waiting(Waiting),
    CountFirst { upstream: Arc<Upstream>, prompt: usize },
}

/// Dropping it takes the request out of the queue.
pub(crate) struct Waiting {
    decision: oneshot::Receiver<Admitted>,
    ticket: Ticket,
}

impl Waiting {
    pub async fn decision(self) -> Admitted {
        let admitted = self.decision.await.unwrap_or(Err(Refusal::NoBackend));
        self.ticket.settle();
        admitted
    }
}

struct State {
    scheduler: Scheduler,
    upstreams: HashMap<BackendId, Arc<Upstream>>,
    waiting: HashMap<TicketId, oneshot::Sender<Admitted>>,
    decisions: Vec<Decision>,
}

impl State {
    /// Steps the scheduler and hands out its decisions. The one for `own` is returned.
    fn step(&mut self, now: Time, own: Option<TicketId>) -> Option<Admitted> {
        self.scheduler.step(now, &mut self.decisions);
        let mut kept = None;
        for Decision { ticket, outcome } in self.decisions.drain(..) {
            let admitted = outcome.map(|reservation| {
                let upstream = self.upstreams[&reservation.backend].clone();
                (reservation, upstream)
            });
            if own == Some(ticket) {
                kept = Some(admitted);
            } else if let Some(sender) = self.waiting.remove(&ticket) {
                // If the client has just left, this drops the reservation, which refunds it.
                drop(sender.send(admitted));
            }
        }
        // Those who left while waiting.
        if self.waiting.len() > 2 * self.scheduler.queue_len() + 64 {
            self.waiting.retain(|_, sender| !sender.is_closed());
        }
        kept
    }
}

pub struct Gateway {
    rules: Mutex<Arc<Rules>>,
    pub(crate) clock: Clock,
    pub(crate) runtime: Handle,
    pub(crate) counts: Semaphore,
    state: Mutex<State>,
    wake: Arc<Notify>,
    pub(crate) stats: Stats,
    pub(crate) retry_budget: Budget,
    /// All the request bodies that it holds.
    pub(crate) body_bytes: AtomicUsize,
    pub(crate) is_closed: AtomicBool,
}

/// The thread that does a gateway's I/O. Dropping it ends every request.
pub struct Runner {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.stop.take();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Gateway {
    pub fn start(config: GatewayConfig) -> io::Result<(Arc<Self>, Runner)> {
        let rules = Rules::new(config, None).map_err(io::Error::other)?;
        // One thread relays tens of thousands of requests a second, and saves every hand-off between two.
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(4).build()?;
        let wake = Arc::new(Notify::new());
        let waker = wake.clone();
        let state = State {
            scheduler: Scheduler::new(rules.config.scheduler.clone(), move || waker.notify_one()),
            upstreams: HashMap::default(),
            waiting: HashMap::default(),
            decisions: Vec::new(),
        };
        let gateway = Arc::new(Self {
            rules: Mutex::new(Arc::new(rules)),
            clock: Clock(Instant::now()),
            runtime: runtime.handle().clone(),
            counts: Semaphore::new(COUNTS_AT_ONCE),
            state: Mutex::new(state),
            wake,
            stats: Stats::default(),
            retry_budget: Budget::default(),
            body_bytes: AtomicUsize::new(0),
            is_closed: AtomicBool::new(false),
        });
        runtime.spawn(gateway.clone().drive());
        let (stop, stopped) = oneshot::channel::<()>();
        let thread = std::thread::Builder::new().name("kvgate-relay".into()).spawn(move || {
            _ = runtime.block_on(stopped);
            runtime.shutdown_background();
        })?;
        Ok((gateway, Runner { stop: Some(stop), thread: Some(thread) }))
    }

    async fn drive(self: Arc<Self>) {
        let mut sweep = tokio::time::interval(Duration::from_secs(1));
        loop {
            let next = {
                let mut state = self.state.lock();
                state.step(self.clock.now(), None);
                state.scheduler.next_step()
            };
            let due = async { tokio::time::sleep_until(self.clock.at(next.unwrap_or(Time::START))).await };
            tokio::select! {
                biased;
                _ = sweep.tick() => self.state.lock().upstreams.values().for_each(|upstream| upstream.close_idle()),
                () = self.wake.notified() => {}
                () = due, if next.is_some() => {}
            }
        }
    }

    /// Replaces the settings, or none of them if it fails.
    pub fn reconfigure(&self, config: GatewayConfig) -> Result<(), String> {
        let rules = Rules::new(config, Some(&self.rules()))?;
        self.state.lock().scheduler.set_config(rules.config.scheduler.clone());
        *self.rules.lock() = Arc::new(rules);
        self.wake.notify_one();
        Ok(())
    }

    /// Refuses new requests from here on.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
    }

    /// Makes these the backends. One that stays, by name, keeps its ledger and its counters.
    pub fn configure(&self, backends: Vec<BackendConfig>) -> Result<(), String> {
        let specs = backends.iter().map(|backend| backend.spec.clone()).collect();
        let before: HashMap<String, Arc<Upstream>> = self
            .state
            .lock()
            .upstreams
            .values()
            .map(|old| (old.config.spec.name.clone(), old.clone()))
            .collect();
        let upstream = |config: BackendConfig| match before.get(&config.spec.name) {
            Some(old) if old.serves(&config) => Ok(old.clone()),
            old => Upstream::new(config, old.map(|old| old.stats.clone()).unwrap_or_default()).map(Arc::new),
        };
        let upstreams: Vec<_> = backends.into_iter().map(upstream).collect::<Result<_, _>>()?;
        let mut state = self.state.lock();
        state.scheduler.set_backends(specs);
        state.upstreams = upstreams
            .into_iter()
            .map(|upstream| (BackendId::named(&upstream.config.spec.name), upstream))
            .collect();
        self.wake.notify_one();
        Ok(())
    }

    pub fn set_healthy(&self, name: &str, healthy: bool) {
        self.tell(name, |scheduler, id| scheduler.set_healthy(self.clock.now(), id, healthy));
    }

    /// The engine has lost its cache.
    pub fn restarted(&self, name: &str) {
        self.tell(name, |scheduler, id| scheduler.note_restart(self.clock.now(), id));
    }

    pub(crate) fn blame(&self, name: &str) {
        self.tell(name, |scheduler, id| scheduler.record_failure(self.clock.now(), id));
    }

    /// Seconds since the backend was last seen to generate, for any client.
    pub fn silence(&self, name: &str) -> Option<f64> {
        let state = self.state.lock();
        state.scheduler.seconds_since_progress(self.clock.now(), BackendId::named(name))
    }

    pub fn report(&self, name: &str, load: EngineLoad) {
        self.tell(name, |scheduler, id| scheduler.report_load(self.clock.now(), id, load));
    }

    /// Learns that one of a request's prompts is `tokens` long.
    pub fn calibrate(&self, request: &Request, prompt: usize, tokens: u32) {
        self.state.lock().scheduler.calibrate(self.clock.now(), request, prompt, tokens);
    }

    /// From here on the budgets are shared. `name` is this gateway's, and no other's ever.
    pub fn share_as(&self, name: String) {
        self.state.lock().scheduler.join_siblings(name);
    }

    /// What to bring to the store, if the budgets are shared.
    pub fn outgoing(&self) -> Option<ExchangeRequest> {
        self.state.lock().scheduler.begin_exchange(self.clock.now())
    }

    pub fn incoming(&self, incoming: ExchangeReply) {
        self.state.lock().scheduler.finish_exchange(self.clock.now(), incoming);
        self.wake.notify_one();
    }

    pub(crate) fn rules(&self) -> Arc<Rules> {
        self.rules.lock().clone()
    }

    pub(crate) fn ledgers(&self) -> (Snapshot, Vec<Arc<Upstream>>) {
        let (mut state, now) = (self.state.lock(), self.clock.now());
        state.step(now, None);
        (state.scheduler.snapshot(now), state.upstreams.values().cloned().collect())
    }

    fn tell(&self, name: &str, what: impl FnOnce(&mut Scheduler, BackendId)) {
        what(&mut self.state.lock().scheduler, BackendId::named(name));
        self.wake.notify_one();
    }

    pub(crate) fn enter(&self, job: &Job) -> Entry {
        let (mut state, now) = (self.state.lock(), self.clock.now());
        let ticket = match state.scheduler.submit(now, job) {
            Ok(Submitted::Queued(ticket)) => ticket,
            Ok(Submitted::CountFirst { backend, prompt }) => {
                return Entry::CountFirst { upstream: state.upstreams[&backend].clone(), prompt };
            }
            Err(refusal) => return Entry::Decided(Err(refusal)),
        };
        if let Some(admitted) = state.step(now, Some(ticket.id())) {
            ticket.settle();
            return Entry::Decided(admitted);
        }
        let (sender, decision) = oneshot::channel();
        state.waiting.insert(ticket.id(), sender);
        // The driver has a new deadline to keep.
        self.wake.notify_one();
        Entry::Waiting(Waiting { decision, ticket })
    }

    /// The healthy backends that serve a model.
    pub(crate) fn serving(&self, model: Option<&str>) -> Result<Vec<Arc<Upstream>>, Refusal> {
        let state = self.state.lock();
        Ok(state.scheduler.healthy_backends(model)?.iter().map(|id| state.upstreams[id].clone()).collect())
    }

    pub(crate) fn stored_at(&self, response: ResponseId) -> Option<Arc<Upstream>> {
        let mut state = self.state.lock();
        let id = state.scheduler.backend_storing(self.clock.now(), response)?;
        Some(state.upstreams[&id].clone())
    }
}
