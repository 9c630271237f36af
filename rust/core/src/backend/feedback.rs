//! Corrects the ledger with what an engine reports of itself.
//!
//! The ledger knows only the requests that went through kvgate, and only by estimate. The engine's metrics
//! show the rest: traffic that bypasses the gateway, preemptions, and a queue inside the engine. If the
//! reports stop or freeze, the corrections to memory and to the queue lapse, and the ledger goes on alone.

use serde::Deserialize;

use crate::predict::EngineSpeeds;
use crate::time::Time;

/// How long a report is believed.
const FRESH_SECONDS: f64 = 3.5;
/// How far one report moves an estimate. The engine's reading and the ledger's are moments apart, so only a
/// lasting difference between them means anything.
const GAIN: f64 = 0.4;

/// Each report of new preemptions withholds this fraction of the budget, up to the maximum. Each report
/// without any shrinks what is withheld by the decay.
const HEADROOM_STEP_FRACTION: f64 = 0.01;
const MAX_HEADROOM_FRACTION: f64 = 0.05;
const HEADROOM_DECAY: f64 = 0.9;
/// The most of the budget that is left to other traffic.
const MAX_YIELDED_FRACTION: f64 = 0.8;
/// The same while that traffic queues in the engine, and so would take whatever is left to it.
const MAX_YIELDED_FRACTION_IF_CONTESTED: f64 = 0.5;

/// The most by which an upper bound on a hybrid model's cost is believed to be too high.
const MAX_DISCOUNT_FRACTION: f64 = 0.9;
/// The discount is learned only while the ledger has this much of the budget in use.
const MIN_USED_FRACTION_TO_DISCOUNT: f64 = 0.25;
/// Requests that wait in an engine whose KV usage is below this are not waiting for memory.
const KV_USAGE_WITH_ROOM: f64 = 0.8;
/// From here on, an engine is taken to have no room for another request.
const FULL_KV_USAGE: f64 = 0.95;
/// No more of an engine's waiting requests are put down to its adapter slots. If they wait for something
/// else, each would let one more in, and the gateway's whole queue would move into the engine.
const MAX_AWAITING_ADAPTER: u32 = 256;

/// A mean over fewer tokens or steps than this says too little of an engine's speed.
const MIN_UNITS_FOR_A_SPEED: f64 = 100.0;

/// One scrape of a backend's metrics. What an engine does not report is `None`.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct EngineLoad {
    /// Sequences, from any client.
    pub running: Option<u32>,
    pub waiting: Option<u32>,
    /// The fraction of the KV cache that running requests use, from 0 to 1.
    pub kv_usage: Option<f64>,
    /// A total since the engine started.
    pub preemptions: Option<u64>,
    /// A total too. It shows that the report is alive when nothing else has changed.
    pub generated_tokens: Option<u64>,
    /// Totals whose ratio is the engine's own measure of its prefill speed: the time spent, and the uncached
    /// tokens computed in it.
    pub prefill_seconds: Option<f64>,
    pub prefill_tokens: Option<f64>,
    /// Totals whose ratio is the mean time between two tokens of one sequence.
    pub decode_seconds: Option<f64>,
    pub decode_steps: Option<f64>,
}

/// What the gateway believed of the backend at the time of a scrape. Memory is in KV tokens.
pub(super) struct LedgerView {
    pub budget: f64,
    pub used: f64,
    pub used_is_upper_bound: bool,
    pub sequences: u32,
    /// The requests that are only waiting their turn for prefill.
    pub awaiting_prefill: u32,
    pub max_sequences: Option<u32>,
    /// The different LoRA adapters that the gateway's flights use.
    pub adapters: usize,
}

/// What has been concluded from one engine's reports.
#[derive(Debug, Default)]
pub(crate) struct EngineFeedback {
    last_load: EngineLoad,
    reported_at: Option<Time>,
    /// When a report last differed from the one before. A frozen exporter counts as no report.
    changed_at: Option<Time>,

    /// KV tokens that the engine has in use and the ledger does not explain.
    unexplained_tokens: f64,
    /// KV tokens withheld because of recent preemptions.
    headroom_tokens: f64,
    /// The fraction of the ledger's charges that the engine turns out not to need.
    discount: f64,

    /// At the last report, the requests that waited in the engine for something other than prefill.
    blocked_requests: u32,
    /// Another router's requests are waiting in the engine.
    is_contested: bool,
    /// Set while this gateway's requests queue in the engine: the sequences to keep it at.
    sequence_cap: Option<u32>,

    /// The requests that wait in the engine although it has memory and slots, and so for an adapter slot.
    awaiting_adapter: u32,

    /// The engine's limit on running sequences, if it has given that away.
    inferred_max_running: Option<u32>,
    highest_running: u32,
}

impl EngineFeedback {
    pub fn seconds_since_report(&self, now: Time) -> Option<f64> {
        self.reported_at.map(|at| now - at)
    }

    /// How much of `budget` the ledger may fill, given unexplained use and recent preemptions. With a
    /// discount this can be more than the budget.
    pub fn usable_budget(&self, now: Time, budget: u64) -> u64 {
        if !self.is_fresh(now) {
            return budget;
        }
        let max_yielded =
            if self.is_contested { MAX_YIELDED_FRACTION_IF_CONTESTED } else { MAX_YIELDED_FRACTION };
        let withheld =
            (self.unexplained_tokens.max(0.0) + self.headroom_tokens).min(max_yielded * budget as f64);
        ((budget as f64 - withheld) / (1.0 - self.discount)).round() as u64
    }

    /// The inferred limit on sequences, and a few more. Those few keep the engine's slots full, and expose a
    /// wrong inference.
    pub fn inferred_max_sequences(&self) -> Option<u32> {
        self.inferred_max_running.map(|limit| limit + tolerated_waiting(limit))
    }

    /// Whether the engine has a queue of this gateway's requests, which `sequences` in flight would not
    /// shorten.
    pub fn is_queueing_at(&self, now: Time, sequences: u32) -> bool {
        self.is_fresh(now) && self.sequence_cap.is_some_and(|cap| sequences >= cap)
    }

    /// The requests that are waiting in the engine for a LoRA adapter slot. They take no memory and no
    /// sequence slot there, and hold up no request whose adapter is loaded.
    pub fn awaiting_adapter(&self, now: Time) -> u32 {
        if self.is_fresh(now) { self.awaiting_adapter } else { 0 }
    }

    /// Whether `load` shows that the engine has generated something since the last report.
    pub(super) fn shows_progress(&self, load: EngineLoad) -> bool {
        has_risen(self.last_load.generated_tokens, load.generated_tokens)
            || has_risen(self.last_load.kv_usage, load.kv_usage)
    }

    /// The engine's mean speeds since its last report, or in a first report since it started.
    pub(super) fn speeds_in(&self, load: EngineLoad) -> EngineSpeeds {
        let before = self.last_load;
        let growth = |before: Option<f64>, now: Option<f64>| Some(now? - before.unwrap_or(0.0));
        let mean = |seconds: Option<f64>, units: Option<f64>| {
            seconds
                .zip(units)
                .filter(|&(seconds, units)| seconds > 0.0 && units >= MIN_UNITS_FOR_A_SPEED)
                .map(|(seconds, units)| seconds / units)
        };
        EngineSpeeds {
            seconds_per_prefill_token: mean(
                growth(before.prefill_seconds, load.prefill_seconds),
                growth(before.prefill_tokens, load.prefill_tokens),
            ),
            seconds_per_step: mean(
                growth(before.decode_seconds, load.decode_seconds),
                growth(before.decode_steps, load.decode_steps),
            ),
        }
    }

    pub(super) fn observe(&mut self, now: Time, load: EngineLoad, ledger: &LedgerView) {
        let before = std::mem::replace(&mut self.last_load, load);
        self.reported_at = Some(now);
        if load == before {
            return;
        }
        if !self.is_fresh(now) {
            (self.unexplained_tokens, self.headroom_tokens) = (0.0, 0.0);
        }
        self.changed_at = Some(now);
        self.compare_memory(load, ledger);
        self.adjust_headroom(has_risen(before.preemptions, load.preemptions), ledger.budget);

        let blocked = load.waiting.unwrap_or(0).saturating_sub(ledger.awaiting_prefill);
        let blocked_in_both_reports = blocked.min(std::mem::replace(&mut self.blocked_requests, blocked));
        self.judge_engine_queue(load, blocked_in_both_reports, ledger);
        // Where the limit on sequences is not known, the engine has at least as many slots as it has ever
        // used.
        let slots = ledger.max_sequences.unwrap_or(self.highest_running);
        let has_slots = load.running.is_some_and(|running| running < slots);
        let has_memory = load.kv_usage.is_some_and(|usage| usage < FULL_KV_USAGE);
        let lacks_adapter_slots = ledger.adapters > 1 && has_slots && has_memory;
        self.awaiting_adapter = if lacks_adapter_slots { blocked.min(MAX_AWAITING_ADAPTER) } else { 0 };
        if !lacks_adapter_slots {
            self.infer_max_running(before, load, blocked_in_both_reports);
        }
    }

    fn is_fresh(&self, now: Time) -> bool {
        self.changed_at.is_some_and(|at| now - at < FRESH_SECONDS)
    }

    fn compare_memory(&mut self, load: EngineLoad, ledger: &LedgerView) {
        let engine_used = load.kv_usage.map(|usage| usage * ledger.budget);
        // Requests that the engine has not started yet would make the ledger look too high.
        let runs_nearly_all =
            load.running.is_some_and(|running| running >= ledger.sequences - ledger.sequences / 8);
        if let Some(engine_used) = engine_used
            && ledger.used_is_upper_bound
            && runs_nearly_all
            && ledger.used > MIN_USED_FRACTION_TO_DISCOUNT * ledger.budget
        {
            // The discount falls at once, and rises only gradually.
            let seen = (1.0 - engine_used / ledger.used).clamp(0.0, MAX_DISCOUNT_FRACTION);
            self.discount = seen.min(self.discount + GAIN * (seen - self.discount));
        }
        let explained = (ledger.used * (1.0 - self.discount)).min(ledger.budget);
        let unexplained = engine_used.map_or(0.0, |engine_used| engine_used - explained);
        self.unexplained_tokens += GAIN * (unexplained - self.unexplained_tokens);
    }

    fn adjust_headroom(&mut self, has_preempted: bool, budget: f64) {
        self.headroom_tokens = if has_preempted {
            (self.headroom_tokens + HEADROOM_STEP_FRACTION * budget).min(MAX_HEADROOM_FRACTION * budget)
        } else {
            self.headroom_tokens * HEADROOM_DECAY
        };
    }

    fn judge_engine_queue(&mut self, load: EngineLoad, blocked_in_both_reports: u32, ledger: &LedgerView) {
        let running = load.running.unwrap_or(0);
        let tolerated = tolerated_waiting(running);
        let foreign = running.saturating_add(load.waiting.unwrap_or(0)).saturating_sub(ledger.sequences);
        self.is_contested = blocked_in_both_reports > 0 && foreign > tolerated;
        // Holding requests would not shorten another router's queue, only give it this gateway's place.
        let is_own_queue = blocked_in_both_reports > tolerated && !self.is_contested;
        self.sequence_cap =
            is_own_queue.then(|| ledger.sequences.saturating_sub(self.blocked_requests - tolerated));
    }

    /// vLLM does not publish `max_num_seqs`. It gives the limit away when requests wait beside free memory
    /// while the number running stays at its highest ever.
    fn infer_max_running(&mut self, before: EngineLoad, load: EngineLoad, blocked_in_both_reports: u32) {
        let running = load.running.unwrap_or(0);
        let stays_at_highest =
            running > 0 && running >= self.highest_running && before.running == Some(running);
        self.highest_running = self.highest_running.max(running);
        let has_free_memory = load.kv_usage.is_some_and(|usage| usage < KV_USAGE_WITH_ROOM);
        // An engine that only prefills, as for embeddings, is limited by the tokens in a step instead.
        let only_prefills =
            load.generated_tokens.is_some() && load.generated_tokens == before.generated_tokens;
        if stays_at_highest && has_free_memory && !only_prefills && blocked_in_both_reports > 0 {
            self.inferred_max_running = Some(running);
        }
        self.inferred_max_running.take_if(|limit| running > *limit);
    }
}

/// How many requests may wait inside an engine that has `running`, without that counting as a queue.
fn tolerated_waiting(running: u32) -> u32 {
    2 + running / 8
}

fn has_risen<T: PartialOrd>(before: Option<T>, now: Option<T>) -> bool {
    before.zip(now).is_some_and(|(before, now)| now > before)
}
