//! What a backend can hold, and what a request takes of that.

use serde::Deserialize;

use crate::memory::cost::CostModel;
use crate::memory::growth::GrowthForecast;
use crate::memory::reserve::OutputReserve;
use crate::request::{Request, Route};

/// How much an index remembers for a backend of unknown capacity.
const DEFAULT_MEMORY: u64 = 1 << 20;

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct BackendSpec {
    pub name: String,
    /// The base model, then its aliases and adapters. Empty if unknown: it is then tried with any.
    pub models: Vec<String>,
    /// The KV tokens that requests may hold, if known.
    pub budget: Option<u64>,
    /// The tokens of prefix that it can remember, where that is not the budget: more for an engine that
    /// offloads its cache, and 0 for one with no prefix cache.
    pub memory: Option<u64>,
    pub cost: CostModel,
    /// The true cost is not known, and may be much less than `cost`.
    pub cost_is_bound: bool,
    /// Whether requests with a common prefix hold one copy of it.
    pub shares_prefixes: bool,
    /// Prompt and output together.
    pub context: Option<u64>,
    /// The longest prompt that it accepts.
    pub max_prompt: Option<u64>,
    pub max_sequences: Option<u32>,
    /// The output limit that it gives a completion that names none.
    pub completion_tokens: Option<u32>,
    /// Seconds until it notices that a client has left: streamed, and not.
    pub abort_lag: (f64, f64),
}

impl Default for BackendSpec {
    fn default() -> Self {
        Self {
            name: String::new(),
            models: Vec::new(),
            budget: None,
            memory: None,
            cost: CostModel::default(),
            cost_is_bound: false,
            shares_prefixes: true,
            context: None,
            max_prompt: None,
            max_sequences: None,
            completion_tokens: None,
            abort_lag: (0.1, 0.1),
        }
    }
}

impl BackendSpec {
    /// The longest prompt that can ever run here, and whether the pool is what limits it.
    pub(crate) fn prompt_limit(&self) -> (u64, bool) {
        let pool = self.budget.and_then(|budget| budget.checked_div(self.cost.linear)).unwrap_or(u64::MAX);
        let context = self.max_prompt.unwrap_or(u64::MAX);
        (pool.min(context), pool < context)
    }

    /// The most tokens that one sequence can reach.
    pub(crate) fn sequence_limit(&self) -> u64 {
        self.context.unwrap_or(u64::MAX).min(self.budget.unwrap_or(u64::MAX))
    }

    /// The output limit of each sequence as this engine will see it, if the request has one.
    pub(crate) fn max_tokens(&self, request: &Request) -> Option<u32> {
        request.max_tokens.or(self.completion_tokens.filter(|_| request.route == Route::Completions))
    }

    /// What a prompt and its outputs hold beyond the pieces in the index. `shared` is how much of the
    /// prompt other requests had pinned already.
    pub(crate) fn private(&self, prompt: u64, shared: u64, output: u64, n: u32) -> u64 {
        let limit = self.sequence_limit();
        let whole = self.cost.forks(prompt.min(limit), output.min(limit.saturating_sub(prompt)), n.into());
        if !self.shares_prefixes {
            return whole;
        }
        // The index counts the prompt once. Of a shared start, the engine shares whole blocks only.
        (whole + self.cost.linear * shared - self.cost.shared(shared))
            .saturating_sub(self.cost.linear * prompt)
    }

    /// The further memory that one prompt's sequences may take. `shared` is as for `private`.
    pub(crate) fn outlook(
        &self,
        prompt: u64,
        shared: u64,
        output: u64,
        n: u32,
        reserve: &OutputReserve,
    ) -> GrowthForecast {
        let now = self.private(prompt, shared, output, n);
        let all = self.private(prompt, shared, output + u64::from(reserve.most), n) - now;
        let Some(survival) = &reserve.survival else { return GrowthForecast::certain(all) };
        let own_prompt =
            if self.shares_prefixes { self.cost.linear * prompt.saturating_sub(shared) } else { 0 };
        let a_token = u64::from(n) * self.cost.growth(prompt + output);
        let growth = |ahead: u32| match ahead.saturating_add(reserve.unseen) {
            ahead if ahead < reserve.most => all.min(a_token * u64::from(ahead)),
            _ => all,
        };
        GrowthForecast::new(survival, now + own_prompt, growth)
    }

    pub(crate) fn memory(&self) -> u64 {
        self.memory.or(self.budget).unwrap_or(DEFAULT_MEMORY)
    }
}
