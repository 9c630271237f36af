//! One simulated engine, stepped on the virtual clock.

use std::time::Duration;

use kvgate_sim::text::Token;
use kvgate_sim::{
    ChatStreamShape, ConfigError, Engine, EngineKind, Progress, Rejection, SimConfig, Submission,
};

use crate::router::{BackendFacts, RequestId, Scrape};
use crate::workload::{Intent, Request};

/// A replica, or one data-parallel rank of it.
pub(super) struct Backend {
    engine: Engine,
    pub shape: ChatStreamShape,
    /// When the current step ends; `None` while idle.
    pub step_end: Option<Duration>,
    /// What the current step will have produced by then.
    progress: Vec<Progress>,
}

impl Backend {
    pub fn new(config: &SimConfig, usage_in_streams: bool) -> Result<Self, ConfigError> {
        Ok(Self {
            engine: Engine::new(config.clone())?,
            shape: ChatStreamShape::new(config, usage_in_streams),
            step_end: None,
            progress: Vec::new(),
        })
    }

    pub fn facts(&self) -> BackendFacts {
        let config = self.engine.config();
        BackendFacts {
            engine: config.engine,
            kv_tokens: config.kv_capacity_tokens(),
            block_size: config.block_size,
            context: config.context(),
            max_running: (config.engine == EngineKind::Sglang).then_some(config.max_running),
            models: std::iter::once(&config.model).chain(&config.adapters).cloned().collect(),
        }
    }

    pub fn scrape(&self) -> Scrape {
        let stats = self.engine.stats();
        Scrape {
            running: stats.running,
            waiting: stats.waiting,
            kv_usage: stats.kv_usage,
            preemptions: stats.preemptions,
            generated_tokens: stats.generated_tokens,
            timings: stats.timings,
        }
    }

    /// The error is the HTTP status that the server would give.
    pub fn submit(
        &mut self,
        id: RequestId,
        request: &Request,
        model: &str,
        prompt: &[Token],
    ) -> Result<(), u16> {
        if request.client.intent == Intent::Invalid {
            return Err(400);
        }
        let (reply, max_tokens) = request.output();
        let submitted = self.engine.config().adapter_for(model).and_then(|adapter| {
            let max_tokens = Some(max_tokens);
            self.engine.submit(&Submission {
                id,
                prompt,
                adapter,
                cache_salt: "",
                max_tokens,
                reply,
                ignore_eos: false,
            })
        });
        submitted.map_err(|rejection| match rejection {
            Rejection::QueueFull => 503,
            Rejection::UnknownModel(_) if self.engine.config().engine == EngineKind::Vllm => 404,
            _ => 400,
        })
    }

    pub fn abort(&mut self, id: RequestId) {
        self.engine.abort(id);
    }

    pub fn pause(&mut self, length: Duration) {
        self.engine.pause(length);
    }

    /// Unless it is in the middle of a step, passes the last step's progress to `send` and starts the next.
    pub fn advance(&mut self, now: Duration, send: impl FnMut(Progress)) {
        if self.step_end.is_none_or(|end| end <= now) {
            self.progress.drain(..).for_each(send);
            self.step_end = self.engine.step(&mut self.progress).map(|duration| now + duration);
        }
    }
}
