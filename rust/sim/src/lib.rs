//! A simulated vLLM or SGLang replica.
//!
//! [`Engine`] is the scheduler and its paged KV cache, with no clock and no I/O: a replay steps it on a
//! virtual clock. [`serve`] puts it behind the engine's HTTP dialect on the real clock. [`text`] holds the
//! tokenizer, the chat template and the marker with which a prompt chooses the length of its reply.
//!
//! The simulator is what the gateway's ledger is tested against, so the two share no code.

mod config;
mod engine;
mod fault;
mod http;
pub mod text;

pub use config::{ConfigError, DeltaKind, EngineKind, SimConfig};
pub use engine::{Engine, Finish, Progress, Rejection, Stats, Submission};
pub use fault::Fault;
pub use http::{ChatStreamShape, ServeError, Server, serve};
