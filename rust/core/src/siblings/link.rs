//! This gateway's standing with the state store: who its siblings are, and what it still has to tell them.

use std::collections::BTreeMap;

use super::format::{ExchangeReply, GatewayUsage, LeaseAsk, ReceivedEvent, SiblingEvent, UsageByBackend};
use super::lease::{LEASE_TTL_SECONDS, Lease, Urgency, fair_lease};
use crate::ids::{BackendId, GatewayId};
use crate::prefix::PinOwner;
use crate::time::Time;

/// A gateway trusts its leases for half their lifetime, so that it gives them up before the store can grant
/// them to a sibling.
const LEASE_TRUSTED_SECONDS: f64 = LEASE_TTL_SECONDS / 2.0;
/// The most piece hashes in one exchange, about half a million tokens; and the most events. Further events
/// are dropped, which costs a sibling a cache hit.
const MAX_OUTBOX_HASHES: usize = 16_384;
const MAX_OUTBOX_EVENTS: usize = 16_384;
/// A gateway that has never reached the store assumes that there are this many gateways.
const ASSUMED_GATEWAYS: usize = 2;

/// An event from a sibling.
pub(crate) struct Announcement {
    pub sender: GatewayId,
    pub pin_owner: PinOwner,
    /// `false` if it happened while this gateway had no contact with the store. The engine has then done the
    /// prefill long since.
    pub is_recent: bool,
    pub event: SiblingEvent,
}

/// Events stay here until the store has answered. A sibling that hears one twice loses little, but one that
/// missed the end of a flight would keep its prompt pinned.
#[derive(Debug, Default)]
struct Outbox {
    events: Vec<SiblingEvent>,
    hashes: usize,
    /// How much of the above went out with the exchange that is under way.
    events_sent: usize,
    hashes_sent: usize,
}

/// The state of the conversation with the store. The leases themselves are kept with their backends.
#[derive(Debug, Default)]
pub(crate) struct StoreLink {
    /// Names sort by the gateways' start times.
    own_name: String,
    siblings: BTreeMap<String, UsageByBackend>,
    /// The number of gateways, with this one, when the store last said.
    gateways: Option<usize>,
    outbox: Outbox,
    exchange_began_at: Time,
    exchanges_begun: u64,
    /// `None` while the store is out of reach.
    leases_trusted_until: Option<Time>,
    /// After an outage the siblings get until then to come back, before their part of a budget is taken.
    rejoin_grace_until: Time,
    /// The store's clock less this gateway's.
    store_clock_offset_ms: i64,
}

impl StoreLink {
    pub fn new(own_name: String) -> Self {
        Self { own_name, ..Self::default() }
    }

    pub fn is_up(&self) -> bool {
        self.leases_trusted_until.is_some()
    }

    pub fn gateways(&self) -> Option<usize> {
        self.gateways
    }

    /// What each gateway keeps to without the store.
    pub fn even_part_of(&self, budget: u64) -> u64 {
        budget / self.gateways.unwrap_or(ASSUMED_GATEWAYS) as u64
    }

    /// What each sibling that uses `backend` last said of it.
    pub fn siblings_on(
        &self,
        backend: BackendId,
    ) -> impl Iterator<Item = (GatewayId, &GatewayUsage)> + Clone {
        self.siblings
            .iter()
            .filter_map(move |(name, usage)| Some((GatewayId::named(name), usage.get(&backend)?)))
    }

    /// Queues an event for the siblings.
    pub fn announce(&mut self, event: SiblingEvent) {
        let hashes = match &event {
            SiblingEvent::Placed { prompts, .. } => prompts.iter().map(|(hashes, _)| 1 + hashes.len()).sum(),
            _ => 0,
        };
        let has_room =
            self.outbox.hashes + hashes <= MAX_OUTBOX_HASHES && self.outbox.events.len() < MAX_OUTBOX_EVENTS;
        if self.is_up() && has_room {
            self.outbox.hashes += hashes;
            self.outbox.events.push(event);
        }
    }

    /// If the store has not answered for too long, forgets the siblings and returns `true`.
    pub fn expire(&mut self, now: Time) -> bool {
        let has_expired = self.leases_trusted_until.take_if(|until| now > *until).is_some();
        if has_expired {
            self.siblings.clear();
            self.outbox = Outbox::default();
        }
        has_expired
    }

    /// Returns the events to send.
    pub fn begin_exchange(&mut self, now: Time) -> Vec<SiblingEvent> {
        self.exchange_began_at = now;
        self.exchanges_begun += 1;
        self.outbox.events_sent = self.outbox.events.len();
        self.outbox.hashes_sent = self.outbox.hashes;
        self.outbox.events.clone()
    }

    /// Fills in `own.want` from the lease's deficit, for the gateway's most urgent waiting job.
    pub fn request_lease(&self, lease: &mut Lease, urgency: Urgency, own: &mut GatewayUsage, budget: u64) {
        own.want = lease.request(urgency, own.charge, budget, self.store_clock_offset_ms);
    }

    /// The lease that this gateway should have on `backend`, given its own usage and its siblings'.
    pub fn fair_lease(&self, backend: BackendId, own: GatewayUsage, budget: u64) -> u64 {
        let usage_of = |usage: &UsageByBackend| usage.get(&backend).copied().unwrap_or_default();
        let mut gateways: Vec<_> = self.siblings.values().map(usage_of).collect();
        let own_position = self.siblings.keys().take_while(|&name| *name < self.own_name).count();
        gateways.insert(own_position, own);
        fair_lease(budget, &gateways, own_position)
    }

    /// What to ask of the store for one lease. While some siblings may be unaccounted for, the gateway
    /// wishes for no more than an even part of the budget.
    pub fn ask(&self, lease: &mut Lease, wish: u64, charge: u64, budget: u64) -> LeaseAsk {
        let knows_all_siblings = self.is_up() && self.exchange_began_at >= self.rejoin_grace_until;
        let wish = if knows_all_siblings { wish } else { wish.min(self.even_part_of(budget)) };
        lease.ask(wish, charge, budget, self.is_up())
    }

    /// Takes in the store's reply, less its grants, and returns the siblings' events.
    pub fn finish_exchange(&mut self, now: Time, reply: ExchangeReply) -> Vec<Announcement> {
        self.outbox.events.drain(..std::mem::take(&mut self.outbox.events_sent));
        self.outbox.hashes -= std::mem::take(&mut self.outbox.hashes_sent);
        let was_up = self.is_up();
        self.leases_trusted_until = Some(self.exchange_began_at + LEASE_TRUSTED_SECONDS);
        if (!was_up || reply.is_new) && self.exchanges_begun > 1 {
            self.rejoin_grace_until = now + LEASE_TRUSTED_SECONDS;
        }
        if now >= self.rejoin_grace_until {
            self.gateways = Some(reply.others.len() + 1);
        }
        self.siblings = reply.others;
        self.store_clock_offset_ms = reply.time - now.whole_milliseconds();

        let mut announcements = Vec::new();
        for (name, events) in reply.events.into_iter().filter(|(name, _)| *name != self.own_name) {
            let sender = GatewayId::named(&name);
            let pin_owner =
                if name < self.own_name { PinOwner::OlderSibling } else { PinOwner::YoungerSibling };
            for event in events {
                if let ReceivedEvent::Known(event) = event {
                    announcements.push(Announcement { sender, pin_owner, is_recent: was_up, event });
                }
            }
        }
        announcements
    }
}
