//! A job's prompts, estimated in tokens.

use super::description::{EngineCount, Job};
use crate::config::Admission;
use crate::predict::TokenEstimator;
use crate::prefix::PieceChain;
use crate::request::Request;

/// The fraction of an estimate's margin that is charged, other than under strict admission. The errors of
/// many prompts mostly cancel, and predictive admission accepts a rare preemption anyway.
const PREDICTIVE_MARGIN_FRACTION: f64 = 0.5;
/// A single prompt strays much further than the mean error, most of all in a script that is new to the
/// estimator. So a prompt may be longer than estimated by this fraction, plus this many times its margin.
const WORST_CASE_BASE_ERROR: f64 = 0.15;
const WORST_CASE_MARGINS: f64 = 3.0;
/// A waiting job is priced again once the estimator's samples have doubled, or have grown by this many.
const SAMPLES_UNTIL_STALE: u64 = 500;

/// The tokens of all of a job's prompts.
#[derive(Debug)]
pub(crate) struct Price {
    /// For each prompt, the tokens up to the end of each piece. These include the margin.
    piece_ends: Vec<Vec<u32>>,
    /// The best estimate of all prompts together, with no margin.
    pub estimated_tokens: u64,
    pub longest: LongestPrompt,
    estimator_samples: u64,
}

/// The prompt that decides whether a job is too long for a backend.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LongestPrompt {
    /// Among the request's prompts.
    pub position: usize,
    pub estimated_tokens: u64,
    pub worst_case_tokens: u64,
    /// The figure is a count, not an estimate.
    pub is_exact: bool,
}

impl Price {
    /// `stored_tokens` is the length of the stored conversation that the job continues, or 0.
    pub fn new(job: &Job, estimator: &TokenEstimator, stored_tokens: u32, admission: Admission) -> Self {
        let margin_fraction = if admission == Admission::Strict { 1.0 } else { PREDICTIVE_MARGIN_FRACTION };
        let request = &job.request;
        let truncated_to = f64::from(request.truncate.unwrap_or(u32::MAX));
        let mut price = Self {
            piece_ends: Vec::with_capacity(request.prompts.len()),
            estimated_tokens: 0,
            longest: LongestPrompt::default(),
            estimator_samples: estimator.samples(),
        };
        for (position, prompt) in request.prompts.iter().enumerate() {
            let (estimate, margin) = match job.engine_count {
                EngineCount::Exact { prompt, tokens } if prompt == position => (f64::from(tokens), 0.0),
                _ => (estimator.tokens(prompt), estimator.margin(prompt)),
            };
            let tokens_with = |margin: f64| {
                (estimate * (1.0 + margin) + f64::from(stored_tokens)).min(truncated_to).round() as u32
            };
            price.piece_ends.push(estimator.piece_ends(prompt, tokens_with(margin * margin_fraction)));
            let estimated_tokens = u64::from(tokens_with(0.0));
            price.estimated_tokens += estimated_tokens;
            if estimated_tokens > price.longest.estimated_tokens {
                let is_exact = margin == 0.0;
                let worst_error =
                    if is_exact { 0.0 } else { WORST_CASE_BASE_ERROR + WORST_CASE_MARGINS * margin };
                let worst_case_tokens = tokens_with(worst_error).into();
                price.longest = LongestPrompt { position, estimated_tokens, worst_case_tokens, is_exact };
            }
        }
        price
    }

    /// Whether the estimator has learned enough since this price was made to be asked again.
    pub fn is_stale(&self, estimator: &TokenEstimator) -> bool {
        estimator.samples() > self.estimator_samples + self.estimator_samples.min(SAMPLES_UNTIL_STALE)
    }

    /// Each prompt of `request`, which must be the one that was priced, as the prefix index takes it.
    pub fn chains<'a>(&'a self, request: &'a Request) -> impl Iterator<Item = PieceChain<'a>> {
        let prompts = request.prompts.iter().zip(&self.piece_ends);
        prompts.map(|(prompt, ends)| PieceChain { hashes: &prompt.hashes, ends })
    }
}
