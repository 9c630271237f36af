//! Learns how fast a backend prefills and decodes, from the timing of the replies that pass through.

use super::surprise::{Judgement, SurpriseRun};
use crate::math::{KalmanFit, Prior};

/// Seconds for each of: a request, a decode step, a token of context in a step, a token of prefill, and an
/// admission batch. Sibling gateways exchange these, so their order is part of the stored format.
pub(crate) type SpeedWeights = [f64; 5];

/// The means are those of a fast GPU, so that a backend of unknown speed is not held back.
const PRIOR_WEIGHTS: [Prior; 5] = [
    Prior { mean: 0.005, std_dev: 0.01, min: 0.0 },
    Prior { mean: 0.008, std_dev: 0.03, min: 1e-6 },
    Prior { mean: 2e-8, std_dev: 2e-7, min: 0.0 },
    Prior { mean: 2e-5, std_dev: 3e-4, min: 1e-8 },
    Prior { mean: 0.0, std_dev: 0.005, min: 0.0 },
];
const STEP_WEIGHT: usize = 1;
const PREFILL_WEIGHT: usize = 3;
/// A timing's standard deviation: this fraction of the measured and the predicted time together, and a floor.
const TIMING_NOISE: f64 = 0.1;
const MIN_TIMING_NOISE_SECONDS: f64 = 0.001;
/// The fraction by which a weight may change between two timings.
const WEIGHT_DRIFT: f64 = 0.01;
/// A prediction is uncertain while its standard deviation is more than this fraction of it.
const UNCERTAIN_FRACTION: f64 = 0.3;
/// A run of surprising decode timings makes each weight of a settled fit less certain by this fraction of
/// itself.
const CHANGE_WIDENING_FRACTION: f64 = 0.1;
const DECODE_SAMPLES_TO_KNOW_SPEED: u64 = 20;
const FIRST_TOKEN_SAMPLES_TO_KNOW_PREFILL: u64 = 3;
/// An engine's own mean times include the work for the other requests in each step. So a new gateway starts
/// from this fraction of them.
const ENGINE_MEAN_FRACTION: f64 = 0.5;
/// The work by which backends' speeds are compared.
const REFERENCE_WORK: Work = Work {
    requests: 0.0,
    steps: 10.0,
    context_tokens: 20_000.0,
    prefill_tokens: 2000.0,
    admission_batches: 0.0,
};

/// What a backend does in some stretch of time.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Work {
    /// 1 if the stretch starts when a request is sent, and so includes its fixed overhead.
    pub requests: f64,
    /// Decode steps.
    pub steps: f64,
    /// The mean over the stretch of the contexts of all running sequences together. Each step reads them all.
    pub context_tokens: f64,
    pub prefill_tokens: f64,
    /// How often other requests were started meanwhile, one or several together. SGLang stops decoding for a
    /// whole step each time.
    pub admission_batches: f64,
}

impl Work {
    fn features(self) -> SpeedWeights {
        [
            self.requests,
            self.steps,
            self.steps * self.context_tokens,
            self.prefill_tokens,
            self.admission_batches,
        ]
    }
}

/// Mean times by the engine's own counters. Each is an upper bound on the time for the work itself.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct EngineSpeeds {
    pub seconds_per_prefill_token: Option<f64>,
    pub seconds_per_step: Option<f64>,
}

/// What the belief about a backend's prefill speed rests on.
#[derive(Clone, Copy, Debug, PartialEq)]
enum PrefillBasis {
    Prior,
    /// Each prompt in a step counts the whole step as its prefill, so with short prompts this can be a
    /// hundred times too long.
    EngineMean,
    /// Timings, a sibling gateway's weights, or an engine that was faster than its mean.
    Evidence,
}

/// Predicts the seconds that one backend takes for some [`Work`], as a weighted sum of its parts.
#[derive(Debug)]
pub(crate) struct SpeedModel {
    fit: KalmanFit<5>,
    prefill_basis: PrefillBasis,
    first_token_samples: u64,
    /// The samples that spanned several decode steps. First tokens alone say more of queues than of speed.
    decode_samples: u64,
    /// Whether a timing has been learned from, and whether one has been seen at all, be it an outlier.
    has_samples: bool,
    has_been_timed: bool,
    first_token_surprises: SurpriseRun,
    decode_surprises: SurpriseRun,
}

impl Default for SpeedModel {
    fn default() -> Self {
        Self {
            fit: KalmanFit::new(PRIOR_WEIGHTS),
            prefill_basis: PrefillBasis::Prior,
            first_token_samples: 0,
            decode_samples: 0,
            has_samples: false,
            has_been_timed: false,
            first_token_surprises: SurpriseRun::default(),
            decode_surprises: SurpriseRun::default(),
        }
    }
}

impl SpeedModel {
    pub fn has_samples(&self) -> bool {
        self.has_samples
    }

    pub fn has_been_timed(&self) -> bool {
        self.has_been_timed
    }

    /// Whether enough has been timed for the predictions to be relied on.
    pub fn is_known(&self) -> bool {
        self.decode_samples >= DECODE_SAMPLES_TO_KNOW_SPEED
    }

    /// Whether a few first tokens have borne the predictions out.
    pub fn is_prefill_known(&self) -> bool {
        self.first_token_samples >= FIRST_TOKEN_SAMPLES_TO_KNOW_PREFILL
    }

    /// Keeps the predictions, but no longer counts them as known.
    pub fn distrust(&mut self) {
        self.decode_samples = 0;
    }

    pub fn known_weights(&self) -> Option<SpeedWeights> {
        self.is_known().then(|| *self.fit.weights())
    }

    /// Takes over the weights that a sibling gateway has learned.
    pub fn adopt(&mut self, weights: SpeedWeights) {
        self.fit.set_weights(weights);
        self.prefill_basis = PrefillBasis::Evidence;
    }

    /// Whether the predictions for prefill are only the engine's upper bound.
    pub fn rests_on_engine_mean(&self) -> bool {
        self.prefill_basis == PrefillBasis::EngineMean
    }

    /// Learns that the engine has done more prefill than was predicted, though not how fast. Its mean is then
    /// of no use.
    pub fn note_engine_ahead(&mut self) {
        if self.rests_on_engine_mean() {
            let mut weights = *self.fit.weights();
            weights[PREFILL_WEIGHT] = weights[PREFILL_WEIGHT].min(PRIOR_WEIGHTS[PREFILL_WEIGHT].mean);
            self.adopt(weights);
        }
    }

    pub fn prefill_seconds(&self, tokens: f64) -> f64 {
        self.fit.weights()[PREFILL_WEIGHT] * tokens
    }

    /// As [`Self::prefill_seconds`], less one standard deviation. It is 0 until something has been timed.
    pub fn least_prefill_seconds(&self, tokens: f64) -> f64 {
        let features = Work { prefill_tokens: tokens, ..Work::default() }.features();
        (self.fit.predict(&features) - self.fit.std_dev(&features)).max(0.0)
    }

    pub fn step_seconds(&self, context_tokens: f64) -> f64 {
        self.seconds(Work { steps: 1.0, context_tokens, ..Work::default() })
    }

    /// From sending a request to its first token, with `prefill_tokens` to do first, its own included.
    pub fn first_token_seconds(&self, context_tokens: f64, prefill_tokens: f64) -> f64 {
        self.seconds(Work { requests: 1.0, steps: 1.0, context_tokens, prefill_tokens, ..Work::default() })
    }

    /// How long running streams stand still while other requests are started and prefilled.
    pub fn stall_seconds(&self, admission_batches: f64, prefill_tokens: f64) -> f64 {
        self.seconds(Work { prefill_tokens, admission_batches, ..Work::default() })
    }

    /// The time for a fixed, typical piece of work, by which backends are compared.
    pub fn reference_seconds(&self) -> Option<f64> {
        self.is_known().then(|| self.seconds(REFERENCE_WORK))
    }

    /// The time of a decode step under a fixed, typical load.
    pub fn reference_step_seconds(&self) -> Option<f64> {
        self.is_known().then(|| self.step_seconds(REFERENCE_WORK.context_tokens))
    }

    /// Takes in the engine's own recent speeds. They stand in for evidence until there is some, and after
    /// that they overrule any belief that the engine is slower.
    pub fn apply_engine_speeds(&mut self, engine: EngineSpeeds) {
        let has_evidence = self.prefill_basis == PrefillBasis::Evidence;
        let mut weights = *self.fit.weights();
        for (weight, seconds) in
            [(PREFILL_WEIGHT, engine.seconds_per_prefill_token), (STEP_WEIGHT, engine.seconds_per_step)]
        {
            if let Some(seconds) = seconds {
                weights[weight] =
                    if has_evidence { weights[weight].min(seconds) } else { ENGINE_MEAN_FRACTION * seconds };
            }
        }
        self.fit.set_weights(weights);
        if !has_evidence && engine.seconds_per_prefill_token.is_some() {
            self.prefill_basis = PrefillBasis::EngineMean;
            self.fit.doubt(PREFILL_WEIGHT);
        }
    }

    /// Learns that `work` took `seconds`. A timing far from the prediction counts only if the next ones
    /// agree, or if it is shorter than a prediction that was only an upper bound.
    pub fn observe(&mut self, work: Work, seconds: f64) {
        self.has_been_timed = true;
        let is_decode = work.steps > 1.0;
        let is_from_upper_bound = self.rests_on_engine_mean() && !is_decode;
        let surprises = if is_decode { &mut self.decode_surprises } else { &mut self.first_token_surprises };
        let predicted = self.fit.predict(&work.features());
        let ratio = (seconds + MIN_TIMING_NOISE_SECONDS) / (predicted + MIN_TIMING_NOISE_SECONDS);
        // While the fit is uncertain, one timing would set it. Later one timing moves it little, and leaving
        // any out would hide the stalls that are a real part of a backend's speed.
        let is_uncertain = self.fit.std_dev(&work.features()) > UNCERTAIN_FRACTION * predicted;
        let seconds = match (surprises.judge(ratio), is_uncertain) {
            (Judgement::Outlier, true) if is_from_upper_bound && ratio < 1.0 => seconds,
            (Judgement::Outlier, true) => return,
            (Judgement::Change(factor), true) => {
                self.fit.widen((factor - 1.0).abs());
                factor * predicted
            }
            (Judgement::Change(_), false) if is_decode => {
                self.fit.widen(CHANGE_WIDENING_FRACTION);
                seconds
            }
            _ => seconds,
        };
        let noise = TIMING_NOISE * (seconds + predicted) + MIN_TIMING_NOISE_SECONDS;
        self.fit.observe(&work.features(), seconds, noise, WEIGHT_DRIFT);
        self.has_samples = true;
        self.prefill_basis = PrefillBasis::Evidence;
        self.decode_samples += u64::from(is_decode);
        self.first_token_samples += u64::from(!is_decode);
    }

    fn seconds(&self, work: Work) -> f64 {
        self.fit.predict(&work.features())
    }
}
