//! The token estimators of one model: a common one, and one for each tenant.
//!
//! Finnish or protein sequences take twice the tokens of English that looks much the same to the estimator.
//! With one estimator for all, one tenant's text would inflate the charges of every other. So a tenant's
//! counts teach only its own estimator. The common one learns only from the control plane's fixed texts, and
//! is where each tenant starts.

use std::num::NonZeroUsize;

use lru::LruCache;

use crate::ids::TenantId;
use crate::predict::TokenEstimator;
use crate::request::{Feature, Prompt, Request};
use crate::time::Time;

/// An estimator takes about 1.5 kB. A tenant that has been forgotten starts from the common one again.
const MAX_TENANTS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// How often the engine is asked to count one of a tenant's prompts, unless its replies carry `usage` anyway.
const COUNT_INTERVAL_SECONDS: f64 = 2.0;
/// The same while the tenant's estimates are still uncertain. Over all tenants, it is asked no more often.
const MIN_COUNT_INTERVAL_SECONDS: f64 = 0.2;

struct TenantEstimator {
    estimator: TokenEstimator,
    counted_at: Time,
}

pub(crate) struct Tokenizers {
    common: TokenEstimator,
    tenants: LruCache<TenantId, TenantEstimator>,
    last_asked_at: Option<Time>,
}

impl Default for Tokenizers {
    fn default() -> Self {
        Self {
            common: TokenEstimator::default(),
            tenants: LruCache::sparse(MAX_TENANTS),
            last_asked_at: None,
        }
    }
}

impl Tokenizers {
    pub fn estimator(&self, tenant: TenantId) -> &TokenEstimator {
        self.tenants.peek(&tenant).map_or(&self.common, |own| &own.estimator)
    }

    /// The recent mean relative error over the tenants, weighted by their counts.
    pub fn error(&self) -> Option<f64> {
        let (mut sum, mut samples) = (0.0, 0.0);
        for (_, TenantEstimator { estimator, .. }) in &self.tenants {
            sum += estimator.error().unwrap_or(0.0) * estimator.samples() as f64;
            samples += estimator.samples() as f64;
        }
        if samples > 0.0 { Some(sum / samples) } else { self.common.error() }
    }

    /// Whether to have the engine count this request's prompt. If so, the count is taken to be on its way.
    pub fn take_turn_to_count(
        &mut self,
        now: Time,
        tenant: TenantId,
        request: &Request,
        is_uncertain: bool,
    ) -> bool {
        let prompt = &request.prompts[0];
        let can_teach = request.calibrates() && !prompt.is_exact() && prompt.total(Feature::Media) == 0;
        let interval = if is_uncertain { MIN_COUNT_INTERVAL_SECONDS } else { COUNT_INTERVAL_SECONDS };
        let is_due = can_teach
            && self.last_asked_at.is_none_or(|at| now - at > MIN_COUNT_INTERVAL_SECONDS)
            && self.tenants.peek(&tenant).is_none_or(|own| now - own.counted_at > interval);
        if is_due {
            self.last_asked_at = Some(now);
            if let Some(own) = self.tenants.get_mut(&tenant) {
                own.counted_at = now;
            }
        }
        is_due
    }

    /// Learns that the engine counted `tokens` in `prompt`. The control plane's texts have no tenant.
    pub fn learn(&mut self, now: Time, tenant: Option<TenantId>, prompt: &Prompt, tokens: u32) {
        let Some(tenant) = tenant else { return self.common.observe(prompt, tokens) };
        if prompt.is_exact() {
            return;
        }
        let start = || TenantEstimator { estimator: self.common.for_other_text(), counted_at: now };
        let own = self.tenants.get_or_insert_mut(tenant, start);
        own.estimator.observe(prompt, tokens);
        own.counted_at = now;
    }
}
