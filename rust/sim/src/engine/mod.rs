//! One data-parallel rank: a scheduler and its KV pool, with no clock and no I/O.

mod adapters;
mod kv_cache;
mod sequence;
mod sglang;
mod vllm;

use std::collections::VecDeque;
use std::time::Duration;

use self::adapters::AdapterSlots;
use self::kv_cache::KvCache;
use self::sequence::Sequence;
use crate::fault::Batch;
use crate::text::{Reply, Token};
use crate::{ConfigError, EngineKind, SimConfig};

/// Real engines queue without limit by default. This one answers as if its queue were full.
const MAX_WAITING: usize = 100_000;

/// One sequence to generate.
#[derive(Clone, Copy, Debug)]
pub struct Submission<'a> {
    /// The caller's name for it, unique among unfinished submissions.
    pub id: u64,
    pub prompt: &'a [Token],
    /// From [`SimConfig::adapter_for`].
    pub adapter: Option<usize>,
    pub cache_salt: &'a str,
    /// `None` leaves the rest of the context. Zero only prefills, as for an embedding.
    pub max_tokens: Option<u32>,
    pub reply: Reply,
    /// Runs to the limit, whatever the reply's length.
    pub ignore_eos: bool,
}

/// Why an engine turned a submission away.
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

/// Why a sequence ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The reply reached its natural end.
    Stop,
    /// The output limit or the context cut it short.
    Length,
}

/// What a sequence has to show after a step: one streamed event's worth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub id: u64,
    /// Output tokens so far.
    pub generated: u32,
    /// Prompt tokens that came from the prefix cache.
    pub cached: u32,
    /// How often it has been preempted or retracted.
    pub preemptions: u32,
    pub finish: Option<Finish>,
}

/// What an engine's metrics show. The last four only ever rise.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stats {
    pub running: u32,
    pub waiting: u32,
    pub waiting_tokens: u64,
    /// Held by running sequences. Cached blocks that nobody holds count as free.
    pub used_tokens: u32,
    pub evictable_tokens: u32,
    /// `used_tokens` as a share of the usable pool.
    pub kv_usage: f64,
    pub preemptions: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub generated_tokens: u64,
}

/// Call [`Engine::step`], let its duration pass, deliver what it reported, and repeat. Jobs may be submitted
/// or aborted between any two calls.
pub struct Engine {
    config: SimConfig,
    kv_cache: KvCache,
    adapters: AdapterSlots,
    /// In order of admission.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
    /// SGLang's guess at how much of their output limits the running sequences will use.
    new_token_ratio: f64,
    totals: Stats,
    last_batch: Batch,
}

impl Engine {
    /// One rank of the replica that `config` describes.
    pub fn new(config: SimConfig) -> Result<Self, ConfigError> {
        config.validate()?;
        Ok(Self {
            kv_cache: KvCache::new(config.usable_blocks()),
            adapters: AdapterSlots::new(config.adapter_slots),
            running: Vec::new(),
            waiting: VecDeque::new(),
            new_token_ratio: sglang::INITIAL_RATIO,
            totals: Stats::default(),
            last_batch: Batch::default(),
            config,
        })
    }

    pub fn config(&self) -> &SimConfig {
        &self.config
    }

    /// Sequences that are running or waiting.
    pub fn unfinished(&self) -> usize {
        self.running.len() + self.waiting.len()
    }

    /// Queues a submission for the next step.
    pub fn submit(&mut self, submission: &Submission<'_>) -> Result<(), Rejection> {
        let max_tokens = self.output_limit(submission)?;
        let queued = match self.config.engine {
            EngineKind::Vllm => self.unfinished(),
            EngineKind::Sglang => self.waiting.len(),
        };
        if queued >= self.config.max_queued.map_or(MAX_WAITING, |limit| limit as usize) {
            return Err(Rejection::QueueFull);
        }
        self.waiting.push_back(Sequence::new(submission, max_tokens, self.config.block_size));
        Ok(())
    }

    /// Drops a submission and frees its blocks. An unknown or finished one is ignored.
    pub fn abort(&mut self, id: u64) {
        if let Some(index) = self.running.iter().position(|sequence| sequence.id == id) {
            self.running[index].publish(&mut self.kv_cache, false);
            self.evict(index);
        } else if let Some(index) = self.waiting.iter().position(|sequence| sequence.id == id) {
            self.waiting.remove(index);
        }
    }

    /// Runs one step and returns how long it takes, or `None` if there is nothing to do. What clients get to
    /// see at the end of that time is appended to `progress`.
    pub fn step(&mut self, progress: &mut Vec<Progress>) -> Option<Duration> {
        if self.unfinished() == 0 {
            self.new_token_ratio = sglang::INITIAL_RATIO;
            return None;
        }
        match self.config.engine {
            EngineKind::Vllm => vllm::schedule(self),
            EngineKind::Sglang => sglang::schedule(self),
        }
        Some(self.run_batch(progress))
    }

    pub(crate) fn last_batch(&self) -> Batch {
        self.last_batch
    }

    pub fn stats(&self) -> Stats {
        let used_blocks = self.config.usable_blocks() - self.kv_cache.free();
        Stats {
            running: self.running.len() as u32,
            waiting: self.waiting.len() as u32,
            waiting_tokens: self.waiting.iter().map(|sequence| u64::from(sequence.len())).sum(),
            used_tokens: used_blocks * self.config.block_size,
            evictable_tokens: self.kv_cache.evictable() * self.config.block_size,
            kv_usage: f64::from(used_blocks) / f64::from(self.config.usable_blocks()),
            ..self.totals
        }
    }

    /// Applies the engine's rules on overflow: vLLM shortens the output silently where SGLang refuses.
    fn output_limit(&self, submission: &Submission<'_>) -> Result<u32, Rejection> {
        let (context, limit) = (self.config.context(), self.config.max_prompt());
        let prompt = u32::try_from(submission.prompt.len()).unwrap_or(u32::MAX);
        if prompt == 0 {
            return Err(Rejection::EmptyPrompt);
        }
        if prompt > limit {
            return Err(Rejection::PromptTooLong { prompt, limit });
        }
        let left = context - prompt;
        let max_tokens = submission.max_tokens.unwrap_or(left);
        let (accepted, granted) = match self.config.engine {
            EngineKind::Vllm => (context, left),
            EngineKind::Sglang => {
                let page = self.config.block_size;
                let taken = prompt.next_multiple_of(page) + page + 1;
                (left, self.config.kv_capacity_tokens().saturating_sub(taken).max(1))
            }
        };
        if max_tokens > accepted {
            return Err(Rejection::OutputTooLong { prompt, max_tokens, context });
        }
        Ok(max_tokens.min(granted))
    }

    /// The first waiting sequence at or after `from` that has both a sequence slot and an adapter slot.
    fn next_candidate(&self, from: usize) -> Option<usize> {
        if self.running.len() >= self.config.max_running as usize {
            return None;
        }
        (from..self.waiting.len()).find(|&index| self.adapters.has_room_for(self.waiting[index].adapter))
    }

    /// Starts the waiting sequence that was just looked up and found to fit. Returns the tokens scheduled.
    fn admit(&mut self, index: usize, token_budget: u32) -> u32 {
        let mut sequence = self.waiting.remove(index).expect("the candidate is waiting");
        sequence.claim_hit(&mut self.kv_cache);
        if sequence.cached.is_none() {
            sequence.cached = Some(sequence.computed);
            self.totals.prompt_tokens += u64::from(sequence.prompt);
            self.totals.cached_tokens += u64::from(sequence.computed);
        }
        let tokens = sequence.uncomputed().min(token_budget);
        let fits = sequence.schedule(tokens, &mut self.kv_cache);
        debug_assert!(fits, "the scheduler checked the whole prompt");
        self.adapters.acquire(sequence.adapter);
        self.running.push(sequence);
        tokens
    }

    fn evict(&mut self, index: usize) -> Sequence {
        let mut sequence = self.running.remove(index);
        sequence.release(&mut self.kv_cache);
        self.adapters.release(sequence.adapter);
        sequence
    }

    #[must_use = "a preempted sequence has to be queued again"]
    fn preempt(&mut self, index: usize) -> Sequence {
        self.totals.preemptions += 1;
        self.running[index].preemptions += 1;
        self.evict(index)
    }

    /// Computes what was scheduled, and prices it.
    fn run_batch(&mut self, progress: &mut Vec<Progress>) -> Duration {
        let Self { config, kv_cache, adapters, running, totals, last_batch, .. } = self;
        *last_batch = Batch::default();
        let mut micros = 1e3 * (config.step_ms + config.adapter_load_ms * f64::from(adapters.take_loads()));
        running.retain_mut(|sequence| {
            let tokens = std::mem::take(&mut sequence.scheduled);
            if tokens == 0 {
                return true;
            }
            sequence.computed += tokens;
            micros += if sequence.decoding {
                last_batch.decoding += 1;
                config.sequence_us + config.context_us * f64::from(sequence.computed)
            } else {
                last_batch.prefill_tokens += tokens;
                config.prefill_us * f64::from(tokens)
            };
            if sequence.uncomputed() > 0 {
                return true;
            }

            let before = sequence.generated;
            let finish = sequence.generate();
            let generated = sequence.generated;
            totals.generated_tokens += u64::from(generated - before);
            if finish.is_some() || before % config.tokens_per_event == 0 {
                let (cached, preemptions) = (sequence.cached.unwrap_or(0), sequence.preemptions);
                progress.push(Progress { id: sequence.id, generated, cached, preemptions, finish });
            }
            if finish.is_some() {
                sequence.publish(kv_cache, true);
                sequence.release(kv_cache);
                adapters.release(sequence.adapter);
            }
            finish.is_none()
        });
        Duration::from_nanos((micros * 1e3).round() as u64)
    }
}
