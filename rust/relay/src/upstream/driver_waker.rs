//! A waker for a hyper connection that is driven by the task that reads its body.
//!
//! The connection and the body wake each other for every chunk. If both had the task's own waker, each event
//! would run the whole task a second time, and each poll of the body would also poll a connection that has
//! nothing to do. This waker records whether the connection needs a poll, and wakes the task only if that
//! is waiting for it.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use parking_lot::Mutex;

enum State {
    NeedsPoll,
    /// With the task to wake, if that is waiting.
    Idle(Option<Waker>),
}

struct Shared(Mutex<State>);

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let before = std::mem::replace(&mut *self.0.lock(), State::NeedsPoll);
        if let State::Idle(Some(task)) = before {
            task.wake();
        }
    }
}

pub(super) struct DriverWaker {
    shared: Arc<Shared>,
    waker: Waker,
}

impl DriverWaker {
    /// It starts as woken, so that the connection gets its first poll.
    pub fn new() -> Self {
        let shared = Arc::new(Shared(Mutex::new(State::NeedsPoll)));
        Self { waker: shared.clone().into(), shared }
    }

    /// If the connection needs a poll, returns the context to poll it with. If not, `task` is woken when it
    /// does.
    pub fn take_wakeup(&self, task: &Waker) -> Option<Context<'_>> {
        match &mut *self.shared.0.lock() {
            state @ State::NeedsPoll => {
                *state = State::Idle(None);
                return Some(Context::from_waker(&self.waker));
            }
            State::Idle(Some(waiting)) => waiting.clone_from(task),
            State::Idle(none) => *none = Some(task.clone()),
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_task_that_is_waiting_is_woken() {
        // A second `DriverWaker` stands for the task, since it records its wakeups.
        let (driver, task) = (DriverWaker::new(), DriverWaker::new());
        let task_waker = task.take_wakeup(Waker::noop()).unwrap().waker().clone();
        let task_was_woken = || task.take_wakeup(Waker::noop()).is_some();

        driver.take_wakeup(&task_waker).unwrap().waker().wake_by_ref();
        assert!(!task_was_woken());
        let connection_waker = driver.take_wakeup(&task_waker).unwrap().waker().clone();
        assert!(driver.take_wakeup(&task_waker).is_none() && !task_was_woken());
        connection_waker.wake();
        assert!(task_was_woken() && driver.take_wakeup(&task_waker).is_some());
    }
}
