//! The queue: one lane for each priority, tenant and pool.
//!
//! With one list, a long run of jobs for one model or tenant would hide the others behind it. With lanes, the
//! first job of each is always in view.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};

use foldhash::HashMap;
use strum::EnumCount;

use super::fairness::TenantAccounts;
use super::wait_clock::{JobClock, PoolClock};
use super::waiter::{LaneId, Waiter};
use crate::config::Priority;
use crate::ids::{PoolId, TicketId};
use crate::job::{WaitCause, WaitTimes};
use crate::math::RecentRate;
use crate::time::Time;

/// The bounds of `Retry-After`, in seconds. OpenAI's clients ignore a value of more than a minute.
const MIN_RETRY_AFTER: f64 = 1.0;
const MAX_RETRY_AFTER: f64 = 60.0;
/// A queue that has not moved lately is taken to drain at this many jobs a second.
const MIN_DRAIN_RATE: f64 = 0.1;

/// A job in a list that is sorted by some time. Equal times go in order of submission.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Timed {
    time: Time,
    ticket: TicketId,
}

impl Timed {
    fn new(time: Time, ticket: TicketId) -> Self {
        Self { time: time.truncated_to_microseconds(), ticket }
    }
}

/// A job's position in the order of service. The fields are compared in turn, and the least goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Turn {
    priority: Priority,
    tenant_virtual_time: u64,
    arrival: Timed,
    pub lane: LaneId,
}

impl Turn {
    pub fn ticket(self) -> TicketId {
        self.arrival.ticket
    }
}

/// A lane's position in the order of refusal. The fields are compared in turn, and the greatest goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Tail {
    priority: Priority,
    lane_length: usize,
    last_arrival: Timed,
}

#[derive(Default)]
struct Lane {
    /// By effective arrival.
    jobs: BTreeSet<Timed>,
    estimated_tokens: u64,
    /// This lane's entries in `PoolQueue::heads` and `Queue::tails`.
    listed: Option<(Turn, Tail)>,
}

/// What waits in one lane.
pub(crate) struct LaneSize {
    pub pool: PoolId,
    pub jobs: usize,
    pub prompt_tokens: u64,
}

struct Entry {
    waiter: Waiter,
    /// What it added to its lane's total. The waiter's own price may be revised while it waits.
    estimated_tokens: u64,
    clock: JobClock,
}

/// The part of the queue for one pool. It exists while any job waits for that pool.
struct PoolQueue {
    /// The first job of each lane.
    heads: BTreeSet<Turn>,
    clock: PoolClock,
}

/// All waiting jobs, indexed by order of service, by order of refusal and by deadline.
pub(crate) struct Queue {
    entries: HashMap<TicketId, Entry>,
    lanes: BTreeMap<LaneId, Lane>,
    pools: BTreeMap<PoolId, PoolQueue>,
    tails: BTreeSet<Tail>,
    deadlines: BTreeSet<Timed>,
    tenants: TenantAccounts,
    body_bytes: usize,
    last_ticket: TicketId,
    last_empty_at: Time,
    admissions: RecentRate,
    /// The jobs that the latest pass gave a cause of their own.
    with_own_cause: Vec<TicketId>,
    /// Over all jobs that have left the queue.
    total_waits: WaitTimes,
}

impl Queue {
    pub fn new() -> Self {
        Self {
            entries: HashMap::default(),
            lanes: BTreeMap::new(),
            pools: BTreeMap::new(),
            tails: BTreeSet::new(),
            deadlines: BTreeSet::new(),
            tenants: TenantAccounts::default(),
            body_bytes: 0,
            last_ticket: TicketId::MIN,
            last_empty_at: Time::START,
            admissions: RecentRate::default(),
            with_own_cause: Vec::new(),
            total_waits: WaitTimes::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn body_bytes(&self) -> usize {
        self.body_bytes
    }

    /// For a queue that is not empty, how long it has been since it was.
    pub fn seconds_since_empty(&self, now: Time) -> f64 {
        now - self.last_empty_at
    }

    /// The whole seconds until the jobs that wait now will have been admitted, at the recent rate.
    pub fn retry_after(&self, now: Time) -> u32 {
        let seconds = self.len() as f64 / self.admissions.per_second(now).max(MIN_DRAIN_RATE);
        seconds.ceil().clamp(MIN_RETRY_AFTER, MAX_RETRY_AFTER) as u32
    }

    /// Panics if the job is not waiting.
    pub fn waiter(&self, ticket: TicketId) -> &Waiter {
        &self.entries[&ticket].waiter
    }

    /// The fields that the queue is sorted by (lane, effective arrival and deadline) must not be changed.
    pub fn waiter_mut(&mut self, ticket: TicketId) -> &mut Waiter {
        &mut self.entries.get_mut(&ticket).expect("the job is waiting").waiter
    }

    pub fn push(&mut self, now: Time, waiter: Waiter) -> TicketId {
        if self.is_empty() {
            self.last_empty_at = now;
        }
        self.last_ticket = self.last_ticket.next();
        let (ticket, estimated_tokens) = (self.last_ticket, waiter.price.estimated_tokens);
        let pool = self
            .pools
            .entry(waiter.lane.pool)
            .or_insert_with(|| PoolQueue { heads: BTreeSet::new(), clock: PoolClock::new(now) });
        let clock = JobClock::new(now, &pool.clock);
        self.tenants.job_entered(waiter.lane);
        self.body_bytes += waiter.job.body_bytes;
        let lane = self.lanes.entry(waiter.lane).or_default();
        lane.jobs.insert(Timed::new(waiter.effective_arrival, ticket));
        lane.estimated_tokens += estimated_tokens;
        self.relist(waiter.lane);
        self.deadlines.insert(Timed::new(waiter.deadline, ticket));
        self.entries.insert(ticket, Entry { waiter, estimated_tokens, clock });
        ticket
    }

    /// Takes out a job that has been refused or whose client has left.
    pub fn remove(&mut self, now: Time, ticket: TicketId) -> Option<(Waiter, WaitTimes)> {
        let Entry { waiter, estimated_tokens, clock } = self.entries.remove(&ticket)?;
        let waited = clock.read(now, &self.pools[&waiter.lane.pool].clock);
        self.total_waits += waited;
        self.body_bytes -= waiter.job.body_bytes;
        self.deadlines.remove(&Timed::new(waiter.deadline, ticket));
        let lane = self.lanes.get_mut(&waiter.lane).expect("every waiting job is in a lane");
        lane.jobs.remove(&Timed::new(waiter.effective_arrival, ticket));
        lane.estimated_tokens -= estimated_tokens;
        self.relist(waiter.lane);
        self.tenants.job_left(waiter.lane, self.lanes.len());
        Some((waiter, waited))
    }

    /// Takes out a job that is being admitted, and charges its tenant for `work_tokens`.
    pub fn remove_admitted(&mut self, now: Time, ticket: TicketId, work_tokens: u64) -> (Waiter, WaitTimes) {
        let Waiter { job, lane, .. } = self.waiter(ticket);
        let (lane, work) = (*lane, (work_tokens as f64 / job.share).ceil() as u64);
        self.tenants.charge(lane, work);
        self.admissions.add(now, 1.0);
        // The tenant's lanes for other pools have moved back too.
        let mut from = Included(LaneId { pool: PoolId::MIN, ..lane });
        while let Some((&other, _)) = self.lanes.range((from, Unbounded)).next()
            && (other.priority, other.tenant) == (lane.priority, lane.tenant)
        {
            if other != lane {
                self.relist(other);
            }
            from = Excluded(other);
        }
        self.remove(now, ticket).expect("the job is waiting")
    }

    /// Makes every job follow its pool's cause again. A pass begins with this.
    pub fn clear_own_causes(&mut self, now: Time) {
        for ticket in self.with_own_cause.drain(..) {
            if let Some(Entry { waiter, clock, .. }) = self.entries.get_mut(&ticket) {
                clock.set_cause(now, &self.pools[&waiter.lane.pool].clock, None);
            }
        }
    }

    /// Notes why a job is held. If it `is_first_in_pool`, that is the cause for those behind it too.
    pub fn set_cause(&mut self, now: Time, ticket: TicketId, cause: WaitCause, is_first_in_pool: bool) {
        let Entry { waiter, clock, .. } = self.entries.get_mut(&ticket).expect("the job is waiting");
        let pool = &mut self.pools.get_mut(&waiter.lane.pool).expect("every job is in a pool").clock;
        if is_first_in_pool {
            pool.set_cause(now, cause);
        } else if cause != pool.cause() {
            clock.set_cause(now, pool, Some(cause));
            self.with_own_cause.push(ticket);
        }
    }

    pub fn wait_times(&self, now: Time, ticket: TicketId) -> Option<WaitTimes> {
        let Entry { waiter, clock, .. } = self.entries.get(&ticket)?;
        Some(clock.read(now, &self.pools[&waiter.lane.pool].clock))
    }

    pub fn total_waits(&self) -> WaitTimes {
        self.total_waits
    }

    /// How many jobs are waiting for each cause, indexed by the cause.
    pub fn jobs_by_cause(&self) -> [usize; WaitCause::COUNT] {
        let mut jobs = [0; WaitCause::COUNT];
        let pool_cause = |pool: PoolId| self.pools[&pool].clock.cause() as usize;
        for lane in self.lane_sizes() {
            jobs[pool_cause(lane.pool)] += lane.jobs;
        }
        for entry in self.with_own_cause.iter().filter_map(|ticket| self.entries.get(ticket)) {
            if let Some(cause) = entry.clock.own_cause() {
                jobs[pool_cause(entry.waiter.lane.pool)] -= 1;
                jobs[cause as usize] += 1;
            }
        }
        jobs
    }

    /// A job whose deadline has passed.
    pub fn expired(&self, now: Time) -> Option<TicketId> {
        self.deadlines.first().map(|first| first.ticket).filter(|&ticket| self.waiter(ticket).deadline <= now)
    }

    /// The job to refuse when the queue is full: the newest one in the longest lane of the lowest priority.
    /// A tenant that fills the queue therefore keeps no other tenant out.
    pub fn first_to_refuse(&self) -> Option<TicketId> {
        self.tails.last().map(|tail| tail.last_arrival.ticket)
    }

    pub fn lane_sizes(&self) -> impl Iterator<Item = LaneSize> {
        self.lanes.iter().map(|(id, lane)| LaneSize {
            pool: id.pool,
            jobs: lane.jobs.len(),
            prompt_tokens: lane.estimated_tokens,
        })
    }

    /// For each pool, the job with the earliest effective arrival in its highest waiting priority, whatever
    /// its tenant. They are sorted in that same order.
    pub fn most_urgent_of_each_pool(&self) -> impl Iterator<Item = &Waiter> {
        let most_urgent =
            |pool: &PoolQueue| pool.heads.iter().map(|turn| (turn.priority, turn.arrival)).min();
        let mut firsts: Vec<_> = self.pools.values().filter_map(most_urgent).collect();
        firsts.sort_unstable();
        firsts.into_iter().map(|(_, arrival)| self.waiter(arrival.ticket))
    }

    pub(super) fn first_turn_of_each_pool(&self) -> impl Iterator<Item = Turn> {
        self.pools.values().filter_map(|pool| pool.heads.first().copied())
    }

    /// The first job of each lane of the same pool that comes after `turn`.
    pub(super) fn heads_after(&self, turn: Turn) -> impl Iterator<Item = Turn> {
        let pool = self.pools.get(&turn.lane.pool).into_iter();
        pool.flat_map(move |pool| pool.heads.range((Excluded(turn), Unbounded))).copied()
    }

    pub(super) fn next_in_lane(&self, turn: Turn) -> Option<Turn> {
        let arrival = *self.lanes.get(&turn.lane)?.jobs.range((Excluded(turn.arrival), Unbounded)).next()?;
        Some(Turn { tenant_virtual_time: self.tenants.virtual_time(turn.lane), arrival, ..turn })
    }

    /// Brings `heads` and `tails` up to date with a lane, and drops the lane if it is empty.
    fn relist(&mut self, id: LaneId) {
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        let heads = &mut self.pools.get_mut(&id.pool).expect("every lane is in a pool").heads;
        if let Some((head, tail)) = lane.listed.take() {
            heads.remove(&head);
            self.tails.remove(&tail);
        }
        let Some((&arrival, &last_arrival)) = lane.jobs.first().zip(lane.jobs.last()) else {
            self.lanes.remove(&id);
            if heads.is_empty() {
                self.pools.remove(&id.pool);
            }
            return;
        };
        let priority = id.priority;
        let head = Turn { priority, tenant_virtual_time: self.tenants.virtual_time(id), arrival, lane: id };
        let tail = Tail { priority, lane_length: lane.jobs.len(), last_arrival };
        heads.insert(head);
        self.tails.insert(tail);
        lane.listed = Some((head, tail));
    }
}
