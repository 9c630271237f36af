//! The [`Scheduler`], and one module for each thing that it does.

mod admit;
mod dispatch;
mod intake;
mod interface;
mod progress;
mod refuse;
mod sharing;
mod snapshot;
mod state;

pub use dispatch::Decision;
pub use intake::Submitted;
pub use interface::Scheduler;
pub use snapshot::{BackendSnapshot, Snapshot};
