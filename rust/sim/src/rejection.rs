//! The errors with which an engine answers a request that it will not run.

/// Why an engine refused a submission. Counts are in tokens.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("no model or adapter is named {0:?}")]
    UnknownModel(String),
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error("the prompt has {prompt} tokens, and at most {limit} are accepted")]
    PromptTooLong { prompt: u32, limit: u32 },
    #[error("a prompt of {prompt} tokens and an output of {max_tokens} exceed the context of {context}")]
    OutputTooLong { prompt: u32, max_tokens: u32, context: u32 },
    #[error("the queue is full")]
    QueueFull,
}
