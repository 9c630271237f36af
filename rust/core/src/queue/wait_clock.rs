//! Divides each job's wait among its causes, at a cost that does not grow with the queue.
//!
//! A pass over the queue looks only at the first few jobs. Each of those is given a cause of its own, until
//! the next pass. All the others are waiting for whatever holds the first job of their pool, so the pool has
//! one clock for that, and a job only notes the clock's reading when it begins to follow it.

use crate::job::{WaitCause, WaitTimes};
use crate::time::Time;

/// The seconds for which a pool's first job has been held for each cause, since the pool's queue was empty.
pub(super) struct PoolClock {
    cause: WaitCause,
    since: Time,
    earlier: WaitTimes,
}

impl PoolClock {
    /// The pass that follows each submission replaces this cause before any time has gone by.
    pub fn new(now: Time) -> Self {
        Self { cause: WaitCause::Memory, since: now, earlier: WaitTimes::default() }
    }

    pub fn cause(&self) -> WaitCause {
        self.cause
    }

    pub fn set_cause(&mut self, now: Time, cause: WaitCause) {
        if cause != self.cause {
            *self = Self { cause, since: now, earlier: self.read(now) };
        }
    }

    fn read(&self, now: Time) -> WaitTimes {
        let mut times = self.earlier;
        times[self.cause] += now - self.since;
        times
    }
}

enum Following {
    Pool { first_reading: WaitTimes },
    Own { cause: WaitCause, since: Time },
}

/// One job's wait so far.
pub(super) struct JobClock {
    earlier: WaitTimes,
    following: Following,
}

impl JobClock {
    pub fn new(now: Time, pool: &PoolClock) -> Self {
        Self { earlier: WaitTimes::default(), following: Following::Pool { first_reading: pool.read(now) } }
    }

    pub fn own_cause(&self) -> Option<WaitCause> {
        match self.following {
            Following::Own { cause, .. } => Some(cause),
            Following::Pool { .. } => None,
        }
    }

    pub fn read(&self, now: Time, pool: &PoolClock) -> WaitTimes {
        let mut times = self.earlier;
        match self.following {
            Following::Pool { first_reading } => times += pool.read(now) - first_reading,
            Following::Own { cause, since } => times[cause] += now - since,
        }
        times
    }

    /// With `None`, the job follows its pool's clock from here on.
    pub fn set_cause(&mut self, now: Time, pool: &PoolClock, cause: Option<WaitCause>) {
        self.earlier = self.read(now, pool);
        self.following = match cause {
            Some(cause) => Following::Own { cause, since: now },
            None => Following::Pool { first_reading: pool.read(now) },
        };
    }
}
