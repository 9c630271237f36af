//! Whether a backend that has the memory for a job should be given it yet.
//!
//! Work that waits in the gateway can still go elsewhere, or give way to a more urgent request. Work that
//! waits in an engine cannot. So an engine is given just enough to stay busy.

use crate::backend::{Backend, PATIENCE_FRACTION_IN_ENGINE, Pacer};
use crate::config::{Admission, Config, Mechanism};
use crate::ids::ModelId;
use crate::job::WaitCause;
use crate::memory::{Leg, Role, Transfer};
use crate::queue::Waiter;
use crate::sessions::Sessions;
use crate::time::Time;

/// The prefill backlog that an engine may have: the time of this many of its steps, and at least the minimum.
const BACKLOG_STEPS: f64 = 3.0;
const MIN_BACKLOG_SECONDS: f64 = 0.1;
/// When the queue has not been empty for long and no one has a target, full batches matter more than a late
/// choice of backend. The allowed backlog then grows by this fraction of that time, by at most this multiple.
const EXTRA_BACKLOG_PER_QUEUED_SECOND: f64 = 0.1;
const MAX_EXTRA_BACKLOG_MULTIPLE: f64 = 3.0;

/// Under a TTFT target, a backend may always have this many streams that have no first token. One is being
/// prefilled, and the other keeps the engine busy after it.
const MIN_AWAITED_STREAMS: usize = 2;
/// It gets more only while their prefill takes at most this fraction of the target, or this long.
const MAX_AWAITED_TARGET_FRACTION: f64 = 0.2;
const MIN_AWAITED_SECONDS: f64 = 2.0 * MIN_BACKLOG_SECONDS;

/// The pacer aims for this fraction of the token-gap target. The rest absorbs bursts.
const TOKEN_GAP_USED_FRACTION: f64 = 0.88;
/// A backend too slow for the token-gap target even when empty is held to this multiple of its own step.
const MIN_TOKEN_GAP_STEPS: f64 = 1.6;
/// However slow decoding is, prefill gets this fraction of a backend's time.
const MIN_PREFILL_FRACTION: f64 = 0.15;
/// Between sibling gateways, each second since a job's effective arrival lets it start this many seconds
/// early, up to this fraction of the pacer's burst.
const HEAD_START_PER_SECOND_WAITED: f64 = 0.25;
const MAX_HEAD_START_BURST_FRACTION: f64 = 0.6;

/// What holds for every job and backend during one pass over the queue.
#[derive(Clone, Copy)]
pub(crate) struct Conditions<'a> {
    pub config: &'a Config,
    pub now: Time,
    pub sessions: &'a Sessions,
    /// The pool has had a queue lately, so that its sessions are worth waiting for.
    pub is_crowded: bool,
    /// The pool's base model.
    pub model: ModelId,
    pub seconds_since_queue_was_empty: f64,
    pub is_queue_long: bool,
    /// How long the pool's clients wait, if they are giving up.
    pub patience_seconds: Option<f64>,
    /// The state store is out of reach, so a lease that is too small cannot grow.
    pub leases_are_fixed: bool,
    /// While a job's prefill leg is being placed, the time from its end to the job's first token. Otherwise 0.
    pub handover_seconds: f64,
}

impl Conditions<'_> {
    /// What keeps every job of the waiter's pool off the backend, if anything. This is a quick test, with no
    /// prompt matched.
    pub fn obstacle_to_any_job(&self, backend: &Backend, waiter: &Waiter) -> Option<WaitCause> {
        if !backend.health().is_healthy() {
            Some(WaitCause::Health)
        } else if !self.config.admission.holds_requests() || backend.sequences() == 0 {
            None
        } else if !backend.has_slots_beside(1, self.not_running(backend)) {
            Some(WaitCause::Sequences)
        } else {
            // Whatever holds a decode leg holds a whole job too, and not the other way round.
            let leg = if backend.spec().role == Role::Decode { Leg::Decode } else { Leg::Whole };
            self.obstacle_in_engine(backend, waiter, leg)
        }
    }

    /// How many of the ledger's sequences may wait in the engine for a reason that holding more jobs would
    /// only make worse. They take no memory and no slot there.
    pub fn excused_in_engine(&self, backend: &Backend) -> u32 {
        if backend.spec().max_sequences_is_cap || self.config.admission != Admission::Predictive {
            return 0;
        }
        let (feedback, mut excused) = (backend.feedback(), 0);
        if self.config.uses(Mechanism::AdapterAffinity) {
            excused = feedback.awaiting_adapter(self.now);
        }
        // With a short queue, other backends have room, or soon will.
        if self.is_queue_long && self.config.uses(Mechanism::EngineFeedback) {
            excused = excused.max(feedback.behind_other_router(self.now));
        }
        excused.min(backend.sequences())
    }

    /// How many of the ledger's sequences take no memory and no slot in the engine, as far as a new job can count
    /// on that. A decode leg that is pulled takes none until its prefill ends, and may have the room of one
    /// that will have ended by then.
    pub(super) fn not_running(&self, backend: &Backend) -> u32 {
        let may_count_on_ends = self.config.admission == Admission::Predictive
            && backend.spec().transfer == Transfer::Pull
            && !backend.spec().max_sequences_is_cap;
        let in_prefill = if may_count_on_ends { backend.replacements_in_prefill(self.now) } else { 0 };
        (self.excused_in_engine(backend) + in_prefill).min(backend.sequences())
    }

    /// The part of the reserve for output that may be given to further jobs. A preemption would break a
    /// target.
    pub(super) fn spare_tokens(&self, backend: &Backend) -> u64 {
        let may_risk_preemption = self.config.admission == Admission::Predictive
            && self.config.ttft_targets.is_empty()
            && self.config.uses(Mechanism::EngineFeedback);
        if may_risk_preemption { backend.feedback().spare_tokens(self.now) } else { 0 }
    }

    /// Why the engine would keep the job in a queue of its own, rather than start on it soon.
    pub(super) fn obstacle_in_engine(
        &self,
        backend: &Backend,
        waiter: &Waiter,
        leg: Leg,
    ) -> Option<WaitCause> {
        if self.excused_in_engine(backend) > 0 {
            None
        } else if leg != Leg::Decode
            && (self.has_prefill_backlog(backend) || awaits_first_tokens(backend, waiter))
        {
            Some(WaitCause::Prefill)
        } else {
            self.engine_is_queueing(backend).then_some(WaitCause::EngineQueue)
        }
    }

    fn has_prefill_backlog(&self, backend: &Backend) -> bool {
        let mut allowed_seconds = (BACKLOG_STEPS * backend.first_token_seconds(0.0)).max(MIN_BACKLOG_SECONDS);
        if self.config.ttft_targets.is_empty() {
            let extra = EXTRA_BACKLOG_PER_QUEUED_SECOND * self.seconds_since_queue_was_empty;
            allowed_seconds += extra.min(MAX_EXTRA_BACKLOG_MULTIPLE * allowed_seconds);
        }
        if let Some(patience) = self.patience_seconds {
            allowed_seconds = allowed_seconds.min(PATIENCE_FRACTION_IN_ENGINE * patience);
        }
        let backlog_seconds = backend.speed().least_prefill_seconds(backend.backlog_tokens(self.now));
        self.config.uses(Mechanism::BacklogGate) && backlog_seconds > allowed_seconds
    }

    fn engine_is_queueing(&self, backend: &Backend) -> bool {
        self.config.uses(Mechanism::EngineFeedback)
            && backend.feedback().is_queueing_at(self.now, backend.sequences())
    }

    /// Why a job with a TTFT target should not go to the backend now: it would miss that target there, or
    /// cost the running streams their token gap.
    pub(super) fn obstacle_to_targets(
        &self,
        backend: &Backend,
        waiter: &Waiter,
        leg: Leg,
        uncached_tokens: u64,
    ) -> Option<WaitCause> {
        let target = waiter.target?;
        // On the engine's mean alone only the backlog counts. The engine then has a second prompt, and its
        // report of having begun that one can overrule the mean.
        let own_tokens = if backend.speed().rests_on_engine_mean() { 0.0 } else { uncached_tokens as f64 };
        let first_token = backend.first_token_seconds(backend.backlog_tokens(self.now) + own_tokens)
            + self.handover_seconds;
        if leg != Leg::Decode
            && !target.wait_only
            && self.now + first_token > waiter.job.arrived + target.seconds
        {
            return Some(WaitCause::Prefill);
        }
        let token_gap = token_gap_seconds(self.config, backend).filter(|_| leg != Leg::Prefill)?;
        let is_too_soon =
            leg == Leg::Whole && !backend.pacer().allows(self.now + self.head_start_seconds(backend, waiter));
        (is_too_soon || backend.step_seconds() > token_gap).then_some(WaitCause::Pace)
    }

    /// How early a job may take a paced backend's next turn, where sibling gateways compete for it. Their
    /// copies of the pacer differ a little, and the gateway that is ahead would otherwise take every turn,
    /// even for a costly job. A costly job's effective arrival lies in the future, so its head start is
    /// negative.
    fn head_start_seconds(&self, backend: &Backend, waiter: &Waiter) -> f64 {
        if backend.lease().is_none() {
            return 0.0;
        }
        let limit = MAX_HEAD_START_BURST_FRACTION * Pacer::burst_seconds(backend.speed());
        (HEAD_START_PER_SECOND_WAITED * (self.now - waiter.effective_arrival)).min(limit).max(-limit)
    }
}

/// The KV tokens that the ledger may fill, if the backend has a budget.
pub(super) fn usable_budget(config: &Config, backend: &Backend, now: Time) -> Option<u64> {
    let budget = backend.spec().budget?;
    if !config.uses(Mechanism::EngineFeedback) {
        return Some(budget);
    }
    let usable = backend.feedback().usable_budget(now, budget);
    Some(if config.admission == Admission::Strict { usable.min(budget) } else { usable })
}

/// Whether a stream with a TTFT target has to wait for first tokens from the backend.
///
/// On a GPU they come within milliseconds. On a CPU, a burst that was sent before anything had been timed
/// would miss its targets. Later, too, an engine prefills all that has reached it in one step, so each
/// further prompt delays the first tokens of those before it.
fn awaits_first_tokens(backend: &Backend, waiter: &Waiter) -> bool {
    let Some(target) = waiter.target.filter(|_| waiter.job.request.stream) else { return false };
    let (awaited, speed) = (backend.awaited(), backend.speed());
    let allowed_seconds = (MAX_AWAITED_TARGET_FRACTION * target.seconds).max(MIN_AWAITED_SECONDS);
    awaited.count >= MIN_AWAITED_STREAMS
        && (!speed.is_prefill_known()
            || speed.prefill_seconds(awaited.prefill_tokens as f64) > allowed_seconds)
}

/// The seconds by which a prefill of `uncached_tokens` moves the backend's pacer on. Prefill stalls decoding,
/// so it may take only the fraction of time that still leaves running streams their token gap.
pub(crate) fn pace_seconds(config: &Config, backend: &Backend, now: Time, uncached_tokens: u64) -> f64 {
    let Some(token_gap) = token_gap_seconds(config, backend) else { return 0.0 };
    let decode_fraction = backend.step_seconds() / token_gap;
    let prefill_fraction = (1.0 - decode_fraction).max(MIN_PREFILL_FRACTION);
    let new_batches = f64::from(backend.prefill().starts_a_batch(now));
    backend.speed().stall_seconds(new_batches, uncached_tokens as f64) / prefill_fraction
}

/// The mean time between tokens that the pacer aims for on this backend, if anything is paced.
fn token_gap_seconds(config: &Config, backend: &Backend) -> Option<f64> {
    let target = config.token_gap_target.filter(|_| config.uses(Mechanism::Pacing))?;
    let achievable = MIN_TOKEN_GAP_STEPS * backend.speed().step_seconds(0.0);
    Some(TOKEN_GAP_USED_FRACTION * target.max(achievable))
}
