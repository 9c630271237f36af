//! The scheduler's only owner, and the task that drives it. Nothing here knows HTTP.

mod dispatcher;
mod submission;
mod waiting;

pub use dispatcher::Dispatcher;
pub(crate) use submission::{Admitted, Submission};
