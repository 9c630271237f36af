//! Whether a backend that has the memory for a request should be given it yet.
//!
//! Work that waits in the gateway can still go elsewhere, or give way to a more urgent request. Work that
//! waits in an engine cannot. So an engine gets just enough to stay busy.

use crate::Time;
use crate::backend::state::Backend;
use crate::config::{Config, Mechanism};
use crate::queue::lanes::Waiter;

/// The prefill that an engine may have in hand: this many of its steps, and at least this many seconds.
const LEAD_STEPS: f64 = 3.0;
const LEAST_LEAD: f64 = 0.1;
/// When a queue has stood for long, and no one has a target, full batches matter more than a late choice.
/// The lead then grows by this share of that time, up to this many times itself.
const DEEPENING: (f64, f64) = (0.1, 3.0);
/// The share of the token gap to use up. The rest absorbs the bursts.
const GAP_USED: f64 = 0.88;
/// A backend too slow for the token gap even when empty is held to this multiple of its own step.
const LEAST_GAP: f64 = 1.6;
const LEAST_PREFILL_SHARE: f64 = 0.15;
/// Unused time for prefill is saved up for this many steps: about the life of a short reply.
const BURST_STEPS: f64 = 50.0;
/// Between gateways, a second of rank is worth this much of a backend's time, up to this share of a burst.
const HEAD_START: (f64, f64) = (0.25, 0.6);

/// `queued_for` is how long it has been since no one was waiting.
pub(crate) fn is_ready(
    config: &Config,
    backend: &Backend,
    waiter: &Waiter,
    now: Time,
    queued_for: f64,
) -> bool {
    let mut lead = (LEAD_STEPS * backend.first_token_seconds(0.0)).max(LEAST_LEAD);
    if config.ttft_targets.is_empty() {
        lead += (DEEPENING.0 * queued_for).min(DEEPENING.1 * lead);
    }
    let backlogged = backend.speed.prefill(backend.speed.backlog(now)) > lead;
    // An engine that queues requests for want of an adapter slot can still run those of a loaded adapter.
    let queueing = backend.feedback.hold_at(now).is_some_and(|most| backend.sequences >= most)
        && !(config.uses(Mechanism::AdapterAffinity) && backend.runs(waiter.adapter));
    !(backlogged && config.uses(Mechanism::BacklogGate) || queueing && config.uses(Mechanism::EngineFeedback))
}

/// Whether a request with a target could still meet it there, and leave the running streams their pace.
pub(crate) fn is_in_time(
    config: &Config,
    backend: &Backend,
    waiter: &Waiter,
    uncached: u64,
    now: Time,
) -> bool {
    let Some(target) = waiter.target else { return true };
    let first_token = backend.first_token_seconds(backend.speed.backlog(now) + uncached as f64);
    let paced = backend.paced_until > now + head_start(backend, waiter, now)
        || backend.step_seconds() > token_gap(config, backend);
    let late = !target.wait_only && now + first_token > waiter.job.arrived + target.seconds;
    !(late || paced && config.uses(Mechanism::Pacing))
}

/// How early a request may take a paced backend's next turn, where gateways compete for it. Their copies of
/// the pace differ a little, and the one that is ahead would otherwise take every turn, even for costly work.
fn head_start(backend: &Backend, waiter: &Waiter, now: Time) -> f64 {
    if backend.lease.is_none() {
        return 0.0;
    }
    let most = HEAD_START.1 * BURST_STEPS * backend.speed.step(0.0);
    (HEAD_START.0 * (now - waiter.rank)).min(most).max(-most)
}

/// The seconds of a backend's time that `uncached` tokens use up. Prefill stalls decoding, so it may take
/// only the share of time that still leaves running streams their token gap.
pub(crate) fn pace_of(config: &Config, backend: &Backend, now: Time, uncached: u64) -> f64 {
    let share = (1.0 - backend.step_seconds() / token_gap(config, backend)).max(LEAST_PREFILL_SHARE);
    backend.speed.stall(f64::from(backend.joined_at < now), uncached as f64) / share
}

pub(crate) fn pace(backend: &mut Backend, now: Time, seconds: f64) {
    backend.paced_until = backend.paced_until.max(now - BURST_STEPS * backend.speed.step(0.0)) + seconds;
}

fn token_gap(config: &Config, backend: &Backend) -> f64 {
    GAP_USED * config.token_gap_target.max(LEAST_GAP * backend.speed.step(0.0))
}
