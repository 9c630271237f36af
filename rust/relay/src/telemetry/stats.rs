//! The gateway's counters. Their labels come from the settings and from fixed lists, never from a client.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use kvgate_core::Snapshot;
use serde::Serialize;
use strum::VariantArray;

use crate::auth::RESULTS;
use crate::error::ErrorCode;
use crate::gateway::Gateway;
use crate::telemetry::histogram::{Distribution, Histogram};

/// How an attempt on a backend ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    Completed,
    ClientError,
    Failed,
    Cancelled,
}

const OUTCOMES: [&str; 4] = ["completed", "client_error", "failed", "cancelled"];
const CLASSES: [&str; 3] = ["high", "normal", "low"];

#[derive(Default)]
pub(crate) struct BackendStats {
    pub outcomes: [AtomicU64; OUTCOMES.len()],
    pub ttft: Histogram,
    pub token_gap: Histogram,
    pub duration: Histogram,
}

#[derive(Default)]
pub(crate) struct Stats {
    refusals: [AtomicU64; ErrorCode::VARIANTS.len()],
    pub queue_wait: [Histogram; CLASSES.len()],
    pub retries: AtomicU64,
    pub retries_denied: AtomicU64,
    pub log_lines_dropped: AtomicU64,
    pub open_requests: AtomicUsize,
}

impl Stats {
    pub fn count_refusal(&self, code: ErrorCode) {
        self.refusals[code as usize].fetch_add(1, Relaxed);
    }
}

type Counts = BTreeMap<&'static str, u64>;

#[derive(Serialize)]
pub struct GatewaySnapshot {
    #[serde(flatten)]
    scheduler: Snapshot,
    /// For each backend, its attempts by outcome.
    attempts: BTreeMap<String, Counts>,
    tenants: BTreeMap<String, Counts>,
    /// The gateway's own errors by code.
    refusals: Counts,
    ttft: BTreeMap<String, Distribution>,
    token_gap: BTreeMap<String, Distribution>,
    duration: BTreeMap<String, Distribution>,
    queue_wait: BTreeMap<&'static str, Distribution>,
    retries: u64,
    retries_denied: u64,
    log_lines_dropped: u64,
    open_requests: usize,
}

impl Gateway {
    pub fn snapshot(&self) -> GatewaySnapshot {
        let read = |names: &[&'static str], counts: &[AtomicU64]| {
            names.iter().copied().zip(counts.iter().map(|count| count.load(Relaxed))).collect()
        };
        let ((scheduler, upstreams), stats) = (self.ledgers(), &self.stats);
        let backends =
            || upstreams.iter().map(|upstream| (upstream.config.spec.name.clone(), &*upstream.stats));
        let times =
            |of: fn(&BackendStats) -> &Histogram| backends().map(|(name, b)| (name, of(b).read())).collect();
        GatewaySnapshot {
            scheduler,
            attempts: backends().map(|(name, backend)| (name, read(&OUTCOMES, &backend.outcomes))).collect(),
            tenants: self
                .rules()
                .keys
                .values()
                .map(|t| (t.name.clone(), read(&RESULTS, &*t.results)))
                .collect(),
            refusals: read(
                &ErrorCode::VARIANTS.iter().map(<&str>::from).collect::<Vec<_>>(),
                &stats.refusals,
            ),
            ttft: times(|backend| &backend.ttft),
            token_gap: times(|backend| &backend.token_gap),
            duration: times(|backend| &backend.duration),
            queue_wait: CLASSES.into_iter().zip(stats.queue_wait.iter().map(Histogram::read)).collect(),
            retries: stats.retries.load(Relaxed),
            retries_denied: stats.retries_denied.load(Relaxed),
            log_lines_dropped: stats.log_lines_dropped.load(Relaxed),
            open_requests: self.open_requests(),
        }
    }

    pub fn open_requests(&self) -> usize {
        self.stats.open_requests.load(Relaxed)
    }
}
