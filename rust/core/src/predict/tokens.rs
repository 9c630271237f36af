//! Estimates a prompt's tokens from its counts of words, digits and so on, without running a tokenizer.
//!
//! A tokenizer would cost many times all else that the gateway does for a request. The weight of each count
//! is learned for each model from the engine's own figures: `usage`, and sampled `/tokenize` calls.

use crate::math::{KalmanFit, Prior};
use crate::request::{FEATURES, Feature, Prompt};

/// The tokens for one of each [`Feature`], in that order. The rows for text lie between fits to an
/// English-centred tokenizer (SmolLM2) and a multilingual one (XLM-R).
const TOKENS_PER_FEATURE: [Prior; FEATURES] = [
    Prior { mean: 0.05, std_dev: 0.04, min: 0.005 }, // LettersAndSpaces
    Prior { mean: 0.85, std_dev: 0.25, min: 0.05 },  // Words
    Prior { mean: 0.6, std_dev: 0.3, min: 0.0 },     // Capitals
    Prior { mean: 1.0, std_dev: 0.4, min: 0.1 },     // Digits
    Prior { mean: 0.7, std_dev: 0.3, min: 0.05 },    // Marks
    Prior { mean: 0.6, std_dev: 0.3, min: 0.1 },     // TwoByteChars
    Prior { mean: 1.1, std_dev: 0.6, min: 0.2 },     // ThreeByteChars
    Prior { mean: 2.0, std_dev: 1.0, min: 0.5 },     // FourByteChars
    Prior { mean: 5.0, std_dev: 2.0, min: 1.0 },     // Messages
    Prior { mean: 10.0, std_dev: 20.0, min: 0.0 },   // Chats
    Prior { mean: 1000.0, std_dev: 1500.0, min: 16.0 }, // Media
    Prior { mean: 1.0, std_dev: 0.0, min: 1.0 },     // TokenIds
];
/// The fraction by which a weight may change between two counts.
const WEIGHT_DRIFT: f64 = 0.002;
/// The fraction by which one prompt's count strays from what its features predict.
const TEXT_NOISE: f64 = 0.04;
/// The same for a prompt with media. Images differ in size in ways that the gateway cannot see, and that
/// must not unsettle the weights for text.
const MEDIA_NOISE: f64 = 0.5;

/// The relative error that is assumed before any count, and how many counts that assumption is worth.
const PRIOR_ERROR: f64 = 0.1;
const PRIOR_ERROR_SAMPLES: u64 = 4;
/// The least weight that one count has in the running mean of the error.
const MIN_ERROR_GAIN: f64 = 0.03;
/// A shorter prompt's error is measured against this length, since a few tokens off are of no consequence.
const MIN_TOKENS_FOR_ERROR: f64 = 50.0;
const MAX_MARGIN: f64 = 0.5;

/// A count that differs from the estimate by more than this factor is not of this text: the engine has cut
/// the prompt, or made the figure up.
const MAX_PLAUSIBLE_RATIO: f64 = 6.0;
/// Added to the highest plausible count, for a chat template around a very short prompt.
const MAX_PLAUSIBLE_TEMPLATE_TOKENS: f64 = 100.0;

/// What has been learned of one model's tokenizer.
#[derive(Clone, Debug)]
pub(crate) struct TokenEstimator {
    fit: KalmanFit<FEATURES>,
    mean_relative_error: f64,
    samples: u64,
}

impl Default for TokenEstimator {
    fn default() -> Self {
        Self { fit: KalmanFit::new(TOKENS_PER_FEATURE), mean_relative_error: PRIOR_ERROR, samples: 0 }
    }
}

impl TokenEstimator {
    pub fn tokens(&self, prompt: &Prompt) -> f64 {
        self.fit.predict(&features(prompt))
    }

    /// The fraction by which the true count may well exceed [`Self::tokens`]: the usual error, and more for
    /// a kind of text that this model has not been seen to tokenize.
    pub fn margin(&self, prompt: &Prompt) -> f64 {
        if prompt.is_exact() {
            return 0.0;
        }
        let features = features(prompt);
        let uncertainty = self.fit.std_dev(&features) / self.fit.predict(&features).max(1.0);
        self.mean_relative_error.hypot(uncertainty).min(MAX_MARGIN)
    }

    /// The tokens from the prompt's start to the end of each piece, scaled to come to `total`.
    ///
    /// Every piece gets at least one token, so that a limit on tokens is a limit on pieces too.
    pub fn piece_ends(&self, prompt: &Prompt, total: u32) -> Vec<u32> {
        let scale = f64::from(total) / self.tokens(prompt).max(f64::MIN_POSITIVE);
        let weights = self.fit.weights().map(|weight| weight as f32);
        let (mut sum, mut end) = (0.0, 0u32);
        let ends = prompt.counts.iter().map(|counts| {
            let terms = counts.iter().zip(weights).map(|(&count, weight)| f32::from(count) * weight);
            sum += f64::from(terms.sum::<f32>());
            end = ((sum * scale + 0.5) as u32).max(end.saturating_add(1));
            end
        });
        ends.collect()
    }

    /// Learns that the engine counted `tokens` in `prompt`.
    pub fn observe(&mut self, prompt: &Prompt, tokens: u32) {
        let (counted, estimate) = (f64::from(tokens), self.tokens(prompt));
        let has_media = prompt.total(Feature::Media) > 0;
        let plausible_counts =
            estimate / MAX_PLAUSIBLE_RATIO..estimate * MAX_PLAUSIBLE_RATIO + MAX_PLAUSIBLE_TEMPLATE_TOKENS;
        let is_plausible = tokens > 0 && (has_media || plausible_counts.contains(&counted));
        if prompt.is_exact() || !is_plausible {
            return;
        }
        self.samples += 1;
        let noise = if has_media { MEDIA_NOISE * counted } else { TEXT_NOISE * counted + 1.0 };
        self.fit.observe(&features(prompt), counted, noise, WEIGHT_DRIFT);

        let error = ((estimate - counted).abs() / counted.max(MIN_TOKENS_FOR_ERROR)).min(MAX_MARGIN);
        let gain = (1.0 / (self.samples + PRIOR_ERROR_SAMPLES) as f64).max(MIN_ERROR_GAIN);
        self.mean_relative_error += (error - self.mean_relative_error) * gain;
    }

    /// A copy that predicts the same, but is as ready to learn as a new one.
    pub fn for_other_text(&self) -> Self {
        let mut copy = self.clone();
        copy.fit.reset_uncertainty();
        copy
    }

    /// The recent mean relative error, once there has been a count to compare with.
    pub fn error(&self) -> Option<f64> {
        (self.samples > 0).then_some(self.mean_relative_error)
    }

    /// How many counts have been learned from.
    pub fn samples(&self) -> u64 {
        self.samples
    }
}

fn features(prompt: &Prompt) -> [f64; FEATURES] {
    prompt.totals.map(f64::from)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::{Route, read_request};

    fn prompt(text: &str) -> Prompt {
        read_request(Route::Completions, format!(r#"{{"prompt": "{text}"}}"#).as_bytes())
            .unwrap()
            .prompts
            .remove(0)
    }

    #[test]
    fn each_script_is_learned_without_disturbing_the_other() {
        let mut estimator = TokenEstimator::default();
        for size in [100, 300, 200] {
            estimator.observe(&prompt(&"plain words ".repeat(size)), 2 * size as u32);
        }
        let chinese = prompt(&"世界".repeat(500));
        assert!(estimator.margin(&chinese) > 2.0 * estimator.margin(&prompt(&"plain words ".repeat(500))));
        estimator.observe(&prompt(&"世界".repeat(100)), 400);

        assert!((estimator.tokens(&chinese) / 2000.0 - 1.0).abs() < 0.03);
        assert!((estimator.tokens(&prompt(&"plain words ".repeat(500))) / 1000.0 - 1.0).abs() < 0.03);
    }

    #[test]
    fn a_count_that_cannot_be_of_this_text_teaches_nothing() {
        let (mut estimator, text) = (TokenEstimator::default(), prompt(&"word ".repeat(1000)));
        let before = estimator.tokens(&text);
        estimator.observe(&text, 10);
        assert_eq!(estimator.tokens(&text), before);
    }

    #[test]
    fn pieces_add_up_to_the_total() {
        let ends = TokenEstimator::default().piece_ends(&prompt(&"word 12, 世界 ".repeat(999)), 7777);
        assert_eq!(ends.last(), Some(&7777));
        assert!(ends.is_sorted_by(|a, b| a < b));
    }
}
