//! Whether a backend is fit for requests, from its probes and from how its requests go.

use crate::Time;

/// Failures with no success between. A client's error and a full queue count as neither.
const FAILURES_TO_EJECT: u32 = 5;
/// Seconds out of service: at first, and at most. Each failed trial doubles them.
const EJECTION: (f64, f64) = (2.0, 64.0);
/// An engine that says it is full answers at once, and so would look idle and attract every request.
const BUSY_PAUSE: f64 = 0.1;
/// A backend that has come back may run this many sequences, and twice as many with each second.
const EASED_START: f64 = 2.0;
const EASED_SECONDS: f64 = 10.0;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Standing {
    #[default]
    Good,
    Ejected {
        until: Time,
    },
    /// It gets one request at a time, until one goes well.
    OnTrial,
    Easing {
        since: Time,
    },
}

#[derive(Debug, Default)]
pub(crate) struct Health {
    /// The control plane's word.
    down_since: Option<Time>,
    standing: Standing,
    failures: u32,
    /// Since it last stood well.
    ejections: i32,
    busy_until: Time,
    /// When it was last seen to generate, for any client.
    pub progress_at: Option<Time>,
}

impl Health {
    pub fn is_good(&self) -> bool {
        self.down_since.is_none() && !self.is_ejected()
    }

    pub fn down_for(&self, now: Time) -> f64 {
        self.down_since.map_or(0.0, |since| now - since)
    }

    pub fn is_ejected(&self) -> bool {
        matches!(self.standing, Standing::Ejected { .. })
    }

    /// Whether it may be given a request beside the `sequences` that it has.
    pub fn allows(&self, sequences: u32, now: Time) -> bool {
        now >= self.busy_until
            && match self.standing {
                Standing::OnTrial => sequences == 0,
                Standing::Easing { since } => f64::from(sequences) < EASED_START * (now - since).exp2(),
                _ => true,
            }
    }

    pub fn set_up(&mut self, up: bool, now: Time) {
        if !up {
            self.down_since.get_or_insert(now);
        } else if self.down_since.take().is_some() && !self.is_ejected() {
            self.standing = Standing::Easing { since: now };
        }
    }

    /// A new process is not to blame for the old one.
    pub fn restarted(&mut self, now: Time) {
        (self.standing, self.failures, self.ejections) = (Standing::Easing { since: now }, 0, 0);
    }

    pub fn tick(&mut self, now: Time) {
        match self.standing {
            Standing::Ejected { until } if now >= until => self.standing = Standing::OnTrial,
            Standing::Easing { since } if now >= since + EASED_SECONDS => {
                (self.standing, self.ejections) = (Standing::Good, 0);
            }
            _ => {}
        }
    }

    pub fn succeeded(&mut self, now: Time) {
        (self.failures, self.progress_at) = (0, Some(now));
        if self.standing == Standing::OnTrial {
            self.standing = Standing::Easing { since: now };
        }
    }

    pub fn busy(&mut self, now: Time) {
        self.busy_until = now + BUSY_PAUSE;
    }

    /// Returns whether it now deserves to be ejected.
    pub fn failed(&mut self) -> bool {
        self.failures = self.failures.saturating_add(1);
        self.failures >= FAILURES_TO_EJECT || self.standing == Standing::OnTrial
    }

    pub fn eject(&mut self, now: Time) {
        if !self.is_ejected() {
            let seconds = (EJECTION.0 * 2f64.powi(self.ejections)).min(EJECTION.1);
            (self.standing, self.failures) = (Standing::Ejected { until: now + seconds }, 0);
            self.ejections = self.ejections.saturating_add(1);
        }
    }
}
