//! The scheduler's state, for metrics and the admin route. What is not known is `None`, never 0.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::Time;
use crate::backend::state::Backend;
use crate::scheduler::Scheduler;

#[derive(Debug, Serialize)]
pub struct Snapshot {
    pub queued_requests: usize,
    pub queued_bytes: usize,
    pub backends: Vec<BackendSnapshot>,
    /// For each model, the recent mean relative error of its token estimates.
    pub estimate_error: BTreeMap<String, f64>,
    /// For each model, how many of its backends the present traffic would fill.
    pub replica_demand: BTreeMap<String, f64>,
    /// Both `None` unless the budgets are shared.
    pub state_store_up: Option<bool>,
    pub gateways: Option<usize>,
    pub would_queue: u64,
    pub would_refuse: u64,
}

#[derive(Debug, Serialize)]
pub struct BackendSnapshot {
    pub name: String,
    pub healthy: bool,
    /// Out of service because its requests fail, whatever its probes say.
    pub ejected: bool,
    pub kv_budget_tokens: Option<u64>,
    pub kv_lease_tokens: Option<u64>,
    /// Pinned prompts, output so far and output reserves.
    pub in_flight_tokens: u64,
    pub in_flight_requests: usize,
    pub in_flight_sequences: u32,
    pub max_sequences: Option<u32>,
    /// The waiting requests that it could serve. Each counts for every backend of its model.
    pub queued_requests: usize,
    pub cached_tokens: u64,
    /// Totals since the start, by estimate.
    pub prompt_tokens: u64,
    pub matched_tokens: u64,
    pub engine_metrics_age: Option<f64>,
    pub prefill_tokens_per_second: Option<f64>,
    pub decode_step_seconds: Option<f64>,
}

impl Scheduler {
    pub fn snapshot(&self, now: Time) -> Snapshot {
        let mut queued = vec![0; self.fleet.backends.capacity()];
        for (id, lane) in &self.queue.lanes {
            for &slot in self.fleet.pools.get(&id.pool).map_or(&[][..], |pool| &pool.backends) {
                queued[slot] += lane.order.len();
            }
        }
        let backends =
            self.fleet.backends.iter().filter(|(_, b)| !b.retired).map(|(slot, b)| BackendSnapshot {
                name: b.spec.name.clone(),
                healthy: b.health.is_good(),
                ejected: b.health.is_ejected(),
                kv_budget_tokens: b.spec.budget,
                kv_lease_tokens: b.spec.budget.and(b.lease.as_ref()).map(|lease| lease.tokens),
                in_flight_tokens: b.own_use().charge,
                in_flight_requests: b.flights.len(),
                in_flight_sequences: b.sequences - b.mirror.total.sequences,
                max_sequences: b.max_sequences(),
                queued_requests: queued[slot],
                cached_tokens: b.index.cached(),
                prompt_tokens: b.prompt_tokens,
                matched_tokens: b.matched_tokens,
                engine_metrics_age: b.feedback.reported_at.map(|at| now - at),
                prefill_tokens_per_second: (b.speed.samples > 0).then(|| 1.0 / b.speed.prefill(1.0)),
                decode_step_seconds: (b.speed.samples > 0).then(|| b.step_seconds()),
            });
        let errors =
            self.fleet.families.values().filter_map(|f| Some((f.name.clone(), f.estimator.error()?)));
        Snapshot {
            queued_requests: self.queue.waiters.len(),
            queued_bytes: self.queue.bytes,
            backends: backends.collect(),
            estimate_error: errors.collect(),
            replica_demand: self
                .fleet
                .families
                .iter()
                .map(|(&id, f)| (f.name.clone(), self.demand(now, id)))
                .collect(),
            state_store_up: self.sharing.as_ref().map(|sharing| sharing.leased_until.is_some()),
            gateways: self.sharing.as_ref().and_then(|sharing| sharing.gateways),
            would_queue: self.observed.0,
            would_refuse: self.observed.1,
        }
    }

    /// What the backends are doing, scaled up for what was refused, plus the room that the queue would take.
    fn demand(&self, now: Time, id: u64) -> f64 {
        let family = &self.fleet.families[&id];
        let is_member =
            |backend: &&Backend| backend.spec.models.first().map_or("", String::as_str) == family.name;
        let members = self.fleet.backends.iter().map(|(_, backend)| backend).filter(is_member);
        let busy: f64 = members.clone().map(|backend| backend.utilization(now)).sum();
        // Past this, the figure says "many more" all the same.
        let refused = (family.refused.per_second(now) / family.admitted.per_second(now).max(0.01)).min(10.0);
        let lanes = self
            .queue
            .lanes
            .iter()
            .filter(|(lane, _)| self.fleet.pools.get(&lane.pool).is_some_and(|pool| pool.family == id));
        let (requests, tokens) =
            lanes.fold((0, 0), |(n, tokens), (_, lane)| (n + lane.order.len(), tokens + lane.tokens));
        let budget = members.clone().filter_map(|backend| backend.spec.budget).max();
        let slots = members.filter_map(Backend::max_sequences).max();
        let by_memory = budget.map_or(0.0, |budget| tokens as f64 / budget.max(1) as f64);
        busy * (1.0 + refused) + by_memory.max(slots.map_or(0.0, |slots| requests as f64 / f64::from(slots)))
    }
}
