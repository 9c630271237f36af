//! Prices an arriving job, and refuses it or gives it a place in the queue.

use super::candidates::Candidates;
use super::keeping;
use super::state::State;
use crate::backend::Backend;
use crate::config::{Admission, Config, Mechanism};
use crate::ids::{BackendId, TenantId};
use crate::job::{EngineCount, Job, Price, Refusal, Ticket};
use crate::memory::{PromptLimit, Role, can_serve};
use crate::queue::{LaneId, ScanBackoff, TtftTarget, Waiter, Warmth, is_in_view_of_a_pass};
use crate::sessions::{Lineage, Outline};
use crate::time::Time;

/// A job whose first token would take more than this fraction of its target, even with no backlog before it,
/// is judged only on its wait. It would otherwise always be refused.
const WAIT_ONLY_TARGET_FRACTION: f64 = 0.8;
/// Under a TTFT target, each second of a job's prefill puts it this many seconds back in its lane. One long
/// prompt costs as much as many short ones, and each counts as one request on time.
const QUEUE_DELAY_PER_PREFILL_SECOND: f64 = 30.0;

pub enum Submitted {
    /// The job's decision will come from [`Scheduler::step`](crate::Scheduler::step), often the very next
    /// one.
    Queued(Ticket),
    /// The prompt at position `prompt` is too near a limit to go by the estimate. Ask `backend` to count it,
    /// set [`Job::engine_count`], and submit the job again.
    CountFirst { backend: BackendId, prompt: usize },
}

pub(super) fn submit(state: &mut State, now: Time, job: &Job) -> Result<Submitted, Refusal> {
    let submitted = enqueue(state, now, job)?;
    if let Submitted::Queued(ticket) = &submitted {
        keeping::note_arrival(state, now, ticket.id());
    }
    Ok(submitted)
}

fn enqueue(state: &mut State, now: Time, job: &Job) -> Result<Submitted, Refusal> {
    let request = &job.request;
    let continues = request.previous_response_id().and_then(|response| {
        let stored = state.affinity.stored_response(response)?;
        Some(state.affinity.with_conversation(response, stored, now))
    });
    let State { config, fleet, models, sessions, .. } = &*state;
    let (pool_id, pool) = fleet.pool_for(request.pool_name())?;
    let price = Price::new(job, models.estimator(pool.model, job.tenant), continues, config.admission);

    let is_usable =
        |backend: &&Backend| backend.health().is_healthy() && !job.failed_backends.contains(&backend.id());
    let usable = || fleet.members(pool).filter(is_usable);
    if !can_serve(usable().map(Backend::spec)) {
        return Err(Refusal::NoBackend);
    }
    // Backends that are down count here: a prompt is too long only if it could never run.
    if config.admission.holds_requests() && needs_count(job, &price, pool.prompt_limits())? {
        let least_loaded = usable().min_by_key(|backend| backend.sequences()).ok_or(Refusal::NoBackend)?;
        return Ok(Submitted::CountFirst { backend: least_loaded.id(), prompt: price.longest.position });
    }

    let tenant = if config.uses(Mechanism::Fairness) { job.tenant } else { TenantId::ANONYMOUS };
    let lineage = match config.keeps_sessions() {
        true => {
            sessions.lineage(Outline::of(job, &price)).or_following(continues.and_then(|stored| stored.turn))
        }
        false => Lineage::default(),
    };
    let mut waiter = Waiter {
        job: job.clone(),
        price,
        lane: LaneId {
            priority: job.priority,
            tenant,
            pool: pool_id,
            is_deferred: false,
            warmth: Warmth::Ordinary,
        },
        effective_arrival: job.arrived,
        deadline: job.arrived + config.queue_timeout,
        is_extended: false,
        target: None,
        continues,
        lineage,
        adapter: pool.adapter,
        first_in_lane_since: None,
        first_cold_since: None,
        seconds_beside_free_backend: 0.0,
        claim: None,
        scans: ScanBackoff::default(),
    };
    if job.is_continuation {
        waiter.deadline = Time::from_seconds(f64::INFINITY);
    }
    // A retry has been admitted once already, and is better late than lost.
    let target_seconds = (config.ttft_targets.get(request.model.as_deref(), job.priority))
        .filter(|_| config.admission != Admission::Off && !job.has_had_its_turn());
    let may_be_kept = lineage.follows.is_some() && sessions.keeps_anywhere();
    if may_be_kept || target_seconds.is_some() {
        let candidates = Candidates::for_arrival(state, now, &waiter);
        let backends = candidates.backends.iter().map(|&position| &fleet[position]);
        if may_be_kept && backends.clone().any(|backend| sessions.residents(backend.id()).is_some()) {
            waiter.lane.warmth = Warmth::Warm;
        }
        if let Some(seconds) = target_seconds {
            apply_target(config, &mut waiter, seconds, backends.filter(is_usable));
        }
    }
    let ticket = state.queue.push(now, waiter);
    if is_in_view_of_a_pass(&state.queue, ticket) {
        state.cadence.note_news();
    }
    Ok(Submitted::Queued(Ticket::new(ticket, state.events.clone())))
}

/// Whether the engine has to count the longest prompt before the job is queued. Fails if that prompt is known
/// to be over all of `limits`, which rise: nothing is refused on an estimate.
fn needs_count(
    job: &Job,
    price: &Price,
    limits: impl DoubleEndedIterator<Item = PromptLimit> + Clone,
) -> Result<bool, Refusal> {
    // The engine will cut such a prompt, or add to it, so its length here proves nothing.
    if job.request.truncate.is_some() || job.request.previous_response.is_some() {
        return Ok(false);
    }
    let Some(largest) = limits.clone().next_back() else { return Ok(false) };
    let tokens = price.longest.estimated_tokens;
    if price.longest.is_exact {
        return if tokens > largest.tokens && job.request.is_bound_by_prompt_limit() {
            let PromptLimit { tokens: limit, by_kv_cache, context } = largest;
            Err(Refusal::TooLong { tokens, limit, context, by_kv_cache })
        } else {
            Ok(false)
        };
    }
    // A count matters if it could put the prompt over the largest limit, or over one that the estimate is
    // within.
    let mut within_reach = limits.take_while(|limit| limit.tokens < price.longest.worst_case_tokens);
    let is_in_doubt = |limit: PromptLimit| limit.tokens == largest.tokens || limit.tokens >= tokens;
    Ok(job.engine_count == EngineCount::NotAsked && within_reach.any(is_in_doubt))
}

/// Sets a waiter's deadline and its place in its lane by a TTFT target of `seconds`.
fn apply_target<'a>(
    config: &Config,
    waiter: &mut Waiter,
    seconds: f64,
    backends: impl Iterator<Item = &'a Backend> + Clone,
) {
    let is_decoder = |backend: &&Backend| backend.spec().role == Role::Decode;
    let prefills_elsewhere = !backends.clone().all(|backend| is_decoder(&backend));
    let handovers = backends
        .clone()
        .filter(is_decoder)
        .map(|backend| backend.handover_seconds(waiter.price.estimated_tokens));
    let handover_seconds = handovers.reduce(f64::min).unwrap_or(0.0);
    let times_on = |backend: &Backend| {
        let chains = waiter.price.chains(&waiter.job.request);
        let uncached: u64 =
            chains.map(|chain| chain.tokens() - backend.ledger().index().find(chain).tokens).sum();
        let uncached = uncached + waiter.price.further.unshared_tokens();
        let handover_seconds = if backend.spec().role == Role::Prefill { handover_seconds } else { 0.0 };
        (
            backend.first_token_seconds(uncached as f64) + handover_seconds,
            backend.speed().prefill_seconds(uncached as f64),
            backend.speed().rests_on_engine_mean(),
        )
    };
    let prefilling = backends.filter(|backend| !(prefills_elsewhere && is_decoder(backend)));
    let quickest = prefilling.map(times_on).min_by(|(a, ..), (b, ..)| a.total_cmp(b));
    let (first_token_seconds, prefill_seconds, is_upper_bound) = quickest.unwrap_or_default();

    let wait_only = first_token_seconds > WAIT_ONLY_TARGET_FRACTION * seconds;
    waiter.target = Some(TtftTarget { seconds, wait_only });
    // An upper bound may be overruled while the job waits, and neither its deadline nor its place would follow.
    let goes_by_times = !wait_only && !is_upper_bound;
    if config.admission.holds_requests() {
        let last_start = waiter.job.arrived + seconds - if goes_by_times { first_token_seconds } else { 0.0 };
        waiter.deadline = waiter.deadline.min(last_start);
    }
    if goes_by_times && config.uses(Mechanism::CheapFirst) {
        waiter.effective_arrival += QUEUE_DELAY_PER_PREFILL_SECOND * prefill_seconds;
    }
}
