//! The other gateways' requests on one backend.

use std::collections::BTreeMap;

use crate::Time;
use crate::prefix::index::{PieceChain, Pin, PinOwner, PrefixIndex};
use crate::siblings::GatewayUsage;

/// Far more than any engine runs. Past it, a request is only remembered as a prefix.
const MOST_FLIGHTS: usize = 100_000;

/// Their prompts are pinned in this gateway's index, so that a prefix that both use is charged once.
#[derive(Debug, Default)]
pub(crate) struct Mirror {
    /// By gateway and flight.
    flights: BTreeMap<(u64, u64), Vec<Pin>>,
    /// Over all of them.
    pub total: GatewayUsage,
}

impl Mirror {
    pub fn place(
        &mut self,
        index: &mut PrefixIndex,
        id: (u64, u64),
        holder: PinOwner,
        prompts: &[(Vec<u64>, u32)],
        now: Time,
    ) {
        let pin = |(hashes, tokens): &(Vec<u64>, u32)| {
            let (pieces, tokens) = (hashes.len() as u64, u64::from(*tokens).max(hashes.len() as u64));
            let ends: Vec<u32> = (1..=pieces).map(|piece| (tokens * piece / pieces) as u32).collect();
            index.pin_for(holder, PieceChain { hashes, ends: &ends })
        };
        let pins = prompts.iter().map(pin).collect();
        self.end(index, id, true, now);
        self.flights.insert(id, pins);
        if self.flights.len() > MOST_FLIGHTS {
            self.end(index, id, true, now);
        }
    }

    pub fn end(&mut self, index: &mut PrefixIndex, id: (u64, u64), computed: bool, now: Time) {
        self.flights.remove(&id).into_iter().flatten().for_each(|pin| index.unpin(pin, computed, now));
    }

    /// Ends the flights whose end was missed. `oldest` gives a gateway's oldest flight, if it has any here.
    pub fn prune(&mut self, index: &mut PrefixIndex, oldest: impl Fn(u64) -> Option<u64>, now: Time) {
        let mut from = 0;
        while let Some((&(gateway, flight), _)) = self.flights.range((from, 0)..).next() {
            if oldest(gateway).is_none_or(|oldest| flight < oldest) {
                self.end(index, (gateway, flight), true, now);
            } else if let Some(next) = gateway.checked_add(1) {
                from = next;
            } else {
                return;
            }
        }
    }
}
