//! The figures that an engine publishes as metrics.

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
