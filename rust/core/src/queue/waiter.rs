//! One waiting job.

use crate::config::Priority;
use crate::ids::{AdapterId, BackendId, PoolId, TenantId};
use crate::job::{Job, Price, StoredResponse};
use crate::time::Time;

/// A lane is the part of the queue for one priority, tenant and pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LaneId {
    pub priority: Priority,
    pub tenant: TenantId,
    pub pool: PoolId,
}

/// A job in the queue, with what was worked out when it was submitted.
pub(crate) struct Waiter {
    pub job: Job,
    pub price: Price,
    pub lane: LaneId,
    /// What its lane is sorted by: its arrival, put later for a long prefill under a TTFT target.
    pub effective_arrival: Time,
    /// When it is refused if it has not been admitted.
    pub deadline: Time,
    pub target: Option<TtftTarget>,
    /// The stored response that it continues.
    pub continues: Option<StoredResponse>,
    pub adapter: Option<AdapterId>,
    /// The backend that is being emptied for it.
    pub claim: Option<BackendId>,
}

/// The time to first token that a job is held to.
#[derive(Clone, Copy)]
pub(crate) struct TtftTarget {
    pub seconds: f64,
    /// The job's prefill alone would take most of the target, so only its wait in the queue is counted.
    pub wait_only: bool,
}
