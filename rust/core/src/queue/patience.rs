//! Learns how long clients wait before they give up.
//!
//! Under lasting overload, a queue in order of arrival serves each job just before its client's timeout. The
//! client leaves in the middle of the reply, and no one is served at all. So once clients are seen to give
//! up, jobs that have used much of that patience are *deferred*: they stay in the queue, but newer jobs go
//! first. A job whose client is still there after all others would have left gets its place back.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::ops::Range;

use lru::LruCache;

use super::waiter::{LaneId, QueueStay};
use crate::ids::{PoolId, TenantId};
use crate::time::Time;

const MAX_RECORDS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const REMEMBERED_DEPARTURES: usize = 32;
const MIN_DEPARTURES: usize = 3;
/// A job is deferred once it has used this fraction of the shortest patience seen. The rest is left for its
/// reply.
const DEFER_AT_FRACTION: f64 = 0.15;
/// It gets its place back once it has waited this multiple of the longest patience seen.
const RESTORE_AT_MULTIPLE: f64 = 1.25;
/// What was learned lapses when no client has given up for this multiple of the longest patience.
const LAPSE_AT_MULTIPLE: f64 = 2.0;
/// A client that leaves during its reply has given up on the queue only if this fraction of its time was
/// spent there. Otherwise it has probably just read enough.
const MIN_QUEUED_FRACTION: f64 = 0.25;
/// A client that gets its whole reply after waiting this fraction of the typical patience speaks against it.
const LONG_WAIT_FRACTION: f64 = 0.5;
/// Nothing is deferred unless this fraction of the clients that wait long give up. A few cancel in any
/// workload.
const MIN_GIVING_UP_FRACTION: f64 = 0.25;
/// How far one client moves that fraction.
const GIVING_UP_GAIN: f64 = 0.05;
/// A tenant with at most this many jobs in a lane may never give evidence of its own, so it goes by its
/// pool's.
const MAX_JOBS_TO_GO_BY_POOL: usize = 4;
/// On other tenants' evidence alone, a job is deferred until at most this multiple of the shortest patience.
const MAX_POOL_RESTORE_MULTIPLE: f64 = 4.0;

struct Record {
    /// The ages, in seconds, at which the latest clients gave up.
    departure_ages: VecDeque<f64>,
    last_departure: Time,
    /// Of the recent clients that waited long.
    giving_up_fraction: f64,
}

impl Record {
    fn longest_patience(&self) -> f64 {
        self.departure_ages.iter().copied().fold(0.0, f64::max)
    }

    fn has_lapsed(&self, now: Time) -> bool {
        now - self.last_departure > LAPSE_AT_MULTIPLE * self.longest_patience()
    }

    fn deferred_ages(&self, now: Time) -> Option<Range<f64>> {
        let is_evident = self.departure_ages.len() >= MIN_DEPARTURES
            && self.giving_up_fraction >= MIN_GIVING_UP_FRACTION
            && !self.has_lapsed(now);
        let shortest = self.departure_ages.iter().copied().fold(f64::INFINITY, f64::min);
        is_evident.then(|| DEFER_AT_FRACTION * shortest..RESTORE_AT_MULTIPLE * self.longest_patience())
    }
}

/// One record for each tenant of each pool, and one with no tenant for the whole pool.
pub(super) struct Patience(LruCache<(PoolId, Option<TenantId>), Record>);

impl Patience {
    pub fn new() -> Self {
        Self(LruCache::sparse(MAX_RECORDS))
    }

    /// Learns that a client left at `now`, while its job was in the queue.
    pub fn left_queue(&mut self, now: Time, lane: LaneId, arrived: Time) {
        for tenant in [None, Some(lane.tenant)] {
            let new =
                || Record { departure_ages: VecDeque::new(), last_departure: now, giving_up_fraction: 0.0 };
            let record = self.0.get_or_insert_mut((lane.pool, tenant), new);
            if record.has_lapsed(now) {
                *record = new();
            }
            if record.departure_ages.len() == REMEMBERED_DEPARTURES {
                record.departure_ages.pop_front();
            }
            record.departure_ages.push_back(now - arrived);
            record.last_departure = now;
            record.giving_up_fraction += GIVING_UP_GAIN * (1.0 - record.giving_up_fraction);
        }
    }

    /// Learns that a client left at `now`, after its job had been admitted.
    pub fn left_flight(&mut self, now: Time, stay: QueueStay) {
        if stay.admitted - stay.arrived > MIN_QUEUED_FRACTION * (now - stay.arrived) {
            self.left_queue(now, stay.lane, stay.arrived);
        }
    }

    /// Learns that a client stayed for its whole reply.
    pub fn stayed(&mut self, stay: QueueStay) {
        let waited = stay.admitted - stay.arrived;
        for tenant in [None, Some(stay.lane.tenant)] {
            if let Some(record) = self.0.peek_mut(&(stay.lane.pool, tenant)) {
                let mean_patience =
                    record.departure_ages.iter().sum::<f64>() / record.departure_ages.len() as f64;
                if waited > LONG_WAIT_FRACTION * mean_patience {
                    record.giving_up_fraction *= 1.0 - GIVING_UP_GAIN;
                }
            }
        }
    }

    /// The ages, in seconds, at which the jobs of a lane are deferred, if any are. The lane has `jobs` in it.
    pub fn deferred_ages(&self, now: Time, lane: LaneId, jobs: usize) -> Option<Range<f64>> {
        let by = |tenant| self.0.peek(&(lane.pool, tenant))?.deferred_ages(now);
        by(Some(lane.tenant)).or_else(|| {
            let Range { start, end } = by(None).filter(|_| jobs <= MAX_JOBS_TO_GO_BY_POOL)?;
            Some(start..end.min(MAX_POOL_RESTORE_MULTIPLE * start / DEFER_AT_FRACTION))
        })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
