//! Whether a backend may be given requests.
//!
//! Two things decide that. The backend is reported to be up or down: down by a failed probe, a drain or the
//! relay's failure to connect, and up only by `router/kvgate/_control/replica.py`. And the outcomes of its
//! requests drive outlier ejection with slow start, as in Envoy: a backend whose requests keep failing is
//! taken out of service for a time, then tried with one request at a time, and then brought back gradually.

use crate::time::Time;

/// Failures with no success between them. A client's error and a full engine count as neither.
const CONSECUTIVE_FAILURES_TO_EJECT: u32 = 5;
/// Each further ejection lasts twice as long as the one before, up to the maximum.
const FIRST_EJECTION_SECONDS: f64 = 2.0;
const MAX_EJECTION_SECONDS: f64 = 64.0;
/// How long a backend gets no request after answering that it is full. Such an answer comes at once, so the
/// backend would otherwise look idle and attract every request.
const BUSY_PAUSE_SECONDS: f64 = 0.1;
/// In slow start a backend may run this many sequences at first, and twice as many with each second.
const SLOW_START_SEQUENCES: f64 = 2.0;
const SLOW_START_SECONDS: f64 = 10.0;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Stage {
    #[default]
    InService,
    Ejected {
        until: Time,
    },
    /// After an ejection, the backend gets one request at a time until one succeeds.
    OnTrial,
    SlowStart {
        since: Time,
    },
}

#[derive(Debug, Default)]
pub(crate) struct Health {
    /// Set while the backend is reported to be down.
    down_since: Option<Time>,
    stage: Stage,
    consecutive_failures: u32,
    /// Since the backend last got through a slow start.
    ejections: i32,
    busy_until: Time,
    /// When the engine was last seen to generate, for any client.
    progressed_at: Option<Time>,
}

impl Health {
    /// Reported to be up, and not ejected.
    pub fn is_healthy(&self) -> bool {
        self.down_since.is_none() && !self.is_ejected()
    }

    pub fn is_ejected(&self) -> bool {
        matches!(self.stage, Stage::Ejected { .. })
    }

    /// 0 for a backend that is up.
    pub fn seconds_down(&self, now: Time) -> f64 {
        self.down_since.map_or(0.0, |since| now - since)
    }

    pub fn seconds_since_progress(&self, now: Time) -> Option<f64> {
        self.progressed_at.map(|at| now - at)
    }

    /// Whether a healthy backend may be given a request beside the `running_sequences` that it has.
    pub fn allows_another(&self, running_sequences: u32, now: Time) -> bool {
        let stage_allows = match self.stage {
            Stage::OnTrial => running_sequences == 0,
            Stage::SlowStart { since } => {
                f64::from(running_sequences) < SLOW_START_SEQUENCES * (now - since).exp2()
            }
            Stage::InService | Stage::Ejected { .. } => true,
        };
        stage_allows && now >= self.busy_until
    }

    pub fn set_reported_up(&mut self, is_up: bool, now: Time) {
        if !is_up {
            self.down_since.get_or_insert(now);
        } else if self.down_since.take().is_some() && !self.is_ejected() {
            self.stage = Stage::SlowStart { since: now };
        }
    }

    /// Clears the record, since a new engine process is not to blame for the old one's failures.
    pub(super) fn note_process_gone(&mut self, now: Time) {
        self.stage = Stage::SlowStart { since: now };
        self.consecutive_failures = 0;
        self.ejections = 0;
    }

    /// Ends an ejection or a slow start whose time is up.
    pub(super) fn tick(&mut self, now: Time) {
        match self.stage {
            Stage::Ejected { until } if now >= until => self.stage = Stage::OnTrial,
            Stage::SlowStart { since } if now >= since + SLOW_START_SECONDS => {
                self.stage = Stage::InService;
                self.ejections = 0;
            }
            _ => {}
        }
    }

    /// The engine's metrics show that it is generating, perhaps only for other clients.
    pub(super) fn record_progress(&mut self, now: Time) {
        self.progressed_at = Some(now);
    }

    /// One of this gateway's requests got tokens, or a whole reply.
    pub fn record_success(&mut self, now: Time) {
        self.record_progress(now);
        self.consecutive_failures = 0;
        if self.stage == Stage::OnTrial {
            self.stage = Stage::SlowStart { since: now };
        }
    }

    pub fn record_busy(&mut self, now: Time) {
        self.busy_until = now + BUSY_PAUSE_SECONDS;
    }

    /// Returns whether the backend should now be ejected. The fleet decides whether it can be spared.
    #[must_use]
    pub fn record_failure(&mut self) -> bool {
        self.consecutive_failures = self.consecutive_failures.saturating_add(1);
        self.consecutive_failures >= CONSECUTIVE_FAILURES_TO_EJECT || self.stage == Stage::OnTrial
    }

    pub fn eject(&mut self, now: Time) {
        if !self.is_ejected() {
            let seconds = (FIRST_EJECTION_SECONDS * 2f64.powi(self.ejections)).min(MAX_EJECTION_SECONDS);
            self.stage = Stage::Ejected { until: now + seconds };
            self.consecutive_failures = 0;
            self.ejections = self.ejections.saturating_add(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ejects the backend, and returns the whole seconds until it is on trial.
    fn ejection_seconds(health: &mut Health, now: &mut Time) -> u32 {
        health.eject(*now);
        let start = *now;
        while health.is_ejected() {
            *now += 1.0;
            health.tick(*now);
        }
        (*now - start) as u32
    }

    #[test]
    fn only_five_failures_with_no_success_between_call_for_an_ejection() {
        let mut health = Health::default();
        assert_eq!([(); 4].map(|()| health.record_failure()), [false; 4]);
        health.record_success(Time::START);
        assert_eq!([(); 5].map(|()| health.record_failure()), [false, false, false, false, true]);
    }

    #[test]
    fn each_failed_trial_doubles_the_ejection_until_a_slow_start_has_been_completed() {
        let (mut health, mut now) = (Health::default(), Time::START);
        let seconds = [(); 7].map(|()| {
            let seconds = ejection_seconds(&mut health, &mut now);
            assert!(health.allows_another(0, now) && !health.allows_another(1, now));
            assert!(health.record_failure());
            seconds
        });
        assert_eq!(seconds, [2, 4, 8, 16, 32, 64, 64]);

        health.record_success(now);
        now += SLOW_START_SECONDS;
        health.tick(now);
        assert_eq!(ejection_seconds(&mut health, &mut now), 2);
    }
}
