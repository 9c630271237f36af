//! Corrects the ledger with what an engine says of itself. All of it lapses when reports stop.

use serde::Deserialize;

use crate::Time;

/// Seconds for which a report is believed.
const FRESH_FOR: f64 = 3.5;
/// How far one report moves the estimate of unexplained use.
const GAIN: f64 = 0.4;
/// The share of the budget that each report of preemptions withholds, and the most that they do together.
const HEADROOM: (f64, f64) = (0.01, 0.05);
/// The share of the budget that other traffic can take from this gateway; and the share when that traffic
/// queues in the engine, and so would take whatever is left to it.
const MOST_YIELDED: (f64, f64) = (0.8, 0.5);
/// The most by which an upper bound on cost is believed too high.
const MOST_DISCOUNT: f64 = 0.9;

/// One scrape. What an engine does not report is `None`.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct EngineLoad {
    pub running: Option<u32>,
    pub waiting: Option<u32>,
    /// The share of the KV pool that running requests hold, from 0 to 1.
    pub kv_usage: Option<f64>,
    pub preemptions: Option<u64>,
    /// Shows that the report is alive when nothing else has changed.
    pub generated_tokens: Option<u64>,
}

/// The ledger at the time of a scrape.
pub(crate) struct Own {
    pub budget: f64,
    pub used: f64,
    /// `used` is only an upper bound.
    pub overpriced: bool,
    pub sequences: u32,
    /// The requests that are only waiting their turn for prefill.
    pub prefilling: u32,
}

#[derive(Debug, Default)]
pub(crate) struct EngineFeedback {
    pub last: EngineLoad,
    pub reported_at: Option<Time>,
    /// When a report last differed from the one before. A frozen exporter is as good as none.
    changed_at: Option<Time>,
    unexplained: f64,
    headroom: f64,
    /// The share of what the ledger charges that the engine turns out not to need.
    discount: f64,
    /// Requests of another router are waiting in the engine.
    contested: bool,
    /// While the engine's own queue grows, it gets a new request only for one that ends.
    hold_at: Option<u32>,
    slots: Option<u32>,
    most_running: u32,
    /// At the last report, the requests that waited in the engine for something other than prefill.
    held_back: u32,
}

impl EngineFeedback {
    pub fn observe(&mut self, now: Time, load: EngineLoad, own: &Own) {
        let before = std::mem::replace(&mut self.last, load);
        self.reported_at = Some(now);
        if load == before {
            return;
        }
        if !self.is_fresh(now) {
            (self.unexplained, self.headroom) = (0.0, 0.0);
        }
        self.changed_at = Some(now);

        // The two readings are moments apart, so only a lasting difference means anything.
        let engine = load.kv_usage.map(|usage| usage * own.budget);
        let has_them = load.running.is_some_and(|running| running >= own.sequences - own.sequences / 8);
        if let Some(engine) = engine.filter(|_| own.overpriced && has_them && own.used > own.budget / 4.0) {
            // Quick to charge more, and slow to charge less.
            let seen = (1.0 - engine / own.used).clamp(0.0, MOST_DISCOUNT);
            self.discount = seen.min(self.discount + GAIN * (seen - self.discount));
        }
        let gap = engine.map_or(0.0, |engine| engine - (own.used * (1.0 - self.discount)).min(own.budget));
        self.unexplained += GAIN * (gap - self.unexplained);
        let preempted = load.preemptions.zip(before.preemptions).is_some_and(|(now, before)| now > before);
        self.headroom = if preempted {
            (self.headroom + HEADROOM.0 * own.budget).min(HEADROOM.1 * own.budget)
        } else {
            self.headroom * 0.9
        };

        let (running, waiting) =
            (load.running.unwrap_or(0), load.waiting.unwrap_or(0).saturating_sub(own.prefilling));
        let lasting = waiting.min(std::mem::replace(&mut self.held_back, waiting));
        let foreign = running.saturating_add(load.waiting.unwrap_or(0)).saturating_sub(own.sequences);
        self.contested = lasting > 0 && foreign > allowance(running);
        // Holding back would not shorten another router's queue, only give it this gateway's place.
        let queueing = lasting > allowance(running) && !self.contested;
        self.hold_at = queueing.then(|| own.sequences.saturating_sub(waiting - allowance(running)));
        // vLLM hides its sequence limit. Requests that wait beside free memory, while the number running
        // stands at its highest ever, give it away.
        let stuck = running >= self.most_running && Some(running) == before.running && running > 0;
        self.most_running = self.most_running.max(running);
        if stuck && lasting > 0 && load.kv_usage.is_some_and(|u| u < 0.8) {
            self.slots = Some(running);
        }
        self.slots = self.slots.filter(|&slots| running <= slots);
    }

    fn is_fresh(&self, now: Time) -> bool {
        self.changed_at.is_some_and(|at| now - at < FRESH_FOR)
    }

    /// What the ledger may hold of `budget`, given use that it does not explain and recent preemptions.
    pub fn room(&self, now: Time, budget: u64) -> u64 {
        if !self.is_fresh(now) {
            return budget;
        }
        let most = if self.contested { MOST_YIELDED.1 } else { MOST_YIELDED.0 } * budget as f64;
        let withheld = (self.unexplained.max(0.0) + self.headroom).min(most);
        ((budget as f64 - withheld) / (1.0 - self.discount)).round() as u64
    }

    /// The inferred limit, and a few more: they keep the slots full, and expose a wrong inference.
    pub fn inferred_sequences(&self) -> Option<u32> {
        self.slots.map(|slots| slots + allowance(slots))
    }

    pub fn hold_at(&self, now: Time) -> Option<u32> {
        self.hold_at.filter(|_| self.is_fresh(now))
    }
}

/// The requests that may wait inside an engine without that being a queue.
fn allowance(running: u32) -> u32 {
    2 + running / 8
}
