//! What the gateway needs to know of a request. The body itself is forwarded untouched.

mod pieces;
mod read;
#[cfg(test)]
mod tests;

pub use pieces::{FEATURES, Feature, Prompt};
pub use read::{MAX_DEPTH, MAX_PROMPTS, ReadError, read_request};

/// The inference APIs. Each names its prompt and its output limit in its own way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Route {
    #[default]
    Completions,
    Chat,
    Responses,
    Messages,
    Embeddings,
    Rerank,
    /// SGLang's own.
    Generate,
    /// One that the operator has listed. Whatever looks like a prompt in it is counted as one.
    Other,
}

impl Route {
    pub fn generates(self) -> bool {
        !matches!(self, Self::Embeddings | Self::Rerank)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub route: Route,
    pub model: Option<String>,
    pub stream: bool,
    /// Sequences generated from each prompt; at least 1.
    pub n: u32,
    pub max_tokens: Option<u32>,
    /// Output that the client forces with `min_tokens` or `ignore_eos`.
    pub min_tokens: u32,
    /// The engine is asked to keep only this many prompt tokens; `u32::MAX` is as many as fit.
    pub truncate: Option<u32>,
    pub previous_response: Option<String>,
    /// Never empty: a request without a prompt has one empty one.
    pub prompts: Vec<Prompt>,
}

impl Request {
    /// The sequence slots that it takes. A batch of embeddings is done in a step or two and holds none
    /// afterwards, so it counts once.
    pub fn sequences(&self) -> u32 {
        if self.route.generates() { self.n.saturating_mul(self.prompts.len() as u32) } else { 1 }
    }

    /// Whether the engine's `usage.prompt_tokens` is the length of exactly the text that was read.
    pub fn calibrates(&self) -> bool {
        self.prompts.len() == 1 && self.truncate.is_none() && self.previous_response.is_none()
    }
}
