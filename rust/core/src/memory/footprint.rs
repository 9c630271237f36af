//! The KV memory of one prompt and the sequences generated from it.
//!
//! That memory has two parts. The prompt's pieces are *pinned* in the prefix index, which counts each piece
//! once however many requests use it. All the rest is *private*: output tokens, the unused end of the last
//! block, and a hybrid model's windows and states.

use super::growth::GrowthForecast;
use super::reserve::OutputReserve;
use super::spec::BackendSpec;

/// One prompt of a request, as it stands on one backend.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Footprint {
    pub prompt_tokens: u64,
    /// The start of the prompt that other running requests had pinned when this one was admitted.
    pub shared_tokens: u64,
    /// The sequences generated from the prompt.
    pub n: u32,
}

impl Footprint {
    /// The KV tokens of the pieces that this prompt is the first to pin.
    pub fn newly_pinned(&self, spec: &BackendSpec) -> u64 {
        spec.pinned_cost(self.prompt_tokens.saturating_sub(self.shared_tokens))
    }

    /// The private KV tokens once each sequence has `output` tokens.
    pub fn private(&self, spec: &BackendSpec, output: u64) -> u64 {
        let (prompt, limit) = (self.prompt_tokens, spec.sequence_limit());
        let total =
            spec.cost.sequences(prompt.min(limit), output.min(limit.saturating_sub(prompt)), self.n.into());
        if !spec.shares_prefixes {
            return total;
        }
        // The index takes all of the shared start to be shared, but the engine shares only its whole blocks.
        let last_partial_block =
            spec.pinned_cost(self.shared_tokens) - spec.cost.saved_by_sharing(self.shared_tokens);
        (total + last_partial_block).saturating_sub(spec.pinned_cost(prompt))
    }

    /// The tokens that a decode step reads for these sequences, once each has `output` tokens.
    pub fn context_tokens(&self, output: u64) -> u64 {
        (self.prompt_tokens + output) * u64::from(self.n)
    }

    /// How this memory may change from here on, given `output` tokens in each sequence so far.
    pub fn growth(&self, spec: &BackendSpec, output: u64, reserve: &OutputReserve) -> GrowthForecast {
        let private = self.private(spec, output);
        let max_growth = self.private(spec, output + u64::from(reserve.max_tokens)) - private;
        let Some(survival) = &reserve.survival else { return GrowthForecast::certain(max_growth) };
        let growth_per_step = u64::from(self.n) * spec.cost.next_token(self.prompt_tokens + output);
        let growth_after = |steps: u32| match steps.saturating_add(reserve.unseen_tokens) {
            steps if steps < reserve.max_tokens => max_growth.min(growth_per_step * u64::from(steps)),
            _ => max_growth,
        };
        GrowthForecast::new(survival, private + self.newly_pinned(spec), growth_after)
    }
}
