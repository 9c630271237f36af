//! Plays a workload through a [`Router`] against simulated engines, jumping from one event to the next.

mod backend;
mod link;

use std::time::{Duration, Instant};

use foldhash::HashMap;
use kvgate_sim::Progress;
use kvgate_sim::text::Token;

use self::backend::Backend;
use self::link::Link;
use crate::config::ReplayConfig;
use crate::error::ReplayError;
use crate::fleet::fleet;
use crate::report::{CacheHit, Completion, Outcome, Record, Report, Run};
use crate::router::{Arrival, ReportedUsage, RequestId, Router, RouterAction, StreamChunk};
use crate::stop::STOP_POLL_INTERVAL;
use crate::workload::{BodyWriter, Request, Schedule};

const SCRAPE_INTERVAL: Duration = Duration::from_secs(1);
/// If the router asks to be woken at a time that has passed, it is woken this much later, so that the clock
/// keeps moving.
const TIMER_TICK: Duration = Duration::from_millis(1);
/// A router that leaves every backend idle for this long after the last arrival has lost its requests.
const STALL_LIMIT: Duration = Duration::from_secs(3600);
/// Events between two looks at the real clock.
const EVENTS_PER_STOP_CHECK: usize = 256;

/// Replays `config` on a virtual clock until every request has ended. The same config and router give the
/// same report. `should_stop` is called at the start and then about ten times a real second.
pub fn run_virtual(
    config: &ReplayConfig,
    router: &mut impl Router,
    mut should_stop: impl FnMut() -> bool,
) -> Result<Report, ReplayError> {
    let mut world = World::new(config, router)?;
    let mut next_check = Instant::now();
    while !world.is_over() {
        if Instant::now() >= next_check {
            if should_stop() {
                return Err(ReplayError::Stopped);
            }
            next_check = Instant::now() + STOP_POLL_INTERVAL;
        }
        for _ in 0..EVENTS_PER_STOP_CHECK {
            if !world.is_over() {
                world.advance()?;
            }
        }
    }
    let World { schedule, records, .. } = &world;
    Ok(Run { config, duration: schedule.duration, warm_up: schedule.warm_up(), records, simulated: true }
        .report())
}

/// A request that has arrived and not ended.
struct OpenRequest {
    request: Request,
    prompt_tokens: u32,
    /// `None` while the router holds it.
    backend: Option<usize>,
    first_token: Option<Duration>,
    streamed_tokens: u32,
}

/// What a backend sends back for a request.
enum Answer {
    Progress(Progress),
    Error { id: RequestId, status: u16 },
}

/// The whole simulation: the clients, the router, the network and the backends.
struct World<'a, R> {
    router: &'a mut R,
    now: Duration,
    schedule: Schedule,
    body_writer: BodyWriter,
    usage_in_streams: bool,
    backends: Vec<Backend>,
    open_requests: HashMap<RequestId, OpenRequest>,
    records: Vec<Record>,
    /// Each message goes with the index of the backend that it is for, or from.
    to_backends: Link<(usize, RequestId)>,
    from_backends: Link<(usize, Answer)>,
    next_scrape: Duration,
    /// The last time at which a backend was working or a request was still to arrive.
    last_busy: Duration,
    /// Buffers, reused from request to request.
    body: String,
    tokens: Vec<Token>,
}

impl<'a, R: Router> World<'a, R> {
    fn new(config: &ReplayConfig, router: &'a mut R) -> Result<Self, ReplayError> {
        let fleet = fleet(config)?;
        let schedule = Schedule::new(config, &fleet[0])?;
        let mut backends = Vec::new();
        for (index, replica) in fleet.iter().enumerate() {
            for _ in 0..replica.ranks {
                let rank = Backend::new(replica, config.usage);
                backends.push(rank.map_err(|source| ReplayError::Replica { index, source })?);
            }
        }
        router.start(&backends.iter().map(Backend::facts).collect::<Vec<_>>());
        Ok(Self {
            router,
            now: Duration::ZERO,
            schedule,
            body_writer: BodyWriter::new(config, &fleet[0].model, &fleet[0].adapters),
            usage_in_streams: config.usage,
            backends,
            open_requests: HashMap::default(),
            records: Vec::new(),
            to_backends: Link::new(),
            from_backends: Link::new(),
            next_scrape: Duration::ZERO,
            last_busy: Duration::ZERO,
            body: String::new(),
            tokens: Vec::new(),
        })
    }

    fn is_over(&self) -> bool {
        self.open_requests.is_empty() && self.schedule.next_arrival().is_none()
    }

    /// Moves the clock to the next event, and handles what is due. The router hears of at most one arrival.
    fn advance(&mut self) -> Result<(), ReplayError> {
        let wake = self.router.wake_at().map(|at| if at > self.now { at } else { self.now + TIMER_TICK });
        let arrival = self.schedule.next_arrival();
        let step_end = self.backends.iter().filter_map(|backend| backend.step_end).min();
        let on_the_wire = [self.to_backends.next_arrival(), self.from_backends.next_arrival()];
        let events = [wake, arrival, step_end].into_iter().chain(on_the_wire).flatten();
        let now = events.fold(self.next_scrape, Duration::min);
        self.now = now;
        if arrival.is_some() || step_end.is_some() {
            self.last_busy = now;
        } else if now - self.last_busy > STALL_LIMIT {
            let held = self.open_requests.len();
            return Err(ReplayError::Router(format!(
                "held {held} requests for an hour while every replica idled"
            )));
        }

        self.run_backends();
        let mut router_has_news = wake == Some(now);
        while let Some((backend, answer)) = self.from_backends.receive(now) {
            router_has_news |= self.receive(backend, answer);
        }
        if self.next_scrape == now {
            for (index, backend) in self.backends.iter().enumerate() {
                self.router.scrape(now, index, backend.scrape());
            }
            self.next_scrape += SCRAPE_INTERVAL;
            router_has_news = true;
        }
        if arrival == Some(now)
            && let Some(request) = self.schedule.next()
        {
            self.arrive(request);
            router_has_news = true;
        }
        while router_has_news && let Some(action) = self.router.poll(now) {
            self.carry_out(action)?;
        }
        Ok(())
    }

    fn run_backends(&mut self) {
        let now = self.now;
        while let Some((backend, id)) = self.to_backends.receive(now) {
            let request = &self.open_requests[&id].request;
            request.write_tokens(&mut self.tokens);
            if let Err(status) =
                self.backends[backend].submit(id, request, self.body_writer.model(request), &self.tokens)
            {
                self.from_backends.send(now, (backend, Answer::Error { id, status }));
            }
        }
        for (index, backend) in self.backends.iter_mut().enumerate() {
            backend
                .advance(now, |progress| self.from_backends.send(now, (index, Answer::Progress(progress))));
        }
    }

    fn arrive(&mut self, request: Request) {
        let id = (self.records.len() + self.open_requests.len()) as RequestId;
        self.body_writer.write_body(&request, &mut self.body);
        request.write_tokens(&mut self.tokens);
        let prompt_tokens = self.tokens.len() as u32;
        let body = self.body.as_bytes();
        self.router.arrive(
            self.now,
            &Arrival { id, kind: request.kind(), body, tenant: request.tenant, prompt_tokens },
        );
        self.open_requests.insert(
            id,
            OpenRequest { request, prompt_tokens, backend: None, first_token: None, streamed_tokens: 0 },
        );
    }

    fn carry_out(&mut self, action: RouterAction) -> Result<(), ReplayError> {
        let (RouterAction::Dispatch { id, .. }
        | RouterAction::Refuse { id, .. }
        | RouterAction::Fail { id, .. }) = action;
        let Some(open) = self.open_requests.get_mut(&id).filter(|open| open.backend.is_none()) else {
            return Err(ReplayError::Router(format!("decided on request {id}, which it does not hold")));
        };
        match action {
            RouterAction::Dispatch { backend, .. } if backend >= self.backends.len() => {
                return Err(ReplayError::Router(format!("chose replica {backend}, which does not exist")));
            }
            RouterAction::Dispatch { backend, .. } => {
                open.backend = Some(backend);
                self.to_backends.send(self.now, (backend, id));
            }
            RouterAction::Refuse { retry_after, .. } => {
                self.close(id, Outcome::Refused { retry_after: Some(retry_after) })
            }
            RouterAction::Fail { status, .. } => self.close(id, Outcome::of_error(status, None)),
        }
        Ok(())
    }

    /// Passes a backend's answer to the router. Returns false if there was nothing to pass, as when a reply
    /// that is not streamed has not ended yet.
    fn receive(&mut self, backend: usize, answer: Answer) -> bool {
        let (Answer::Progress(Progress { id, .. }) | Answer::Error { id, .. }) = answer;
        let open =
            self.open_requests.get_mut(&id).expect("a dispatched request stays until its backend ends it");
        let Progress { generated, cached, preemptions, finish, .. } = match answer {
            Answer::Progress(progress) => progress,
            Answer::Error { status, .. } => {
                open.backend = None;
                if !self.router.retry(self.now, id, status) {
                    self.close(id, Outcome::of_error(status, None));
                }
                return true;
            }
        };
        let waited = self.now - open.request.at;
        let streams = self.body_writer.streams(&open.request);
        if streams {
            let (shape, first) = (self.backends[backend].shape, open.first_token.is_none());
            let (reply, _) = open.request.output();
            let text = reply.words(open.streamed_tokens..generated).map(str::len).sum::<usize>();
            let events = 1 + u32::from(first) * shape.opening + finish.map_or(0, |_| shape.closing);
            let chunk = StreamChunk { events, text: text as u32 };
            open.first_token.get_or_insert(waited);
            open.streamed_tokens = generated;
            self.router.stream(self.now, id, chunk, first);
        }
        if finish.is_some() {
            let OpenRequest { prompt_tokens, first_token, .. } = *open;
            let usage = ReportedUsage { prompt_tokens, cached_tokens: cached, completion_tokens: generated };
            self.router.end(self.now, id, (!streams || self.usage_in_streams).then_some(usage));
            let hit = Some(CacheHit { cached_tokens: cached, prompt_tokens });
            let preemptions = Some(preemptions);
            let completion =
                Completion { first_token, last_token: waited, output_tokens: generated, hit, preemptions };
            self.close(id, Outcome::Completed(completion));
        }
        streams || finish.is_some()
    }

    fn close(&mut self, id: RequestId, outcome: Outcome) {
        let open = self.open_requests.remove(&id);
        self.records.extend(open.map(|open| Record::new(&open.request, open.prompt_tokens, outcome)));
    }
}
