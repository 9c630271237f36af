//! The figures that an engine publishes as metrics.

/// One reading of an engine's metrics. The last four fields are counters, and the others gauges.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stats {
    pub running: u32,
    pub waiting: u32,
    pub waiting_tokens: u64,
    /// KV tokens in the blocks that running sequences use.
    pub used_tokens: u32,
    /// KV tokens in cached blocks that no sequence uses. They count as free.
    pub evictable_tokens: u32,
    /// `used_tokens` as a fraction of the usable KV cache.
    pub kv_usage: f64,
    pub preemptions: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub generated_tokens: u64,
}
