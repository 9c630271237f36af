//! Counts of times, for Prometheus.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;

/// In seconds. The usual targets, 60 ms a token and 1 s to the first, are among them.
const BOUNDS: [f64; 18] = [
    0.005, 0.01, 0.02, 0.03, 0.045, 0.06, 0.1, 0.25, 0.5, 0.75, 1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 300.0,
    1800.0,
];

#[derive(Default)]
pub(crate) struct Histogram {
    counts: [AtomicU64; BOUNDS.len() + 1],
    microseconds: AtomicU64,
}

#[derive(Serialize)]
pub struct Distribution {
    /// Each bound, and the count up to it.
    buckets: Vec<(f64, u64)>,
    count: u64,
    sum: f64,
}

impl Histogram {
    pub fn observe(&self, seconds: f64) {
        self.counts[BOUNDS.partition_point(|&bound| bound < seconds)].fetch_add(1, Relaxed);
        self.microseconds.fetch_add((seconds * 1e6) as u64, Relaxed);
    }

    pub fn read(&self) -> Distribution {
        let mut count = 0;
        let totals = self.counts.each_ref().map(|more| {
            count += more.load(Relaxed);
            count
        });
        let sum = self.microseconds.load(Relaxed) as f64 / 1e6;
        Distribution { buckets: BOUNDS.into_iter().zip(totals).collect(), count, sum }
    }
}
