//! How much of a batch of prompts has to fit for its admission, and how much of it is then charged.
//!
//! An engine runs as many prompts of a batch as fit, and the others as those end. If all had to fit, a large
//! batch would need a backend to be emptied for it, which closes that backend to every other client.

use super::gates::usable_budget;
use crate::backend::Backend;
use crate::config::{Admission, Config};
use crate::memory::OutputReserve;
use crate::queue::Waiter;
use crate::time::Time;

/// A batch needs at most a backend's memory and sequence slots divided by this, beyond its indexed prompts.
const FIRST_PART_DIVISOR: u32 = 4;

/// How many further prompts must fit before the batch is admitted. Under strict admission that is all of
/// them, unless the backend could never hold them all.
pub(super) fn first_part_of_batch(
    config: &Config,
    backend: &Backend,
    waiter: &Waiter,
    reserve: &OutputReserve,
) -> u32 {
    let request = &waiter.job.request;
    if config.admission == Admission::Strict && request.route.generates() {
        return waiter.price.further.count;
    }
    let tokens = backend.spec().budget.unwrap_or(u64::MAX) / u64::from(FIRST_PART_DIVISOR);
    let slots = backend.max_sequences().unwrap_or(u32::MAX) / FIRST_PART_DIVISOR;
    backend.ledger().further_prompts_within(request, &waiter.price, reserve, tokens, slots)
}

/// How many further prompts to charge for a batch that is being admitted: as many as the free room takes.
pub(crate) fn running_part_of_batch(
    config: &Config,
    backend: &Backend,
    waiter: &Waiter,
    reserve: &OutputReserve,
    now: Time,
) -> u32 {
    if waiter.price.further.count == 0 {
        return 0;
    }
    let (ledger, request) = (backend.ledger(), &*waiter.job.request);
    let indexed = ledger.own_charge_with(&ledger.demand(request, &waiter.price, reserve, 0));
    let siblings = ledger.total_charge().saturating_sub(ledger.own_charge());
    let free = usable_budget(config, backend, now).map_or(u64::MAX, |usable| {
        let lease = backend.lease().map_or(u64::MAX, |lease| lease.tokens());
        usable.saturating_sub(siblings).min(lease).saturating_sub(indexed)
    });
    let free_slots = backend.max_sequences().map_or(u32::MAX, |max| max.saturating_sub(backend.sequences()));
    let fitting = ledger.further_prompts_within(request, &waiter.price, reserve, free, free_slots);
    fitting.max(first_part_of_batch(config, backend, waiter, reserve))
}
