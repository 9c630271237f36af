//! The scheduler's side of an exchange with the store. See [`crate::siblings`].

use std::collections::BTreeMap;

use super::Scheduler;
use crate::backend::state::Backend;
use crate::fleet::members::Fleet;
use crate::placement::gates::pace;
use crate::prefix::index::PinOwner;
use crate::queue::lanes::{Queue, Waiter};
use crate::siblings::lease::{LEASE_SECONDS, Lease, fair_lease};
use crate::siblings::{
    ExchangeReply, ExchangeRequest, GatewayUsage, LeaseRequest, ReceivedEvent, SiblingEvent, UsageByBackend,
};
use crate::{Time, stable_hash};

/// Seconds between exchanges: while a request lacks a lease, while any runs, and otherwise.
const INTERVALS: (f64, f64, f64) = (0.005, 0.02, 0.1);
/// The hashes that one exchange carries: half a million tokens. More are dropped, at the cost of a hit.
const MOST_HASHES: usize = 16_384;
/// Seconds that a request is shut out before it recalls the others' leases. A recall idles the room that is
/// freed, so it does not come sooner under a target, as a claim does.
const RECALL_AFTER: f64 = 2.0;
/// A gateway that has never reached the store takes it that there are this many.
const PRESUMED_GATEWAYS: usize = 2;

#[derive(Debug, Default)]
pub(crate) struct Sharing {
    name: String,
    others: BTreeMap<String, UsageByBackend>,
    /// With this one, when the store last said.
    pub gateways: Option<usize>,
    /// Events stay until the store has answered. Hearing one twice costs little, and missing an end would
    /// leave its prompt pinned.
    outbox: Vec<SiblingEvent>,
    outbox_size: usize,
    /// The length and size of the outbox at the last `outgoing`.
    sent: (usize, usize),
    asked_at: Time,
    times_asked: u64,
    /// `None` while the store is out of reach.
    pub leased_until: Option<Time>,
    /// After an outage the others get this long to come back, before their shares are taken.
    rejoin_grace_until: Time,
    /// The store's clock less this one's, in milliseconds.
    offset: i64,
}

impl Sharing {
    pub fn tell(&mut self, event: SiblingEvent) {
        let size = match &event {
            SiblingEvent::Placed { prompts, .. } => prompts.iter().map(|(hashes, _)| 1 + hashes.len()).sum(),
            _ => 0,
        };
        if self.leased_until.is_some()
            && self.outbox_size + size <= MOST_HASHES
            && self.outbox.len() < MOST_HASHES
        {
            self.outbox_size += size;
            self.outbox.push(event);
        }
    }

    fn even_share(&self, budget: u64) -> u64 {
        budget / self.gateways.unwrap_or(PRESUMED_GATEWAYS) as u64
    }
}

impl Scheduler {
    /// From here on the budgets are shared. `name` is this gateway's, and no other's ever.
    pub fn join_siblings(&mut self, name: String) {
        self.sharing = Some(Sharing { name, ..Sharing::default() });
        self.keep_leases(Time::START);
    }

    /// Gives up at once the part of each lease that it is about to hand back.
    pub fn begin_exchange(&mut self, now: Time) -> Option<ExchangeRequest> {
        self.read_notes(now);
        self.keep_leases(now);
        let sharing = self.sharing.as_mut()?;
        (sharing.asked_at, sharing.sent) = (now, (sharing.outbox.len(), sharing.outbox_size));
        sharing.times_asked += 1;
        let own = sharing.others.keys().take_while(|&other| *other < sharing.name).count();
        let (mut asks, mut uses) = (BTreeMap::new(), UsageByBackend::new());
        let (mut is_wanted, mut is_used) = (false, false);
        let first_in_line = first_in_line(&self.queue, &self.fleet);
        for (slot, backend) in &mut self.fleet.backends {
            let mut mine = backend.own_use();
            let mut all: Vec<GatewayUsage> = sharing
                .others
                .values()
                .map(|uses| uses.get(&backend.key).copied().unwrap_or_default())
                .collect();
            let first = first_in_line.get(&slot);
            let recall =
                first.filter(|first| is_shut_out(first, backend, now)).map(|first| (u64::MAX, first.rank));
            if let Some((lease, budget)) = backend.lease.as_mut().zip(backend.spec.budget) {
                if let Some(((tokens, rank), first)) = recall.or(lease.want).zip(first) {
                    // The room would go to the higher class, which must not borrow the age of a lower.
                    let rank = rank.max(first.rank);
                    lease.stamp.take_if(|(stamped, _)| *stamped != rank);
                    let stamp = lease.stamp.get_or_insert((rank, rank.whole_milliseconds() + sharing.offset));
                    let tokens = tokens.min(budget.saturating_sub(mine.charge));
                    mine.want =
                        Some(LeaseRequest { tokens, class: first.lane.class as u8, since: stamp.1, budget });
                }
                all.insert(own, mine);
                lease.asked = if backend.retired { 0 } else { fair_lease(budget, &all, own) };
                if sharing.leased_until.is_none() || now < sharing.rejoin_grace_until {
                    lease.asked = lease.asked.min(sharing.even_share(budget));
                }
                if sharing.leased_until.is_some() {
                    lease.tokens = lease.tokens.min(lease.asked);
                }
                // A share that it took for itself in an outage may have been leased to another since.
                let granted = if sharing.leased_until.is_some() { lease.tokens } else { 0 };
                asks.insert(backend.key, (mine.charge.max(granted), lease.asked, budget));
            }
            is_wanted |= all.iter().any(|other| other.want.is_some());
            is_used |= backend.sequences > 0;
            if mine != GatewayUsage::default() {
                uses.insert(backend.key, mine);
            }
        }
        let interval = if is_wanted {
            INTERVALS.0
        } else if is_used || !sharing.outbox.is_empty() {
            INTERVALS.1
        } else {
            INTERVALS.2
        };
        Some(ExchangeRequest { asks, uses, events: sharing.outbox.clone(), interval })
    }

    /// The answer to the last `outgoing`.
    pub fn finish_exchange(&mut self, now: Time, incoming: ExchangeReply) {
        let Some(sharing) = &mut self.sharing else { return };
        let (events, size) = std::mem::take(&mut sharing.sent);
        sharing.outbox.drain(..events);
        sharing.outbox_size -= size;
        let was_away = sharing.leased_until.replace(sharing.asked_at + LEASE_SECONDS).is_none();
        if (was_away || incoming.is_new) && sharing.times_asked > 1 {
            sharing.rejoin_grace_until = now + LEASE_SECONDS;
        }
        if now >= sharing.rejoin_grace_until {
            sharing.gateways = Some(incoming.others.len() + 1);
        }
        (sharing.others, sharing.offset) = (incoming.others, incoming.time - now.whole_milliseconds());
        let name = sharing.name.clone();
        for (_, backend) in &mut self.fleet.backends {
            if let Some(lease) = &mut backend.lease {
                lease.tokens = incoming.grants.get(&backend.key).map_or(0, |&grant| grant.min(lease.asked));
            }
        }
        for (gateway, events) in incoming.events.into_iter().filter(|(gateway, _)| *gateway != name) {
            // Of two gateways that hold a prefix, the one whose name comes first pays for it.
            let holder = if gateway < name { PinOwner::Senior } else { PinOwner::Junior };
            // What happened while this gateway was away is history, not work for the backend to do now.
            for heard in events {
                if let ReceivedEvent::Known(event) = heard {
                    self.mirror(now, stable_hash(gateway.as_bytes()), holder, event, !was_away);
                }
            }
        }
        self.mirror_uses(now);
    }

    /// Falls back on an even share of each budget while the store is out of reach.
    pub(super) fn keep_leases(&mut self, now: Time) {
        let Some(sharing) = &mut self.sharing else { return };
        let has_lapsed = sharing.leased_until.take_if(|until| now > *until).is_some();
        if sharing.leased_until.is_none() {
            for (_, backend) in &mut self.fleet.backends {
                backend.lease.get_or_insert_default().tokens =
                    sharing.even_share(backend.spec.budget.unwrap_or(0));
            }
        }
        if has_lapsed {
            sharing.others.clear();
            (sharing.outbox, sharing.outbox_size, sharing.sent) = Default::default();
            self.mirror_uses(now);
        }
    }

    /// A backend that has just been added has no lease until the store grants one.
    pub(super) fn lease_new_backends(&mut self) {
        for (_, backend) in self.fleet.backends.iter_mut().filter(|_| self.sharing.is_some()) {
            backend.lease.get_or_insert_with(Lease::default);
        }
    }

    fn mirror(&mut self, now: Time, gateway: u64, holder: PinOwner, event: SiblingEvent, is_live: bool) {
        let (SiblingEvent::Placed { backend: key, .. }
        | SiblingEvent::Ended { backend: key, .. }
        | SiblingEvent::Stored { backend: key, .. }) = event;
        let Some((_, backend)) = self.fleet.backends.iter_mut().find(|(_, backend)| backend.key == key)
        else {
            return;
        };
        match event {
            SiblingEvent::Placed { flight, prompts, prefill, paced, session, .. } => {
                backend.mirror.place(&mut backend.index, (gateway, flight), holder, &prompts, now);
                if is_live {
                    pace(backend, now, paced);
                    backend.give(now, prefill);
                }
                if let Some(session) = session {
                    self.sessions.put(session, key);
                }
            }
            SiblingEvent::Ended { flight, computed, output, .. } => {
                backend.index.add_output_tokens(output, now);
                backend.mirror.end(&mut backend.index, (gateway, flight), computed, now);
            }
            SiblingEvent::Stored { response, tokens, .. } => _ = self.responses.put(response, (key, tokens)),
        }
        backend.trim();
    }

    fn mirror_uses(&mut self, now: Time) {
        let Some(sharing) = &self.sharing else { return };
        let others: Vec<_> =
            sharing.others.iter().map(|(name, uses)| (stable_hash(name.as_bytes()), uses)).collect();
        for (_, backend) in &mut self.fleet.backends {
            let uses = others.iter().filter_map(|(gateway, uses)| Some((*gateway, uses.get(&backend.key)?)));
            let oldest = |gateway| {
                uses.clone().find(|(other, u)| *other == gateway && u.sequences > 0).map(|(_, u)| u.oldest)
            };
            backend.mirror.prune(&mut backend.index, oldest, now);
            // A gateway that thinks a backend slower than it is would send it nothing, and so never learn.
            let own = backend.sequences - backend.mirror.total.sequences;
            let busiest = uses.clone().map(|(_, other)| other).max_by_key(|other| other.sequences);
            if let Some(speeds) = busiest.filter(|other| other.sequences > own).and_then(|other| other.speeds)
            {
                backend.speed.adopt(speeds);
            }
            let total = uses.fold(GatewayUsage::default(), |sum, (_, other)| GatewayUsage {
                private: sum.private + other.private,
                growth: sum.growth + other.growth,
                sequences: sum.sequences + other.sequences,
                context: sum.context + other.context,
                ..sum
            });
            backend.set_others(total);
        }
    }
}

/// Whether a request has long lacked what no lease counts: a sequence slot, or room beside bypass traffic.
/// Another gateway sees its own requests end first, and would refill what they free for ever.
fn is_shut_out(waiter: &Waiter, backend: &Backend, now: Time) -> bool {
    let mut limits = backend.max_sequences().into_iter().chain(backend.feedback.hold_at(now));
    let lacks = waiter.claim == Some(backend.key) || limits.any(|most| backend.sequences >= most);
    lacks && backend.health.is_good() && now - waiter.job.arrived >= RECALL_AFTER
}

/// By the slot of each backend, the oldest request of the highest class that waits for one of its models.
fn first_in_line<'q>(queue: &'q Queue, fleet: &Fleet) -> BTreeMap<usize, &'q Waiter> {
    let mut by_pool = BTreeMap::new();
    for (id, head) in queue.lanes.iter().filter_map(|(id, lane)| Some((id, *lane.order.first()?))) {
        let first = by_pool.entry(id.pool).or_insert((id.class, head));
        *first = (id.class, head).min(*first);
    }
    let mut heads: Vec<_> = by_pool.into_iter().collect();
    heads.sort_unstable_by_key(|&(_, head)| head);
    let mut by_slot = BTreeMap::new();
    for (pool, (_, (_, ticket))) in heads {
        for &slot in fleet.pools.get(&pool).iter().flat_map(|pool| &pool.backends) {
            by_slot.entry(slot).or_insert(&queue.waiters[&ticket]);
        }
    }
    by_slot
}
