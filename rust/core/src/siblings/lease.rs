//! How much of one backend's budget this gateway may use, and how much it should ask for.

use super::format::{GatewayUsage, LeaseAsk, LeaseRequest};
use crate::config::Priority;
use crate::time::Time;

/// How long the store keeps the leases of a gateway that it has not heard from.
pub const LEASE_TTL_SECONDS: f64 = 3.0;

/// How a gateway's most urgent waiting job for a backend compares with its siblings'.
#[derive(Clone, Copy)]
pub(crate) struct Urgency {
    pub priority: Priority,
    pub effective_arrival: Time,
    /// The job needs the siblings to admit nothing more to the backend, whatever lease it lacks.
    pub recalls_leases: bool,
}

/// The lease that waiting jobs lack.
#[derive(Clone, Copy, Debug)]
struct Deficit {
    tokens: u64,
    earliest_arrival: Time,
}

/// This gateway's part of one backend's budget. Amounts are in KV tokens.
#[derive(Debug, Default)]
pub(crate) struct Lease {
    /// What may be in use. After the lease has shrunk, it can be less than what is.
    tokens: u64,
    last_wish: u64,
    deficit: Option<Deficit>,
    /// An effective arrival, and the time on the store's clock that the siblings were told for it. The offset
    /// between the clocks wavers, and if that reordered two gateways' requests, each could wait for the
    /// other.
    published_arrival: Option<(Time, i64)>,
}

impl Lease {
    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    /// Each pass over the queue works the deficit out afresh.
    pub fn clear_deficit(&mut self) {
        self.deficit = None;
    }

    /// Notes a waiting job that would be admitted given `tokens` more of lease.
    pub fn add_deficit(&mut self, tokens: u64, effective_arrival: Time) {
        let before = self.deficit.unwrap_or(Deficit { tokens: 0, earliest_arrival: effective_arrival });
        let deficit = Deficit {
            tokens: before.tokens + tokens,
            earliest_arrival: before.earliest_arrival.min(effective_arrival),
        };
        self.deficit = (deficit.tokens > 0).then_some(deficit);
    }

    /// Sets the lease without the store, while that is out of reach.
    pub fn fall_back_to(&mut self, tokens: u64) {
        self.tokens = tokens;
    }

    /// Takes what the store granted, which is `None` for a backend that was not in the exchange.
    pub fn accept_grant(&mut self, grant: Option<u64>) {
        self.tokens = grant.unwrap_or(0).min(self.last_wish);
    }

    /// What to ask the siblings to leave free, if anything. `charge` is what this gateway has in use.
    pub(super) fn request(
        &mut self,
        urgency: Urgency,
        charge: u64,
        budget: u64,
        store_clock_offset_ms: i64,
    ) -> Option<LeaseRequest> {
        let deficit = if urgency.recalls_leases {
            Deficit { tokens: budget, earliest_arrival: urgency.effective_arrival }
        } else {
            self.deficit?
        };
        // The room would go to the job of the highest priority, which must not borrow the age of a lower one.
        let arrival = deficit.earliest_arrival.max(urgency.effective_arrival);
        self.published_arrival.take_if(|(published, _)| *published != arrival);
        let on_store_clock = arrival.whole_milliseconds() + store_clock_offset_ms;
        let &mut (_, since) = self.published_arrival.get_or_insert((arrival, on_store_clock));
        let tokens = deficit.tokens.min(budget.saturating_sub(charge));
        Some(LeaseRequest { tokens, priority: urgency.priority as u8, since, budget })
    }

    /// Asks the store for `wish`. If that is less than the present lease, the rest is given up at once, since
    /// the store may grant it to a sibling before its reply has come.
    pub(super) fn ask(&mut self, wish: u64, charge: u64, budget: u64, was_granted: bool) -> LeaseAsk {
        self.last_wish = wish;
        // A lease that the gateway took for itself in an outage may have been granted to a sibling since.
        if !was_granted {
            return LeaseAsk { keep: charge, wish, budget };
        }
        self.tokens = self.tokens.min(wish);
        LeaseAsk { keep: charge.max(self.tokens), wish, budget }
    }
}

/// The lease that the gateway at position `own` in `gateways` should have, by a rule that all of them follow.
///
/// Each keeps what it has in use. Free room goes first to the lease requests, by priority and then by age,
/// whichever gateway they come from. What is left is split evenly.
pub(super) fn fair_lease(budget: u64, gateways: &[GatewayUsage], own: usize) -> u64 {
    let mut requests: Vec<_> =
        gateways.iter().enumerate().filter_map(|(gateway, usage)| Some((usage.want?, gateway))).collect();
    requests.sort_unstable_by_key(|&(request, gateway)| (request.priority, request.since, gateway));
    // The store grants the first requester nothing beyond the budget as that gateway has it.
    let budget = requests.first().map_or(budget, |(request, _)| request.budget.min(budget));
    let in_use = gateways.iter().map(|usage| usage.charge).fold(0, u64::saturating_add);
    let mut free = budget.saturating_sub(in_use);
    let mut granted = 0;
    for (request, gateway) in requests {
        if gateway == own {
            granted = request.tokens.min(free);
        }
        if request.tokens > free {
            // Room that is freed from now on is for that request, so the others may not refill what they
            // free.
            return if gateway == own || granted > 0 { gateways[own].charge + granted } else { 0 };
        }
        free -= request.tokens;
    }
    gateways[own].charge + granted + free / gateways.len() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leases(uses: [(u64, Option<(u64, i64)>); 2]) -> [u64; 2] {
        let want = |(tokens, since)| LeaseRequest { tokens, priority: 1, since, budget: 1000 };
        let uses = uses.map(|(charge, wanted)| GatewayUsage {
            charge,
            want: wanted.map(want),
            ..GatewayUsage::default()
        });
        [0, 1].map(|own| fair_lease(1000, &uses, own))
    }

    #[test]
    fn room_goes_to_the_oldest_want_and_the_rest_is_split() {
        assert_eq!(leases([(600, None), (0, None)]), [800, 200]);
        assert_eq!(leases([(0, None), (0, Some((800, 5)))]), [100, 900]);
        assert_eq!(leases([(0, Some((800, 7))), (0, Some((800, 5)))]), [200, 800]);
        assert_eq!(leases([(300, Some((10, 7))), (100, Some((800, 5)))]), [0, 700]);
    }
}
