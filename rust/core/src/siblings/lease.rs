//! How much of a backend's budget a gateway may use, and how much it should ask for.

use crate::Time;
use crate::siblings::{GatewayUsage, LeaseRequest};

/// How long the store keeps the leases of a gateway that it has not heard from.
pub const LEASE_TTL_SECONDS: f64 = 3.0;
/// A gateway trusts a lease for half as long, so that it gives one up before the store can give it away.
pub(crate) const LEASE_SECONDS: f64 = LEASE_TTL_SECONDS / 2.0;

#[derive(Debug, Default)]
pub(crate) struct Lease {
    /// What may be in use here. It can be less than what is.
    pub tokens: u64,
    /// What was last asked for.
    pub asked: u64,
    /// What the waiting requests lack, and the rank of the first of them: its arrival, unless put back.
    pub want: Option<(u64, Time)>,
    /// A rank, and its time as the other gateways were told it. All must rank it alike from one
    /// exchange to the next, or two could each wait for the other.
    pub stamp: Option<(Time, i64)>,
}

impl Lease {
    pub fn lack(&mut self, tokens: u64, rank: Time) {
        let (before, first) = self.want.unwrap_or((0, rank));
        self.want = Some((before + tokens, first.min(rank))).filter(|&(tokens, _)| tokens > 0);
    }
}

/// The lease that gateway `own` should have, by a rule that all of them follow. Free room goes first to
/// the requests of the highest class that have waited longest, wherever they are, and what is left is split
/// evenly.
pub(crate) fn fair_lease(budget: u64, uses: &[GatewayUsage], own: usize) -> u64 {
    let mut wants: Vec<_> = uses.iter().enumerate().filter_map(|(i, other)| Some((other.want?, i))).collect();
    wants.sort_unstable_by_key(|&(want, i)| (want.class, want.since, i));
    // The store grants the first of them nothing past its own idea of the budget.
    let budget = wants.first().map_or(budget, |(want, _)| want.budget.min(budget));
    let mut free = budget.saturating_sub(uses.iter().map(|other| other.charge).fold(0, u64::saturating_add));
    let mut given = 0;
    for (LeaseRequest { tokens, .. }, i) in wants {
        if i == own {
            given = tokens.min(free);
        }
        if tokens > free {
            // Room that is freed from now on is for that request, so no other may be let into it.
            return if i == own || given > 0 { uses[own].charge + given } else { 0 };
        }
        free -= tokens;
    }
    uses[own].charge + given + free / uses.len() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leases(uses: [(u64, Option<(u64, i64)>); 2]) -> [u64; 2] {
        let want = |(tokens, since)| LeaseRequest { tokens, class: 1, since, budget: 1000 };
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
