//! What the scheduler knows of one backend. Each part keeps its own invariant, and [`Backend`] joins them.

mod feedback;
mod flight;
mod health;
mod ledger;
mod pacer;
mod prefill_queue;
mod state;
mod timing;

pub use feedback::EngineLoad;
pub(crate) use flight::{ExpectedHit, NewFlight};
pub(crate) use ledger::Demand;
pub(crate) use pacer::Pacer;
pub(crate) use state::Backend;
