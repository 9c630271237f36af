//! A request on its way through the scheduler: who sent it, what it costs, and why it may be refused.

use std::sync::Arc;

use crate::Time;
use crate::config::{Admission, Priority};
use crate::ids::{BackendId, SessionId, TenantId};
use crate::predict::tokens::TokenEstimator;
use crate::prefix::index::PieceChain;
use crate::request::Request;

#[derive(Clone, Debug)]
pub struct Job {
    pub request: Arc<Request>,
    /// Stays the same over retries, so that a retry keeps its place and its deadline.
    pub arrived: Time,
    pub body_bytes: usize,
    pub tenant: TenantId,
    /// The weight of its tenant against others.
    pub share: f64,
    pub priority: Priority,
    pub session: Option<SessionId>,
    /// The keys of the backends that have already failed it.
    pub failed_backends: Vec<BackendId>,
    pub engine_count: EngineCount,
}

impl Job {
    pub fn new(request: Request, body_bytes: usize, arrived: Time) -> Self {
        // What is kept of each prompt in a batch can far outweigh its text.
        let body_bytes = body_bytes + 300 * (request.prompts.len() - 1);
        Self {
            request: Arc::new(request),
            arrived,
            body_bytes,
            tenant: TenantId::ANONYMOUS,
            share: 1.0,
            priority: Priority::default(),
            session: None,
            failed_backends: Vec::new(),
            engine_count: EngineCount::NotAsked,
        }
    }
}

/// The engine's own count of the longest prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EngineCount {
    NotAsked,
    Unavailable,
    Exact { prompt: usize, tokens: u32 },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    UnknownModel {
        served: Vec<String>,
    },
    NoBackend,
    /// `by_kv_cache` says that the limit is the KV budget, not the context.
    TooLong {
        tokens: u64,
        limit: u64,
        by_kv_cache: bool,
    },
    QueueFull {
        waiting: usize,
        bytes: usize,
        retry_after: u32,
    },
    QueueTimeout {
        waited: f64,
        retry_after: u32,
    },
    WouldBeLate {
        target: f64,
        retry_after: u32,
    },
}

/// A request's prompts in tokens.
#[derive(Debug)]
pub(crate) struct Price {
    pub prompts: Vec<PromptPrice>,
    /// The best guess at all of the prompts together.
    pub estimate: u64,
    /// The longest prompt: its position, the best guess, and the most that it could plausibly be.
    pub longest: usize,
    pub longest_tokens: u64,
    pub longest_at_most: u64,
    pub longest_is_exact: bool,
    samples: u64,
}

#[derive(Debug)]
pub(crate) struct PromptPrice {
    /// What the ledger charges: the estimate and its margin.
    pub tokens: u64,
    ends: Vec<u32>,
}

impl Price {
    /// `carried` is the stored conversation that the request continues.
    pub fn new(job: &Job, estimator: &TokenEstimator, carried: u32, admission: Admission) -> Self {
        // The errors of many prompts mostly cancel, and prediction accepts a rare preemption anyway.
        let caution = if admission == Admission::Strict { 1.0 } else { 0.5 };
        let request = &job.request;
        let mut price = Self {
            prompts: Vec::with_capacity(request.prompts.len()),
            estimate: 0,
            longest: 0,
            longest_tokens: 0,
            longest_at_most: 0,
            longest_is_exact: false,
            samples: estimator.samples(),
        };
        let most = f64::from(request.truncate.unwrap_or(u32::MAX));
        for (i, prompt) in request.prompts.iter().enumerate() {
            let (guess, margin) = match job.engine_count {
                EngineCount::Exact { prompt, tokens } if prompt == i => (f64::from(tokens), 0.0),
                _ => (estimator.tokens(prompt), estimator.margin(prompt)),
            };
            let padded = |margin: f64| (guess * (1.0 + margin) + f64::from(carried)).min(most).round() as u32;
            let ends = estimator.spread(prompt, padded(margin * caution));
            price.prompts.push(PromptPrice { tokens: ends.last().copied().unwrap_or(0).into(), ends });
            price.estimate += u64::from(padded(0.0));
            if u64::from(padded(0.0)) > price.longest_tokens {
                price.longest = i;
                price.longest_tokens = padded(0.0).into();
                price.longest_is_exact = margin == 0.0;
                // Single prompts stray much further than the mean error, most of all in a new script.
                price.longest_at_most = padded(if margin == 0.0 { 0.0 } else { 0.15 + 3.0 * margin }).into();
            }
        }
        price
    }

    /// Whether the estimator has learned enough since to be asked again.
    pub fn is_stale(&self, estimator: &TokenEstimator) -> bool {
        estimator.samples() > (2 * self.samples).min(self.samples + 500)
    }

    pub fn chains<'a>(&'a self, request: &'a Request) -> impl Iterator<Item = (PieceChain<'a>, u64)> {
        let pairs = request.prompts.iter().zip(&self.prompts);
        pairs.map(|(prompt, price)| (PieceChain { hashes: &prompt.hashes, ends: &price.ends }, price.tokens))
    }
}
