//! What a call gets back when it submits a job. `B` is the dispatcher's handle to a backend.

use kvgate_core::{Refusal, Reservation, Ticket};
use tokio::sync::oneshot;

pub(crate) enum Submission<B> {
    /// The job was admitted or refused at once.
    Decided(Result<Admitted<B>, Refusal>),
    Queued(QueuedJob<B>),
    /// A prompt is too near a limit to go by its estimate. Have `backend` count it, put the count in the
    /// job, and submit the job again.
    CountFirst {
        backend: B,
        prompt_index: usize,
    },
}

/// A job's backend, and its charge on that backend's ledger.
pub(crate) struct Admitted<B> {
    pub backend: B,
    pub reservation: Reservation,
}

/// A job that waits in the queue. Dropping this takes it out.
pub(crate) struct QueuedJob<B> {
    pub(super) ticket: Ticket,
    pub(super) decision: oneshot::Receiver<Result<Admitted<B>, Refusal>>,
}

impl<B> QueuedJob<B> {
    pub async fn decision(self) -> Result<Admitted<B>, Refusal> {
        // The sender is dropped without a decision only if the dispatcher itself is.
        let decision = self.decision.await.unwrap_or(Err(Refusal::NoBackend));
        self.ticket.settle();
        decision
    }
}
