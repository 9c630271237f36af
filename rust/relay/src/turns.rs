//! Limits how much of one kind of work runs at once, so that nobody's backlog of it delays anybody else.

use std::sync::Arc;

use foldhash::HashMap;
use kvgate_core::{Job, Priority, TenantId};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Whose request some work or memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Requester {
    pub priority: Priority,
    pub tenant: TenantId,
}

impl Requester {
    pub fn of(job: &Job) -> Self {
        Self { priority: job.priority, tenant: job.tenant }
    }
}

/// Each priority has turns of its own, so it never waits for a lower one. Within a priority, a tenant first
/// waits for one of its own turns, of which it has fewer. So one tenant cannot take all of the priority's,
/// and has only a few places in the line for them, however many requests it sends.
pub(crate) struct Turns {
    per_tenant: usize,
    per_priority: usize,
    by_priority: Mutex<HashMap<Priority, Arc<Semaphore>>>,
    by_tenant: Arc<TenantTurns>,
}

/// Only the requesters that have a turn or wait for one are in it.
type TenantTurns = Mutex<HashMap<Requester, InUse>>;

struct InUse {
    turns: Arc<Semaphore>,
    users: usize,
}

/// The turn ends when this is dropped.
pub(crate) struct Turn {
    _permits: [OwnedSemaphorePermit; 2],
    _user: User,
}

/// Keeps a requester in [`TenantTurns`].
struct User {
    requester: Requester,
    by_tenant: Arc<TenantTurns>,
}

impl Turns {
    pub fn new(per_tenant: usize, per_priority: usize) -> Self {
        Self { per_tenant, per_priority, by_priority: Mutex::default(), by_tenant: Arc::default() }
    }

    pub async fn take(&self, requester: Requester) -> Turn {
        let (user, own_turns) = self.join(requester);
        let own_permit = acquire(own_turns).await;
        let shared_permit = acquire(self.turns_of(requester.priority)).await;
        Turn { _permits: [own_permit, shared_permit], _user: user }
    }

    fn join(&self, requester: Requester) -> (User, Arc<Semaphore>) {
        let mut by_tenant = self.by_tenant.lock();
        let unused = || InUse { turns: Arc::new(Semaphore::new(self.per_tenant)), users: 0 };
        let in_use = by_tenant.entry(requester).or_insert_with(unused);
        in_use.users += 1;
        (User { requester, by_tenant: self.by_tenant.clone() }, in_use.turns.clone())
    }

    fn turns_of(&self, priority: Priority) -> Arc<Semaphore> {
        let mut by_priority = self.by_priority.lock();
        by_priority.entry(priority).or_insert_with(|| Arc::new(Semaphore::new(self.per_priority))).clone()
    }
}

async fn acquire(turns: Arc<Semaphore>) -> OwnedSemaphorePermit {
    turns.acquire_owned().await.expect("the semaphore is never closed")
}

impl Drop for User {
    fn drop(&mut self) {
        let mut by_tenant = self.by_tenant.lock();
        let in_use = by_tenant.get_mut(&self.requester).expect("a requester stays while it has a user");
        in_use.users -= 1;
        if in_use.users == 0 {
            by_tenant.remove(&self.requester);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    async fn try_take(turns: &Turns, priority: Priority, tenant: &str) -> Option<Turn> {
        let requester = Requester { priority, tenant: TenantId::named(tenant.as_bytes()) };
        tokio::time::timeout(Duration::from_secs(1), turns.take(requester)).await.ok()
    }

    #[tokio::test(start_paused = true)]
    async fn no_tenant_takes_every_turn_and_no_priority_waits_for_a_lower_one() {
        let turns = Turns::new(1, 2);
        let first = try_take(&turns, Priority::Low, "a").await.unwrap();
        assert!(try_take(&turns, Priority::Low, "a").await.is_none());
        let second = try_take(&turns, Priority::Low, "b").await.unwrap();
        assert!(try_take(&turns, Priority::Low, "c").await.is_none());
        assert!(try_take(&turns, Priority::High, "a").await.is_some());
        drop(first);
        assert!(try_take(&turns, Priority::Low, "c").await.is_some());
        drop(second);
        assert!(turns.by_tenant.lock().is_empty());
    }
}
