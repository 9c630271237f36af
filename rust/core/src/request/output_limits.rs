//! The fields that bound a request's output, which each API spells in its own way.

use jiter::Peek;

use super::json::{JsonWalker, Result};
use super::summary::Route;

/// vLLM's limit on `n`. It also keeps sums of tokens far from overflow.
const MAX_N: u32 = 16_384;
/// SGLang's `max_new_tokens` for a `/generate` request that names none.
const GENERATE_DEFAULT_MAX_TOKENS: u32 = 128;

#[derive(Default)]
pub(super) struct OutputLimits {
    n: Option<u32>,
    max_completion_tokens: Option<u32>,
    max_output_tokens: Option<u32>,
    max_tokens: Option<u32>,
    max_new_tokens: Option<u32>,
    n_predict: Option<u32>,
    min_tokens: Option<u32>,
    ignore_eos: bool,
}

impl OutputLimits {
    /// Reads the value if `key` is one of these fields, and skips it if not.
    pub fn read_or_skip(&mut self, json: &mut JsonWalker, key: &[u8], peek: Peek) -> Result {
        match key {
            b"ignore_eos" => self.ignore_eos = json.is_true(peek)?,
            b"n" => self.n = json.count(peek)?,
            b"max_completion_tokens" => self.max_completion_tokens = json.count(peek)?,
            b"max_output_tokens" => self.max_output_tokens = json.count(peek)?,
            b"max_tokens" => self.max_tokens = json.count(peek)?,
            b"max_new_tokens" => self.max_new_tokens = json.count(peek)?,
            b"n_predict" => self.n_predict = json.count(peek)?,
            b"min_tokens" | b"min_new_tokens" => self.min_tokens = json.count(peek)?,
            _ => json.skip(peek)?,
        }
        Ok(())
    }

    pub fn n(&self) -> u32 {
        self.n.unwrap_or(1).clamp(1, MAX_N)
    }

    /// The route's own spelling wins, since an engine may well ignore the others.
    pub fn max_tokens(&self, route: Route) -> Option<u32> {
        let own_spelling = match route {
            Route::Chat => self.max_completion_tokens.or(self.max_tokens),
            Route::Responses => self.max_output_tokens,
            Route::Generate => self.max_new_tokens,
            _ => self.max_tokens,
        };
        own_spelling
            .or(self.max_completion_tokens)
            .or(self.max_output_tokens)
            .or(self.max_tokens)
            .or(self.max_new_tokens)
            .or(self.n_predict)
            .or((route == Route::Generate).then_some(GENERATE_DEFAULT_MAX_TOKENS))
    }

    pub fn min_tokens(&self) -> u32 {
        if self.ignore_eos { u32::MAX } else { self.min_tokens.unwrap_or(0) }
    }
}
