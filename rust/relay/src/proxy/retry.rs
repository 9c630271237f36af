//! When a failed request may try another backend.

use kvgate_core::Time;
use parking_lot::Mutex;

/// The budget gains this much for each request and for each second, starts at this, and holds at most this.
const A_REQUEST: f64 = 0.2;
const A_SECOND: f64 = 10.0;
const START: f64 = 100.0;
const MOST: f64 = 1000.0;

/// How an attempt failed, before the client had a byte.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Setback {
    /// The backend never had the request.
    Unreached,
    /// It said that it is full.
    Busy,
    /// It answered with an error of its own, which this request may have caused.
    Error,
    /// It went away with the request in hand, which this request may have caused.
    Broken,
}

/// Keeps retries from multiplying the load on a fleet that is failing as a whole.
pub(crate) struct Budget(Mutex<(f64, Time)>);

impl Default for Budget {
    fn default() -> Self {
        Self(Mutex::new((START, Time::START)))
    }
}

impl Budget {
    pub fn earn(&self) {
        let (balance, _) = &mut *self.0.lock();
        *balance = (*balance + A_REQUEST).min(MOST);
    }

    /// A replica that dies takes hundreds of requests down at once, and each must get its one retry. So
    /// only what a live engine has refused is paid for.
    pub fn spend(&self, setback: Setback, now: Time) -> bool {
        if matches!(setback, Setback::Unreached | Setback::Broken) {
            return true;
        }
        let (balance, at) = &mut *self.0.lock();
        *balance = balance.max((*balance + A_SECOND * (now - std::mem::replace(at, now))).min(START));
        let allowed = *balance >= 1.0;
        *balance -= f64::from(allowed);
        allowed
    }
}

/// One request's failures.
#[derive(Default)]
pub(crate) struct Strikes(u32);

impl Strikes {
    /// Whether it may go on. One that may be crashing engines gets to two of them, and one that only finds
    /// them full to three. Those that cannot be reached take themselves out of service.
    pub fn add(&mut self, setback: Setback) -> bool {
        self.0 += match setback {
            Setback::Unreached => 1,
            Setback::Busy => 8,
            Setback::Error | Setback::Broken => 12,
        };
        self.0 < 24
    }
}
