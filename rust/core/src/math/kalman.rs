//! A linear model that learns from one observation at a time: a Kalman filter over its weights.
//!
//! An observation moves the weights that it says most about and that are least certain, so one prompt
//! in Chinese teaches the price of Chinese and leaves English alone.

#[derive(Clone, Debug)]
pub struct KalmanFit<const N: usize> {
    weights: [f64; N],
    covariance: [[f64; N]; N],
    /// No weight is ever less certain than it began.
    prior_variance: [f64; N],
    floor: [f64; N],
}

impl<const N: usize> KalmanFit<N> {
    /// Each weight's starting value, standard deviation and lowest value.
    pub fn new(priors: [(f64, f64, f64); N]) -> Self {
        let prior_variance = priors.map(|(_, deviation, _)| deviation * deviation);
        let mut covariance = [[0.0; N]; N];
        for (i, row) in covariance.iter_mut().enumerate() {
            row[i] = prior_variance[i];
        }
        Self { weights: priors.map(|p| p.0), covariance, prior_variance, floor: priors.map(|p| p.2) }
    }

    pub fn weights(&self) -> &[f64; N] {
        &self.weights
    }

    pub fn set_weights(&mut self, weights: [f64; N]) {
        self.weights = std::array::from_fn(|i| weights[i].max(self.floor[i]));
    }

    pub fn predict(&self, x: &[f64; N]) -> f64 {
        dot(&self.weights, x)
    }

    /// The standard deviation of `predict` that comes from not knowing the weights.
    pub fn std_dev(&self, x: &[f64; N]) -> f64 {
        dot(x, &self.covariance.map(|row| dot(&row, x))).max(0.0).sqrt()
    }

    /// Learns that `x` gave `y`, give or take `noise`. Each weight may since have moved by the share
    /// `drift` of itself, which keeps the model able to follow a change.
    pub fn observe(&mut self, x: &[f64; N], y: f64, noise: f64, drift: f64) {
        let spread = self.covariance.map(|row| dot(&row, x));
        let variance = dot(x, &spread).max(0.0) + noise * noise;
        let surprise = y - self.predict(x);
        for i in 0..N {
            let gain = spread[i] / variance;
            self.weights[i] = (self.weights[i] + gain * surprise).max(self.floor[i]);
            for (cell, spread) in self.covariance[i].iter_mut().zip(spread) {
                *cell -= gain * spread;
            }
            if self.covariance[i][i] < self.prior_variance[i] {
                self.covariance[i][i] += (drift * self.weights[i]).powi(2);
            }
        }
    }
}

fn dot<const N: usize>(a: &[f64; N], b: &[f64; N]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
