//! Recognises an engine's refusal of a prompt and an output limit that together exceed its context.
//!
//! Engines differ on whether they refuse that or cut the output short, so the engine is always asked first.

use std::sync::Arc;

use kvgate_core::{EngineCount, Job, Placement};

use crate::error::Error;
use crate::gateway::Gateway;
use crate::proxy::prepare::Reply;
use crate::upstream::client::{Message, Upstream};

/// What vLLM and SGLang say of it, in any version.
const PHRASES: [&str; 4] = ["context length", "max_model_len", "max_total_tokens", "is too large"];

pub(crate) struct Overflow {
    /// The position of the prompt, and its tokens.
    prompt: (usize, u32),
    output: u32,
    context: u64,
}

impl Overflow {
    /// `reply` is a 400. It is left whole.
    pub async fn find(
        gateway: &Gateway,
        upstream: &Upstream,
        message: &Message,
        job: &Job,
        placement: &Placement,
        reply: &mut Reply,
    ) -> Option<Self> {
        let (context, output, (position, estimate)) = (
            placement.context?,
            job.request.max_tokens?,
            (placement.longest_prompt, placement.longest_prompt_tokens),
        );
        let said = String::from_utf8_lossy(reply.body_mut().peek().await);
        if job.request.truncate.is_some() || !PHRASES.iter().any(|phrase| said.contains(phrase)) {
            return None;
        }
        let tokens = match job.engine_count {
            EngineCount::Exact { prompt, tokens } if prompt == position => tokens,
            _ if job.request.prompts[position].is_exact() && job.request.previous_response.is_none() => {
                estimate as u32
            }
            _ => gateway.count(upstream, message, &job.request, position).await?,
        };
        let overflows = u64::from(tokens) < context && u64::from(tokens) + u64::from(output) >= context;
        overflows.then_some(Self { prompt: (position, tokens), output, context })
    }

    /// The largest output limit that would work.
    pub fn room(&self) -> u64 {
        (self.context - u64::from(self.prompt.1)).min(u64::from(self.output).saturating_sub(1))
    }

    pub fn error(&self) -> Error {
        Error::context_overflow(self.prompt.1, self.output, self.context, self.room())
    }

    /// Tells the scheduler that the request now has this output limit.
    pub fn apply(&self, job: &mut Job, output: u64) {
        Arc::make_mut(&mut job.request).max_tokens = Some(output as u32);
        job.engine_count = EngineCount::Exact { prompt: self.prompt.0, tokens: self.prompt.1 };
    }
}
