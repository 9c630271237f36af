//! Useful throughput: the work in the replies that clients received whole, for each second.
//!
//! - A request is worth what its prompt and its output cost the fleet, by prices that are the same in every
//!   run of a scenario. So nothing is gained by serving cheap requests in the place of costly ones.
//! - A request that was refused, failed, cancelled or given up on is worth nothing, whatever was computed.
//! - Work counts when the engine did it: the prompt at the first token, and the output evenly from there to
//!   the last. So one long reply does not move the result by ending just inside or outside the window.
//! - Requests keep arriving until the run ends, so there is no drain. A reply that is under way at the end
//!   counts for the tokens that it has had. The window closes early enough that the client of such a reply,
//!   if it was going to give up, has done so.
//! - The window fades out over its last third, which averages the result over many places for its end.

use std::ops::Range;

use crate::config::Workload;
use crate::report::{Outcome, Record};
use crate::workload::Intent;

const FADING_FRACTION: f64 = 1.0 / 3.0;

/// What the tokens of one mix are worth.
#[derive(Clone, Debug)]
pub(super) struct Prices {
    /// A prompt token of each workload. It is cheaper for a workload whose prompts are often cached.
    pub prompt_token: Vec<(Workload, f64)>,
    pub output_token: f64,
    /// Added to `output_token` for each token of the context.
    pub context_token: f64,
}

impl Prices {
    pub fn scale(&mut self, factor: f64) {
        self.prompt_token.iter_mut().for_each(|(_, price)| *price *= factor);
        self.output_token *= factor;
        self.context_token *= factor;
    }
}

/// The time in which work counts, in seconds since the start of the run.
#[derive(Clone, Copy, Debug)]
pub(super) struct Window {
    start: f64,
    /// Work counts in full up to here, and then less and less until `end`.
    fade_start: f64,
    end: f64,
}

impl Window {
    pub fn fading(Range { start, end }: Range<f64>) -> Self {
        Self { start, fade_start: end - FADING_FRACTION * (end - start), end }
    }

    pub fn sharp(Range { start, end }: Range<f64>) -> Self {
        Self { start, fade_start: end, end }
    }

    /// `prices_of` gives the prices of the mix that a request belongs to.
    pub fn useful_throughput<'a>(self, records: &[Record], prices_of: impl Fn(&Record) -> &'a Prices) -> f64 {
        let work: f64 = records.iter().map(|record| self.useful_work(record, prices_of(record))).sum();
        work / self.counted_seconds_until(self.end)
    }

    fn useful_work(self, record: &Record, prices: &Prices) -> f64 {
        let is_useful = record.intent == Intent::Ordinary
            && matches!(record.outcome, Outcome::Completed(_) | Outcome::Unfinished);
        let Some(service) = record.service.filter(|_| is_useful) else { return 0.0 };
        let (prompt, output) = (f64::from(record.prompt_tokens), f64::from(service.output_tokens));
        let prompt_price = prices.prompt_token.iter().find(|(workload, _)| *workload == record.workload);
        let prefill = prompt * prompt_price.map_or(0.0, |&(_, price)| price);
        let decode = output * (prices.output_token + prices.context_token * (prompt + output / 2.0));
        let (first, latest) = (service.first_token.as_secs_f64(), service.latest_token.as_secs_f64());
        let decode_weight = match latest > first {
            true => {
                (self.counted_seconds_until(latest) - self.counted_seconds_until(first)) / (latest - first)
            }
            false => self.weight_at(first),
        };
        prefill * self.weight_at(first) + decode * decode_weight
    }

    fn weight_at(self, time: f64) -> f64 {
        if !(self.start..self.end).contains(&time) {
            0.0
        } else if time <= self.fade_start {
            1.0
        } else {
            (self.end - time) / (self.end - self.fade_start)
        }
    }

    /// The integral of [`Self::weight_at`].
    fn counted_seconds_until(self, time: f64) -> f64 {
        let in_full = time.clamp(self.start, self.fade_start) - self.start;
        let fading = time.clamp(self.fade_start, self.end) - self.fade_start;
        in_full + fading * (1.0 + self.weight_at(self.fade_start + fading)) / 2.0
    }
}
