//! A request on its way through the scheduler: what the caller submits, and what the caller gets back.

mod description;
mod events;
mod price;
mod refusal;
mod reservation;
mod ticket;
mod wait;

pub use description::{EngineCount, Job};
pub(crate) use events::{EventQueue, FlightEnd, FlightEvent, StoredResponse, StreamProgress};
pub use events::{Fault, Usage};
pub(crate) use price::Price;
pub use refusal::Refusal;
pub use reservation::{Placement, PlacementReason, Reservation};
pub use ticket::Ticket;
pub use wait::{WaitCause, WaitTimes};
