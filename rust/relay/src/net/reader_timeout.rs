//! Gives up on a client that has stopped reading.

use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::Sleep;

/// Times one blockage after another.
pub(crate) struct Stall {
    limit: Duration,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Stall {
    pub fn new(seconds: f64) -> Self {
        Self { limit: Duration::from_secs_f64(seconds), timer: None }
    }

    /// Whether it has now been blocked for too long. If not, the task is woken when it will have been.
    pub fn is_over(&mut self, cx: &mut Context, blocked: bool) -> bool {
        if !blocked {
            self.timer = None;
            return false;
        }
        self.timer
            .get_or_insert_with(|| Box::pin(tokio::time::sleep(self.limit)))
            .as_mut()
            .poll(cx)
            .is_ready()
    }
}
