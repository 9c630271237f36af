//! Learns how fast a backend is, and tracks the prefill that it has been given and not yet done.

use crate::Time;
use crate::math::kalman::KalmanFit;

/// Seconds for each term of `Work`: start, standard deviation, floor. The start is a fast GPU's, so that an
/// unknown backend is not held back.
const PRIORS: [(f64, f64, f64); 5] =
    [(0.005, 0.01, 0.0), (0.008, 0.03, 1e-6), (2e-8, 2e-7, 0.0), (2e-5, 3e-4, 1e-8), (0.0, 0.005, 0.0)];
/// Prefill is assumed to drain a little faster than learned. If it drained slower than it can, the
/// backend would only ever be seen to do that much, and the error would confirm itself.
const OPTIMISM: f64 = 1.2;
/// The share by which one timing is off, and by which a speed may change between two.
const NOISE: f64 = 0.1;
const DRIFT: f64 = 0.01;

/// A stretch of a backend's work.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Work {
    pub requests: f64,
    pub steps: f64,
    /// The mean context of all its running sequences together.
    pub context: f64,
    pub prefill: f64,
    /// Other requests that began meanwhile. SGLang stops decoding for a whole step to start any.
    pub joins: f64,
}

impl Work {
    fn features(self) -> [f64; 5] {
        [self.requests, self.steps, self.steps * self.context, self.prefill, self.joins]
    }
}

#[derive(Debug)]
pub(crate) struct Speed {
    fit: KalmanFit<5>,
    pub samples: u64,
    /// The samples that spanned several steps. First tokens alone say more of queues than of speed.
    decodes: u64,
    /// Prefill tokens ever handed over, and how many of them were done at `done_at`.
    given: f64,
    done: f64,
    done_at: Time,
}

impl Default for Speed {
    fn default() -> Self {
        Self {
            fit: KalmanFit::new(PRIORS),
            samples: 0,
            decodes: 0,
            given: 0.0,
            done: 0.0,
            done_at: Time::START,
        }
    }
}

impl Speed {
    pub fn is_known(&self) -> bool {
        self.decodes >= 20
    }

    pub fn learned(&self) -> Option<[f64; 5]> {
        self.is_known().then(|| *self.fit.weights())
    }

    pub fn adopt(&mut self, learned: [f64; 5]) {
        self.fit.set_weights(learned);
    }

    pub fn seconds(&self, work: Work) -> f64 {
        self.fit.predict(&work.features())
    }

    pub fn prefill(&self, tokens: f64) -> f64 {
        self.fit.weights()[3] * tokens
    }

    /// Seconds for a typical request on an empty backend, by which backends are compared.
    pub fn pace(&self) -> Option<f64> {
        let typical = Work { steps: 10.0, context: 20_000.0, prefill: 2000.0, ..Work::default() };
        self.is_known().then(|| self.seconds(typical))
    }

    /// How long running streams stand still while requests join them.
    pub fn stall(&self, joins: f64, prefill: f64) -> f64 {
        self.seconds(Work { prefill, joins, ..Work::default() })
    }

    pub fn step(&self, context: f64) -> f64 {
        self.seconds(Work { steps: 1.0, context, ..Work::default() })
    }

    pub fn observe(&mut self, work: Work, seconds: f64) {
        // The noise grows with the surprise, so one stall moves the weights little.
        let noise = NOISE * (seconds + self.seconds(work)) + 0.001;
        self.fit.observe(&work.features(), seconds, noise, DRIFT);
        self.samples += 1;
        self.decodes += u64::from(work.steps > 1.0);
    }

    /// Prefill tokens done so far: what first tokens have shown, and then the learned speed.
    pub fn done(&self, now: Time) -> f64 {
        let since = (now - self.done_at).max(0.0);
        (self.done + OPTIMISM * since / self.prefill(1.0)).min(self.given)
    }

    pub fn backlog(&self, now: Time) -> f64 {
        self.given - self.done(now)
    }

    /// Hands over prefill, and returns the value of `done` at which it will be through.
    pub fn give(&mut self, now: Time, tokens: f64) -> f64 {
        if self.backlog(now) == 0.0 {
            (self.done, self.done_at) = (self.given, now);
        }
        self.given += tokens;
        self.given
    }

    /// A first token shows where the backend really is, since engines prefill in order of arrival.
    pub fn reached(&mut self, at: Time, mark: f64) {
        if mark > self.done {
            (self.done, self.done_at) = (mark, at);
        }
    }
}
