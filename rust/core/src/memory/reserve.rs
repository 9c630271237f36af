//! The output to hold room for.

use crate::config::{Admission, Config, Mechanism};
use crate::memory::growth::{HORIZONS, Survival};
use crate::memory::spec::BackendSpec;
use crate::predict::output_length::OutputLengths;
use crate::request::Request;

/// The reserve for a request with no output limit. It rolls forward as tokens stream.
const OPEN_RESERVE: u32 = 1024;
/// Predictive admission looks no further ahead than this many tokens.
const FURTHEST: u32 = HORIZONS[HORIZONS.len() - 1];

/// The further output of each sequence of a request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OutputReserve {
    pub most: u32,
    /// How much of that it may have produced already, unseen.
    pub unseen: u32,
    /// `None` if all of `most` is held from the start.
    pub survival: Option<Survival>,
}

/// What is known of a request that has produced `so_far`, whichever backend it is on.
#[derive(Clone, Copy)]
pub(crate) struct OutputForecast<'a> {
    request: &'a Request,
    so_far: u32,
    survival: Option<Survival>,
}

impl<'a> OutputForecast<'a> {
    pub fn new(config: &Config, lengths: Option<&OutputLengths>, request: &'a Request, so_far: u32) -> Self {
        let survival = (config.admission != Admission::Strict).then(|| {
            let lengths = lengths.filter(|_| config.uses(Mechanism::LearnedLengths));
            lengths.map_or([1.0; HORIZONS.len()], |lengths| lengths.survival(so_far, request.min_tokens))
        });
        Self { request, so_far, survival }
    }

    /// `progress_lag_tokens` is from `Backend::progress_lag_tokens`. Without one, the request is not counted on to end at its limit.
    pub fn reserve(&self, spec: &BackendSpec, progress_lag_tokens: Option<u32>) -> OutputReserve {
        let left = spec.max_tokens(self.request).map(|limit| limit.saturating_sub(self.so_far));
        let most = left.unwrap_or(u64::from(OPEN_RESERVE).min(spec.sequence_limit() / 4) as u32);
        let Some(mut survival) = self.survival else {
            return OutputReserve { most, unseen: 0, survival: None };
        };
        // A reply that shows nothing may be well behind or ahead of where the time puts it.
        let doubt = progress_lag_tokens.map(|progress_lag_tokens| {
            if self.request.stream {
                progress_lag_tokens
            } else {
                progress_lag_tokens.saturating_add(self.so_far / 2)
            }
        });
        if let Some((left, doubt)) = left.filter(|&left| left > 0).zip(doubt) {
            let left = left.saturating_add(doubt);
            for (chance, &before) in survival[1..].iter_mut().zip(&HORIZONS) {
                *chance *= f32::from(left > before);
            }
        }
        OutputReserve { most: most.min(FURTHEST), unseen: doubt.unwrap_or(most), survival: Some(survival) }
    }
}

impl OutputReserve {
    pub fn expected(&self) -> u32 {
        let Some(survival) = self.survival else { return self.most };
        let ends = HORIZONS.map(|ahead| ahead.min(self.most));
        let widths = ends.iter().zip([0].iter().chain(&ends)).map(|(end, start)| (end - start) as f32);
        widths.zip(survival).map(|(width, chance)| width * chance).sum::<f32>() as u32
    }
}
