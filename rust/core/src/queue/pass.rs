//! One pass over the queue, in the order of service.
//!
//! A pool's lanes come up one at a time, so that the work of a pass is bounded however many tenants wait.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use foldhash::HashSet;

use crate::queue::lanes::{LaneId, Queue, Turn};

/// How many of a pool's lanes are looked past. Each look matches a prompt on every backend, and streams wait
/// meanwhile: a thousand would take milliseconds.
const MOST_LANES_PASSED: usize = 64;

/// What could not go, ahead of a request.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Passed {
    pub in_lane: usize,
    /// The lanes of its pool, by their first request.
    pub lanes: usize,
}

pub(crate) struct QueuePass {
    /// The next turn of each lane that has come up.
    ready: BinaryHeap<Reverse<(Turn, Passed)>>,
    begun: HashSet<LaneId>,
}

impl QueuePass {
    pub fn new(queue: &Queue) -> Self {
        let ready = queue.first_of_each_pool().map(|turn| Reverse((turn, Passed::default()))).collect();
        Self { ready, begun: HashSet::default() }
    }

    pub fn pop(&mut self) -> Option<(Turn, Passed)> {
        self.ready.pop().map(|Reverse(next)| next)
    }

    /// After a lane's first turn, lets the next lane come up, unless too many `lanes` have been passed.
    /// Without this call, the rest of the pool sits the round out.
    pub fn open_next_lane(&mut self, queue: &Queue, turn: Turn, lanes: usize) {
        if self.begun.insert(turn.lane) && lanes < MOST_LANES_PASSED {
            // Being served has moved those that have begun further back.
            let next = queue.heads_after(turn).find(|head| !self.begun.contains(&head.lane));
            self.ready.extend(next.map(|head| Reverse((head, Passed { in_lane: 0, lanes }))));
        }
    }

    /// Gives the request behind `turn` its own.
    pub fn continue_lane(&mut self, queue: &Queue, turn: Turn, passed: Passed) {
        self.ready.extend(queue.behind(turn).map(|next| Reverse((next, passed))));
    }
}
