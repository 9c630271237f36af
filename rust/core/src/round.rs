//! One pass over the queue, in the order of service.
//!
//! A pool's lanes come up one at a time, so a pool that has no room costs one look however many tenants wait.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use foldhash::HashSet;

use crate::queue::{LaneId, Queue, Turn};

pub(crate) struct Round {
    /// The next turn of each lane that has come up, and how many in that lane have been looked past.
    ready: BinaryHeap<Reverse<(Turn, usize)>>,
    begun: HashSet<LaneId>,
}

impl Round {
    pub fn new(queue: &Queue) -> Self {
        let ready = queue.first_of_each_pool().map(|turn| Reverse((turn, 0))).collect();
        Self { ready, begun: HashSet::default() }
    }

    pub fn pop(&mut self) -> Option<(Turn, usize)> {
        self.ready.pop().map(|Reverse(next)| next)
    }

    /// Lets the lane that follows `turn`'s come up. Without this call, the rest of its pool sits the round out.
    pub fn open_next_lane(&mut self, queue: &Queue, turn: Turn) {
        if self.begun.insert(turn.lane) {
            // Being served has moved those that have begun further back.
            let next = queue.heads_after(turn).find(|head| !self.begun.contains(&head.lane));
            self.ready.extend(next.map(|head| Reverse((head, 0))));
        }
    }

    /// Gives the request behind `turn` its own.
    pub fn continue_lane(&mut self, queue: &Queue, turn: Turn, passed: usize) {
        self.ready.extend(queue.behind(turn).map(|next| Reverse((next, passed))));
    }
}
