//! The backends that one pass over the queue keeps for jobs which it has had to hold.

use foldhash::HashMap;

use crate::config::Priority;
use crate::ids::BackendIndex;
use crate::job::WaitCause;

#[derive(Clone, Copy)]
struct Keeper {
    priority: Priority,
    /// Later jobs of the same priority are kept out too.
    is_claim: bool,
    cause: WaitCause,
}

/// Jobs come up by priority, so the first job that keeps a backend has the highest priority of any that do.
#[derive(Default)]
pub(super) struct SetAside(HashMap<BackendIndex, Keeper>);

impl SetAside {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Keeps jobs below `priority` off a backend that a held job could use.
    pub fn keep_from_lower_priorities(
        &mut self,
        backend: BackendIndex,
        priority: Priority,
        cause: WaitCause,
    ) {
        self.0.entry(backend).or_insert(Keeper { priority, is_claim: false, cause });
    }

    /// Keeps all later jobs off a backend.
    pub fn claim(&mut self, backend: BackendIndex, priority: Priority, cause: WaitCause) {
        self.0.insert(backend, Keeper { priority, is_claim: true, cause });
    }

    /// If a job of `priority` may not use the backend, what the job ahead of it is waiting for.
    pub fn obstacle(&self, backend: BackendIndex, priority: Priority) -> Option<WaitCause> {
        let keeper = self.0.get(&backend)?;
        (keeper.is_claim || keeper.priority < priority).then_some(keeper.cause)
    }
}
