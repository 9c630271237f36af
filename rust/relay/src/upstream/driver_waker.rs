//! A waker for a future that its own consumer drives.
//!
//! hyper's connection and its body wake each other for every chunk. Given the task's waker, each event would
//! run the whole task a second time, and each look at the body would poll a connection that has no news.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use parking_lot::Mutex;

enum State {
    Rung,
    /// With the task to wake, if it has gone to sleep.
    Quiet(Option<Waker>),
}

struct Shared(Mutex<State>);

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let before = std::mem::replace(&mut *self.0.lock(), State::Rung);
        if let State::Quiet(Some(task)) = before {
            task.wake();
        }
    }
}

pub(crate) struct Bell {
    shared: Arc<Shared>,
    waker: Waker,
}

impl Bell {
    /// It starts rung, so that the future gets its first poll.
    pub fn new() -> Self {
        let shared = Arc::new(Shared(Mutex::new(State::Rung)));
        Self { waker: shared.clone().into(), shared }
    }

    /// If it has rung, the context to poll the future with. If not, `task` is woken when it does.
    pub fn answer(&self, task: &Waker) -> Option<Context<'_>> {
        match &mut *self.shared.0.lock() {
            state @ State::Rung => {
                *state = State::Quiet(None);
                return Some(Context::from_waker(&self.waker));
            }
            State::Quiet(Some(asleep)) => asleep.clone_from(task),
            State::Quiet(none) => *none = Some(task.clone()),
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_task_that_has_gone_to_sleep_is_woken() {
        // A second bell stands for the task.
        let (bell, task) = (Bell::new(), Bell::new());
        let waker = task.answer(Waker::noop()).unwrap().waker().clone();
        let was_woken = || task.answer(Waker::noop()).is_some();

        bell.answer(&waker).unwrap().waker().wake_by_ref();
        assert!(!was_woken());
        let future = bell.answer(&waker).unwrap().waker().clone();
        assert!(bell.answer(&waker).is_none() && !was_woken());
        future.wake();
        assert!(was_woken() && bell.answer(&waker).is_some());
    }
}
