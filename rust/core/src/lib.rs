//! Request reading, prefix index, KV ledger, queue and placement, with no I/O and no clock.
//!
//! A driver calls [`read_request`] on a body, hands the result to [`Scheduler::submit`], and calls
//! [`Scheduler::step`] after each submission, whenever the scheduler's waker fires, and at
//! [`Scheduler::next_step`]. Each admitted request comes back as a [`Reservation`].

mod backend;
mod config;
mod cost;
mod engine_load;
mod estimate;
mod fit;
mod fleet;
mod gates;
mod health;
mod index;
mod job;
mod lengths;
mod outlook;
mod placement;
mod queue;
mod rate;
mod request;
mod reservation;
mod reserve;
mod round;
mod scheduler;
mod share;
mod snapshot;
mod spec;
mod speed;

pub use config::{Admission, Config, Mechanism, Policy, Priority, TtftTargets};
pub use cost::CostModel;
pub use engine_load::EngineLoad;
pub use index::{Chain, Index, Match, Pin};
pub use job::{EngineCount, Job, Refusal};
pub use request::{Feature, MAX_DEPTH, MAX_PROMPTS, Prompt, ReadError, Request, Route, read_request};
pub use reservation::{Fault, Placement, PlacementReason, Reservation, Ticket, Usage};
pub use scheduler::{Decision, Scheduler, Submitted};
pub use share::{ExchangeReply, ExchangeRequest};
pub use snapshot::{BackendSnapshot, Snapshot};
pub use spec::BackendSpec;

/// Seconds on the driver's monotonic clock.
pub type Time = f64;

/// Names something that a client or an operator chose, in the same way in every process.
pub fn key(name: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(name)
}
