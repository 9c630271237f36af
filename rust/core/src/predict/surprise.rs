//! Tells a real change of speed from a single odd timing.

/// A timing is a surprise if it is more than this factor from what was predicted.
const SURPRISING_RATIO: f64 = 2.0;
/// This many surprises in a row, in the same direction, mean that the prediction is what is wrong.
const SURPRISES_TO_BELIEVE: u32 = 3;

pub(super) enum Judgement {
    Ordinary,
    /// The timing may be of a pause, a preemption or a cache hit that the gateway could not see.
    Outlier,
    /// The speed has changed, by at least this factor.
    Change(f64),
}

/// The latest run of surprising timings of one kind.
#[derive(Debug, Default)]
pub(super) struct SurpriseRun {
    length: u32,
    /// Measured over predicted time, in the least surprising of them.
    mildest_ratio: f64,
}

impl SurpriseRun {
    /// `ratio` is a measured time over the time that was predicted for it.
    pub fn judge(&mut self, ratio: f64) -> Judgement {
        if (1.0 / SURPRISING_RATIO..=SURPRISING_RATIO).contains(&ratio) {
            self.length = 0;
            return Judgement::Ordinary;
        }
        let is_slower = ratio > 1.0;
        if self.length == 0 || is_slower != (self.mildest_ratio > 1.0) {
            *self = Self { length: 0, mildest_ratio: ratio };
        }
        self.length += 1;
        self.mildest_ratio =
            if is_slower { self.mildest_ratio.min(ratio) } else { self.mildest_ratio.max(ratio) };
        if self.length < SURPRISES_TO_BELIEVE {
            return Judgement::Outlier;
        }
        self.length = 0;
        Judgement::Change(self.mildest_ratio)
    }
}
