//! Start-time fair queueing between tenants (Goyal, Vin and Cheng, 1996), counted in tokens of work.
//!
//! Each tenant has a virtual time: the work that it has been given, divided by its share. Within a priority,
//! the tenant with the lowest virtual time is served next.

use foldhash::HashMap;
use strum::EnumCount;

use super::waiter::LaneId;
use crate::config::Priority;
use crate::ids::TenantId;

/// The accounts of tenants that have nothing waiting are dropped once there are about this many of them.
const MAX_IDLE_ACCOUNTS: usize = 1024;

/// The most by which one job moves the clock on, in tokens. Tenants that are waiting do not move with it, so
/// after one huge job every newcomer would otherwise start far behind them.
const MAX_CLOCK_STEP: u64 = 2048;

#[derive(Default)]
struct Account {
    virtual_time: u64,
    waiting_jobs: usize,
}

/// The virtual time of each tenant, at each priority.
#[derive(Default)]
pub(super) struct TenantAccounts {
    accounts: HashMap<(Priority, TenantId), Account>,
    /// For each priority, the virtual time from which a tenant that begins to wait starts, so that being idle
    /// earns no credit.
    clocks: [u64; Priority::COUNT],
    waiting_tenants: [u64; Priority::COUNT],
}

impl TenantAccounts {
    pub fn virtual_time(&self, lane: LaneId) -> u64 {
        self.accounts.get(&(lane.priority, lane.tenant)).map_or(0, |account| account.virtual_time)
    }

    pub fn job_entered(&mut self, lane: LaneId) {
        let account = self.accounts.entry((lane.priority, lane.tenant)).or_default();
        if account.waiting_jobs == 0 {
            account.virtual_time = account.virtual_time.max(self.clocks[lane.priority as usize]);
            self.waiting_tenants[lane.priority as usize] += 1;
        }
        account.waiting_jobs += 1;
    }

    /// `open_lanes` is how many lanes the queue still has.
    pub fn job_left(&mut self, lane: LaneId, open_lanes: usize) {
        if let Some(account) = self.accounts.get_mut(&(lane.priority, lane.tenant)) {
            account.waiting_jobs -= 1;
            self.waiting_tenants[lane.priority as usize] -= u64::from(account.waiting_jobs == 0);
        }
        if self.accounts.len() > 2 * open_lanes + MAX_IDLE_ACCOUNTS {
            self.accounts.retain(|_, account| account.waiting_jobs > 0);
        }
    }

    /// Advances the tenant's virtual time by `work`, which has been divided by its share already.
    pub fn charge(&mut self, lane: LaneId, work: u64) {
        if let Some(account) = self.accounts.get_mut(&(lane.priority, lane.tenant)) {
            let clock = &mut self.clocks[lane.priority as usize];
            // The clock moves with the work, as if one more tenant had had its part of it. If it only
            // followed the jobs' start times, a run of first-time tenants would hold it still, and starve all
            // others.
            let part = work.div_ceil(self.waiting_tenants[lane.priority as usize] + 1).min(MAX_CLOCK_STEP);
            *clock = account.virtual_time.max(clock.saturating_add(part));
            account.virtual_time = account.virtual_time.saturating_add(work);
        }
    }

    /// Replaces an earlier charge by the work that the job really took. A refund never takes a tenant back
    /// past the clock, since that would be credit for a time when it kept no one waiting.
    pub fn settle(&mut self, lane: LaneId, charged: u64, actual: u64) {
        if let Some(account) = self.accounts.get_mut(&(lane.priority, lane.tenant)) {
            let floor = account.virtual_time.min(self.clocks[lane.priority as usize]);
            account.virtual_time =
                account.virtual_time.saturating_add(actual).saturating_sub(charged).max(floor);
        }
    }
}
