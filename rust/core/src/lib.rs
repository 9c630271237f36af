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
mod ids;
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
mod time;

pub use config::{Admission, Config, Mechanism, Policy, Priority, TtftTargets};
pub use cost::CostModel;
pub use engine_load::EngineLoad;
pub use ids::{BackendId, ResponseId, SessionId, TenantId, TicketId, stable_hash};
pub use index::{Chain, Index, Match, Pin};
pub use job::{EngineCount, Job, Refusal};
pub use request::{Feature, MAX_DEPTH, MAX_PROMPTS, Prompt, ReadError, Request, Route, read_request};
pub use reservation::{Fault, Placement, PlacementReason, Reservation, Ticket, Usage};
pub use scheduler::{Decision, Scheduler, Submitted};
pub use share::lease::LEASE_TTL_SECONDS;
pub use share::{ExchangeReply, ExchangeRequest};
pub use snapshot::{BackendSnapshot, Snapshot};
pub use spec::BackendSpec;
pub use time::Time;
