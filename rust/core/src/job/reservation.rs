//! The values that a request holds while it waits and while it runs.
//!
//! They report through a mailbox and never take the scheduler's lock, so they can be dropped anywhere,
//! inside the scheduler too.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;

use crate::Time;
use crate::ids::{BackendId, ResponseId, TicketId};

/// A stream reports its first event, and then this often.
const EVENTS_A_NOTE: u32 = 8;

/// What a reply said about itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: Option<u32>,
    pub cached_tokens: Option<u32>,
    pub output_tokens: Option<u32>,
}

/// How a backend let a request down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It said that it is full.
    Busy,
    /// It put an error in the middle of its reply.
    Error,
    /// The connection broke, though the engine may still be at work.
    Broken,
    /// It has generated nothing, for any client, for too long.
    Stalled,
}

/// Why a request went where it did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PlacementReason {
    /// The backend had more of its prompt than some other.
    Prefix,
    #[default]
    Load,
    Session,
    StoredResponse,
    RoundRobin,
    OnlyBackend,
}

/// What the scheduler expected of a request on its backend.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placement {
    pub reason: PlacementReason,
    /// By estimate: all its prompts, and the part of them that is cached.
    pub prompt_tokens: u64,
    pub matched_tokens: u64,
    /// The position of the longest prompt, and its tokens by estimate.
    pub longest_prompt: usize,
    pub longest_prompt_tokens: u64,
    pub context: Option<u64>,
    /// The most tokens that a sequence may generate, if anything limits them.
    pub output_limit: Option<u64>,
    pub first_token_seconds: f64,
    pub step_seconds: f64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum FlightEnd {
    /// The engine never had it, or turned it away.
    Unserved,
    /// The client left. The engine takes a while to notice.
    Abandoned,
    Failed(Fault),
    Finished {
        at: Time,
        usage: Usage,
    },
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StreamProgress {
    pub events: u32,
    /// Mean bytes of generated text in an event, or 0 if unknown.
    pub event_text: f32,
}

#[derive(Debug)]
pub(crate) enum FlightEvent {
    Left { ticket: TicketId },
    Progress { backend: usize, flight: usize, at: Time, progress: StreamProgress },
    Ended { backend: usize, flight: usize, end: FlightEnd, progress: StreamProgress },
    Stored { response: ResponseId, backend: BackendId, tokens: u32 },
}

/// Bounded by the requests that are open, since each post wakes the driver to empty it.
pub(crate) struct EventQueue {
    notes: Mutex<Vec<FlightEvent>>,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl EventQueue {
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { notes: Mutex::default(), wake: Box::new(wake) })
    }

    fn post(&self, note: FlightEvent) {
        self.notes.lock().push(note);
        (self.wake)();
    }

    pub fn swap(&self, empty: &mut Vec<FlightEvent>) {
        std::mem::swap(&mut *self.notes.lock(), empty);
    }
}

/// A place in the queue.
#[must_use = "dropping a ticket takes its request out of the queue"]
pub struct Ticket {
    pub(crate) id: TicketId,
    pub(crate) mailbox: Option<Arc<EventQueue>>,
}

impl Ticket {
    pub fn id(&self) -> TicketId {
        self.id
    }

    /// Its decision has come, so there is nothing left to withdraw.
    pub fn settle(mut self) {
        self.mailbox = None;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(mailbox) = &self.mailbox {
            mailbox.post(FlightEvent::Left { ticket: self.id });
        }
    }
}

/// A request's share of a backend. Keep it until the reply's last byte.
#[must_use = "dropping a reservation refunds its tokens"]
pub struct Reservation {
    pub backend: BackendId,
    /// The backend's slot, which no other backend takes while this lives.
    pub(crate) slot: usize,
    pub placement: Placement,
    /// The scheduler would like the engine's count of this prompt, for `Scheduler::calibrate`.
    pub wants_count: bool,
    pub(crate) flight: usize,
    pub(crate) mailbox: Arc<EventQueue>,
    pub(crate) end: FlightEnd,
    pub(crate) progress: StreamProgress,
}

impl Reservation {
    /// From here on the engine may be working on it.
    pub fn mark_sent(&mut self) {
        self.end = FlightEnd::Abandoned;
    }

    /// The stream has now had `events` in all, with a mean of `event_text` bytes of text in each.
    pub fn report_progress(&mut self, at: Time, events: u32, event_text: f32) {
        let before = std::mem::replace(&mut self.progress, StreamProgress { events, event_text }).events;
        if events.div_ceil(EVENTS_A_NOTE) > before.div_ceil(EVENTS_A_NOTE) {
            let (backend, flight, progress) = (self.slot, self.flight, self.progress);
            self.mailbox.post(FlightEvent::Progress { backend, flight, at, progress });
        }
    }

    /// The backend stores this reply under `response`, with `tokens` of conversation so far.
    pub fn report_stored(&self, response: ResponseId, tokens: u32) {
        self.mailbox.post(FlightEvent::Stored { response, backend: self.backend, tokens });
    }

    pub fn finish(mut self, at: Time, usage: Usage) {
        self.end = FlightEnd::Finished { at, usage };
    }

    pub fn fail(mut self, fault: Fault) {
        self.end = FlightEnd::Failed(fault);
    }

    /// The engine found fault with the request, or could not be reached.
    pub fn unserved(mut self) {
        self.end = FlightEnd::Unserved;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let Self { slot: backend, flight, end, progress, .. } = *self;
        self.mailbox.post(FlightEvent::Ended { backend, flight, end, progress });
    }
}
