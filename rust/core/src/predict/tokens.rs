//! Estimates tokens from what a prompt is made of, and learns each model's tokenizer from the engine.

use crate::math::kalman::KalmanFit;
use crate::request::{FEATURES, Feature, Prompt};

/// Tokens for one of each `Feature`: start, standard deviation, floor. The text rows lie between fits
/// to an English-centred tokenizer (SmolLM2) and a multilingual one (XLM-R).
const PRIORS: [(f64, f64, f64); FEATURES] = [
    (0.05, 0.04, 0.005),
    (0.85, 0.25, 0.05),
    (0.6, 0.3, 0.0),
    (1.0, 0.4, 0.1),
    (0.7, 0.3, 0.05),
    (0.6, 0.3, 0.1),
    (1.1, 0.6, 0.2),
    (2.0, 1.0, 0.5),
    (5.0, 2.0, 1.0),
    (10.0, 20.0, 0.0),
    (1000.0, 1500.0, 16.0),
    (1.0, 0.0, 1.0),
];
const MAX_MARGIN: f64 = 0.5;

#[derive(Clone, Debug)]
pub struct TokenEstimator {
    fit: KalmanFit<FEATURES>,
    /// A running mean of the relative error.
    error: f64,
    samples: u64,
}

impl Default for TokenEstimator {
    fn default() -> Self {
        Self { fit: KalmanFit::new(PRIORS), error: 0.1, samples: 0 }
    }
}

impl TokenEstimator {
    pub fn tokens(&self, prompt: &Prompt) -> f64 {
        self.fit.predict(&features(prompt))
    }

    /// The share by which the true count may well exceed `tokens`: the usual error, and more for a kind
    /// of text that this model has not been seen to tokenize.
    pub fn margin(&self, prompt: &Prompt) -> f64 {
        if prompt.is_exact() {
            return 0.0;
        }
        let x = features(prompt);
        self.error.hypot(self.fit.std_dev(&x) / self.fit.predict(&x).max(1.0)).min(MAX_MARGIN)
    }

    /// The tokens up to the end of each piece, scaled to come to `total`. Every piece costs at least one,
    /// so a limit on tokens is a limit on pieces too.
    pub fn spread(&self, prompt: &Prompt, total: u32) -> Vec<u32> {
        let scale = f64::from(total) / self.tokens(prompt).max(f64::MIN_POSITIVE);
        let weights = self.fit.weights().map(|weight| weight as f32);
        let (mut sum, mut end) = (0.0, 0u32);
        let ends = prompt.counts.iter().map(|counts| {
            sum += f64::from(counts.iter().zip(weights).map(|(&c, w)| f32::from(c) * w).sum::<f32>());
            end = ((sum * scale + 0.5) as u32).max(end.saturating_add(1));
            end
        });
        ends.collect()
    }

    /// Learns from the engine's own count.
    pub fn observe(&mut self, prompt: &Prompt, tokens: u32) {
        let (truth, guess) = (f64::from(tokens), self.tokens(prompt));
        let has_media = prompt.total(Feature::Media) > 0;
        // A count that far off is not of this text: the engine cut the prompt, or made the figure up.
        let plausible = tokens > 0 && (has_media || (guess / 6.0..guess * 6.0 + 100.0).contains(&truth));
        if prompt.is_exact() || !plausible {
            return;
        }
        self.samples += 1;
        // Images differ in size in ways that the gateway cannot see; that must not unsettle text prices.
        let noise = if has_media { 0.5 * truth } else { 0.04 * truth + 1.0 };
        self.fit.observe(&features(prompt), truth, noise, 0.002);
        let error = ((guess - truth).abs() / truth.max(50.0)).min(MAX_MARGIN);
        self.error += (error - self.error) * (1.0 / (self.samples + 4) as f64).max(0.03);
    }

    pub fn error(&self) -> Option<f64> {
        (self.samples > 0).then_some(self.error)
    }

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
        let ends = TokenEstimator::default().spread(&prompt(&"word 12, 世界 ".repeat(999)), 7777);
        assert_eq!(ends.last(), Some(&7777));
        assert!(ends.is_sorted_by(|a, b| a < b));
    }
}
