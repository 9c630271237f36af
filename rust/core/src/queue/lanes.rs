//! The requests that wait, in one lane for each class, tenant and model.
//!
//! Lanes keep a long queue for one model or tenant from hiding the others. Between tenants the order is
//! start-time fair queueing, in tokens of work.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use foldhash::HashMap;

use crate::Time;
use crate::config::Priority;
use crate::ids::{BackendId, TenantId, TicketId};
use crate::job::description::{Job, Price};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LaneId {
    pub class: Priority,
    pub tenant: TenantId,
    pub pool: u64,
}

/// Equal times go by ticket.
pub(crate) type Place = (Time, TicketId);

fn place(time: Time, ticket: TicketId) -> Place {
    (time.truncated_to_microseconds(), ticket)
}

/// A request's place in the order of service: by class, then by its tenant's work so far, then by rank.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Turn {
    class: Priority,
    served: u64,
    place: Place,
    pub lane: LaneId,
}

impl Turn {
    const FIRST: Self = Self {
        class: Priority::High,
        served: 0,
        place: (Time::from_seconds(f64::NEG_INFINITY), TicketId::MIN),
        lane: LaneId { class: Priority::High, tenant: TenantId::ANONYMOUS, pool: 0 },
    };

    pub fn ticket(self) -> TicketId {
        self.place.1
    }
}

/// A lane's class, its length and its last request.
type Tail = (Priority, usize, Place);

pub(crate) struct Waiter {
    pub job: Job,
    pub price: Price,
    /// Its prompts as estimated on arrival.
    pub tokens: u64,
    pub lane: LaneId,
    /// Its order in the lane: the arrival, put back for costly work under a target.
    pub rank: Time,
    pub deadline: Time,
    pub target: Option<Target>,
    /// The key of the backend that stores the response which it continues, and that response's tokens.
    pub continues: Option<(BackendId, u32)>,
    /// The key of its LoRA adapter.
    pub adapter: Option<u64>,
    /// The key of the backend that is being emptied for it.
    pub claim: Option<BackendId>,
}

#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub seconds: f64,
    /// Its prefill alone would miss the target, so only its wait counts.
    pub wait_only: bool,
}

#[derive(Default)]
pub(crate) struct Lane {
    pub order: BTreeSet<Place>,
    pub tokens: u64,
    /// Its entries in `heads` and `tails`.
    listed: Option<(Turn, Tail)>,
}

#[derive(Default)]
struct Share {
    /// The tenant's work so far, on the virtual clock.
    served: u64,
    waiting: usize,
}

#[derive(Default)]
pub(crate) struct Queue {
    pub waiters: HashMap<TicketId, Waiter>,
    pub lanes: BTreeMap<LaneId, Lane>,
    /// The first of each lane, by pool.
    heads: BTreeSet<(u64, Turn)>,
    tails: BTreeSet<Tail>,
    deadlines: BTreeSet<Place>,
    pub bytes: usize,
    shares: HashMap<(Priority, TenantId), Share>,
    /// For each class, the `served` of the tenant that was last let through. A tenant that starts to wait
    /// starts from here, so being quiet earns no credit.
    clocks: [u64; 3],
}

impl Queue {
    pub fn push(&mut self, ticket: TicketId, waiter: Waiter) {
        let LaneId { class, tenant, .. } = waiter.lane;
        let share = self.shares.entry((class, tenant)).or_default();
        if share.waiting == 0 {
            share.served = share.served.max(self.clocks[class as usize]);
        }
        share.waiting += 1;
        self.bytes += waiter.job.body_bytes;
        let lane = self.lanes.entry(waiter.lane).or_default();
        lane.order.insert(place(waiter.rank, ticket));
        lane.tokens += waiter.tokens;
        self.relist(waiter.lane);
        self.deadlines.insert(place(waiter.deadline, ticket));
        self.waiters.insert(ticket, waiter);
    }

    pub fn remove(&mut self, ticket: TicketId) -> Option<Waiter> {
        let waiter = self.waiters.remove(&ticket)?;
        self.bytes -= waiter.job.body_bytes;
        self.deadlines.remove(&place(waiter.deadline, ticket));
        let lane = self.lanes.get_mut(&waiter.lane)?;
        lane.order.remove(&place(waiter.rank, ticket));
        lane.tokens -= waiter.tokens;
        self.relist(waiter.lane);
        self.shares.get_mut(&(waiter.lane.class, waiter.lane.tenant))?.waiting -= 1;
        // Debts of tenants that have gone are forgiven before they can pile up.
        if self.shares.len() > 2 * self.lanes.len() + 1024 {
            self.shares.retain(|_, share| share.waiting > 0);
        }
        Some(waiter)
    }

    fn served(&self, lane: LaneId) -> u64 {
        self.shares.get(&(lane.class, lane.tenant)).map_or(0, |share| share.served)
    }

    pub fn charge(&mut self, lane: LaneId, work: u64) {
        if let Some(share) = self.shares.get_mut(&(lane.class, lane.tenant)) {
            let clock = &mut self.clocks[lane.class as usize];
            *clock = share.served.max(*clock);
            share.served += work;
        }
        let mut from = Some(0);
        while let Some(pool) = from {
            let mut own = self.lanes.range(LaneId { pool, ..lane }..=LaneId { pool: u64::MAX, ..lane });
            let Some((&id, _)) = own.next() else { return };
            self.relist(id);
            from = id.pool.checked_add(1);
        }
    }

    pub fn first_of_each_pool(&self) -> impl Iterator<Item = Turn> {
        let next =
            |&&(pool, _): &&(u64, Turn)| self.heads.range((pool.checked_add(1)?, Turn::FIRST)..).next();
        std::iter::successors(self.heads.first(), next).map(|&(_, turn)| turn)
    }

    /// The first request of each later lane in the same pool.
    pub fn heads_after(&self, turn: Turn) -> impl Iterator<Item = Turn> {
        let later = self.heads.range((Excluded((turn.lane.pool, turn)), Unbounded));
        later.map_while(move |&(pool, head)| (pool == turn.lane.pool).then_some(head))
    }

    /// The next request in the same lane.
    pub fn behind(&self, turn: Turn) -> Option<Turn> {
        let place = *self.lanes.get(&turn.lane)?.order.range((Excluded(turn.place), Unbounded)).next()?;
        Some(Turn { served: self.served(turn.lane), place, ..turn })
    }

    /// The earliest deadline, and whose it is.
    pub fn next_deadline(&self) -> Option<(Time, TicketId)> {
        self.deadlines.first().map(|&(_, ticket)| (self.waiters[&ticket].deadline, ticket))
    }

    /// Who gives way when the queue is over its limits: the last in the longest lane of the lowest class.
    /// A tenant that fills the queue then keeps no one else out.
    pub fn last(&self) -> Option<TicketId> {
        self.tails.last().map(|&(_, _, (_, ticket))| ticket)
    }

    /// Brings `heads` and `tails` up to date with a lane, and drops the lane if it is empty.
    fn relist(&mut self, id: LaneId) {
        let served = self.served(id);
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        if let Some((head, tail)) = lane.listed.take() {
            self.heads.remove(&(id.pool, head));
            self.tails.remove(&tail);
        }
        let Some((&place, &last)) = lane.order.first().zip(lane.order.last()) else {
            self.lanes.remove(&id);
            return;
        };
        let (head, tail) =
            (Turn { class: id.class, served, place, lane: id }, (id.class, lane.order.len(), last));
        self.heads.insert((id.pool, head));
        self.tails.insert(tail);
        lane.listed = Some((head, tail));
    }
}
