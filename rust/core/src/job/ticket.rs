//! What the caller has while its job waits.

use std::sync::Arc;

use super::events::{EventQueue, FlightEvent};
use crate::ids::TicketId;

/// A job's place in the queue.
#[must_use = "dropping a ticket takes its request out of the queue"]
pub struct Ticket {
    id: TicketId,
    /// `None` once the ticket has been settled.
    events: Option<Arc<EventQueue>>,
}

impl Ticket {
    pub(crate) fn new(id: TicketId, events: Arc<EventQueue>) -> Self {
        Self { id, events: Some(events) }
    }

    /// The id under which the job's [`Decision`](crate::Decision) will come.
    pub fn id(&self) -> TicketId {
        self.id
    }

    /// Gives the ticket up once its decision has come, without waking the scheduler for nothing.
    pub fn settle(mut self) {
        self.events = None;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(events) = &self.events {
            events.post(FlightEvent::LeftQueue(self.id));
        }
    }
}
