//! Recognises an engine's rejection of a prompt and an output limit that together exceed its context.
//!
//! Engines differ on whether they reject such a request or cut its output short. So the gateway never refuses
//! one itself: it sends it, and looks into a 400.

use std::sync::Arc;

use kvgate_core::{EngineCount, Job, Placement, Request};

use super::attempt::Attempt;
use super::services::Services;
use crate::api::{edit, openai};
use crate::error::Error;
use crate::turns::Requester;
use crate::upstream::Message;

/// A request whose longest prompt fits the backend's context, but not together with its output limit.
pub(super) struct Overflow {
    prompt_index: usize,
    prompt_tokens: u32,
    output_limit: u32,
    context_tokens: u64,
}

impl Overflow {
    /// Checks an attempt that was answered with 400: the engine's message must speak of its context, and the
    /// prompt's exact length must bear that out. The reply is left whole, so that it can still be passed on.
    pub async fn find(
        attempt: &mut Attempt,
        placement: &Placement,
        job: &Job,
        message: &Message,
        services: &Services,
    ) -> Option<Self> {
        let request = &job.request;
        let (context_tokens, output_limit) = (placement.context?, request.max_tokens?);
        if !openai::mentions_overflow(attempt.peek(services).await) || request.truncate.is_some() {
            return None;
        }
        let prompt_index = placement.longest_prompt;
        let estimate_is_exact =
            request.prompts[prompt_index].is_exact() && request.previous_response.is_none();
        let prompt_tokens = match job.engine_count {
            EngineCount::Exact { prompt, tokens } if prompt == prompt_index => tokens,
            _ if estimate_is_exact => placement.longest_prompt_tokens as u32,
            _ => services.token_counter.count(attempt.backend(), message, job, prompt_index).await?,
        };
        let prompt = u64::from(prompt_tokens);
        let overflows = prompt < context_tokens && prompt + u64::from(output_limit) >= context_tokens;
        overflows.then_some(Self { prompt_index, prompt_tokens, output_limit, context_tokens })
    }

    /// The largest output limit that may work: what the context leaves, and less than the one rejected.
    pub fn largest_output(&self) -> u64 {
        let left_in_context = self.context_tokens - u64::from(self.prompt_tokens);
        left_in_context.min(u64::from(self.output_limit).saturating_sub(1))
    }

    pub fn error(&self) -> Error {
        Error::context_overflow(
            self.prompt_tokens,
            self.output_limit,
            self.context_tokens,
            self.largest_output(),
        )
    }

    /// Gives the job and its message the lowered output limit, and the job its prompt's exact length. Returns
    /// `None` if the body has no limit to lower.
    pub async fn fit(&self, job: &mut Job, message: &mut Message, services: &Services) -> Option<()> {
        let (tokens, body, request) = (self.largest_output(), message.body.clone(), job.request.clone());
        let lower_limit = move || {
            let body = edit::with_output_limit(&body, tokens)?;
            let mut request = Request { max_tokens: Some(tokens as u32), ..Request::clone(&request) };
            // The edit may have moved the prompts within the body.
            request.prompts.iter_mut().for_each(|prompt| prompt.span = None);
            Some((body, Arc::new(request)))
        };
        (message.body, job.request) =
            services.workers.run(Requester::of(job), message.body.len(), lower_limit).await?;
        job.engine_count = EngineCount::Exact { prompt: self.prompt_index, tokens: self.prompt_tokens };
        Some(())
    }
}
