//! Request reading, prefix index, KV ledger, queue and placement, with no I/O and no clock.
//!
//! A driver calls [`read_request`] on a body, hands the result to [`Scheduler::submit`], and calls
//! [`Scheduler::step`] after each submission, whenever the scheduler's waker fires, and at
//! [`Scheduler::next_step`]. Each admitted request comes back as a [`Reservation`].

mod backend;
mod config;
mod fleet;
mod ids;
mod job;
mod math;
mod memory;
mod placement;
mod predict;
mod prefix;
mod queue;
mod request;
mod scheduler;
mod siblings;
mod time;

pub use backend::feedback::EngineLoad;
pub use config::{Admission, Config, Mechanism, Policy, Priority, TtftTargets};
pub use ids::{BackendId, ResponseId, SessionId, TenantId, TicketId, stable_hash};
pub use job::description::{EngineCount, Job, Refusal};
pub use job::reservation::{Fault, Placement, PlacementReason, Reservation, Ticket, Usage};
pub use memory::cost::CostModel;
pub use memory::spec::BackendSpec;
pub use prefix::index::{PieceChain, Pin, PrefixIndex, PrefixMatch};
pub use request::{Feature, MAX_DEPTH, MAX_PROMPTS, Prompt, ReadError, Request, Route, read_request};
pub use scheduler::snapshot::{BackendSnapshot, Snapshot};
pub use scheduler::{Decision, Scheduler, Submitted};
pub use siblings::lease::LEASE_TTL_SECONDS;
pub use siblings::{ExchangeReply, ExchangeRequest};
pub use time::Time;
