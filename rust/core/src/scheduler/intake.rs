//! Prices an arriving request, and refuses it or gives it a place in the queue.

use super::Scheduler;
use crate::Time;
use crate::backend::state::Backend;
use crate::config::{Admission, Mechanism};
use crate::ids::{BackendId, ResponseId, TenantId};
use crate::job::description::{EngineCount, Job, Price, Refusal};
use crate::job::reservation::Ticket;
use crate::queue::lanes::{LaneId, Target, Waiter};

/// A prompt that takes this share of its target even on an empty backend is judged on its wait alone.
const OUT_OF_REACH: f64 = 0.8;
/// Under a target, a request is put back in the queue by this many times its prefill: one long prompt costs
/// as much as many short ones, and each counts once.
const PUT_BACK: f64 = 30.0;

pub enum Submitted {
    /// Its decision comes from `step`, often the very next one.
    Queued(Ticket),
    /// A prompt is too near a limit to go by the estimate. Ask this backend to count it, set the job's
    /// `count`, and submit it again.
    CountFirst { backend: BackendId, prompt: usize },
}

impl Scheduler {
    pub fn submit(&mut self, now: Time, job: &Job) -> Result<Submitted, Refusal> {
        let request = &job.request;
        let continues = request.previous_response.as_ref().and_then(|id| {
            self.read_notes(now);
            self.responses.get(&ResponseId::named(id)).copied()
        });
        let pool_id = self.fleet.pool_for(request.model.as_deref())?;
        let pool = &self.fleet.pools[&pool_id];
        let carried = continues.map_or(0, |(_, tokens)| tokens);
        let price =
            Price::new(job, &self.fleet.families[&pool.family].estimator, carried, self.config.admission);

        let members = pool.backends.iter().map(|&slot| (slot, &self.fleet.backends[slot]));
        let usable =
            members.clone().filter(|(_, b)| b.health.is_good() && !job.failed_backends.contains(&b.key));
        let (_, idlest) = usable.clone().min_by_key(|(_, b)| b.sequences).ok_or(Refusal::NoBackend)?;
        let admits = self.config.admission.holds_back();
        if admits && request.truncate.is_none() && request.previous_response.is_none() {
            // Backends that are down count: a prompt is too long only if it could never run.
            let limits = members.map(|(_, backend)| backend.spec.prompt_limit());
            let (limit, by_kv_cache) = limits.clone().max().unwrap_or((u64::MAX, false));
            let tokens = price.longest_tokens;
            if price.longest_is_exact && tokens > limit {
                return Err(Refusal::TooLong { tokens, limit, by_kv_cache });
            }
            let in_doubt = |(other, _)| other < price.longest_at_most && (other == limit || other >= tokens);
            if job.engine_count == EngineCount::NotAsked
                && !price.longest_is_exact
                && limits.clone().any(in_doubt)
            {
                return Ok(Submitted::CountFirst { backend: idlest.key, prompt: price.longest });
            }
        }

        let (mut rank, mut deadline) = (job.arrived, job.arrived + self.config.queue_timeout);
        // A retry has been admitted once already, and is better late than lost.
        let seconds = self
            .config
            .ttft_targets
            .get(request.model.as_deref(), job.priority)
            .filter(|_| self.config.admission != Admission::Off && job.failed_backends.is_empty());
        let target = seconds.map(|seconds| {
            let uncached = |backend: &Backend| -> f64 {
                price
                    .chains(request)
                    .map(|(chain, all)| (all - backend.index.find(chain).tokens) as f64)
                    .sum()
            };
            let times = usable
                .map(|(_, b)| (b, uncached(b)))
                .map(|(b, n)| (b.first_token_seconds(n), b.speed.prefill(n)));
            let (first_token, prefill) = times.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
            let wait_only = first_token > OUT_OF_REACH * seconds;
            if admits {
                deadline = deadline.min(job.arrived + seconds - if wait_only { 0.0 } else { first_token });
            }
            if !wait_only && self.config.uses(Mechanism::CheapFirst) {
                rank += PUT_BACK * prefill;
            }
            Target { seconds, wait_only }
        });
        let tenant = if self.config.uses(Mechanism::Fairness) { job.tenant } else { TenantId::ANONYMOUS };
        let adapter = pool.is_adapter.then_some(pool_id);
        let lane = LaneId { class: job.priority, tenant, pool: pool_id };
        if self.queue.waiters.is_empty() {
            self.queued_since = now;
        }
        self.tickets = self.tickets.next();
        let waiter = Waiter {
            job: job.clone(),
            tokens: price.estimate,
            price,
            lane,
            rank,
            deadline,
            target,
            continues,
            adapter,
            claim: None,
        };
        self.queue.push(self.tickets, waiter);
        Ok(Submitted::Queued(Ticket { id: self.tickets, mailbox: Some(self.mailbox.clone()) }))
    }
}
