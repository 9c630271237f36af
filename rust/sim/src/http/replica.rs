//! The state that all connections share, and the loop that steps each rank on the real clock.

use std::cell::{Cell, RefCell};
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroUsize;
use std::rc::Rc;
use std::time::SystemTime;

use foldhash::HashMap;
use lru::LruCache;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::generation::Inbox;
use super::responses::Stored;
use crate::text::scramble;
use crate::{Engine, EngineKind, SimConfig, Stats};

const STORED_RESPONSES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

pub(super) struct Replica {
    pub config: SimConfig,
    /// Seconds since the epoch.
    pub started: f64,
    pub ranks: Vec<Rc<Rank>>,
    pub responses: RefCell<LruCache<String, Stored>>,
    next_rank: Cell<usize>,
    /// Starts at random, so that no two replicas give out the same response id.
    next_id: Cell<u64>,
}

/// Where a submission's progress goes: its request's inbox, and its place there.
type Listener = (Rc<RefCell<Inbox>>, usize);

pub(super) struct Rank {
    pub engine: RefCell<Engine>,
    /// By submission id.
    pub listeners: RefCell<HashMap<u64, Listener>>,
    pub submitted: Notify,
}

pub(super) fn unix_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl Replica {
    /// `end` is notified if a rank dies, which takes the whole replica with it.
    pub fn start(config: SimConfig, engines: Vec<Engine>, end: &Rc<Notify>) -> Rc<Self> {
        let start_rank = |engine| {
            let rank = Rank {
                engine: RefCell::new(engine),
                listeners: RefCell::default(),
                submitted: Notify::new(),
            };
            let rank = Rc::new(rank);
            tokio::task::spawn_local(Rc::clone(&rank).run(Rc::clone(end)));
            rank
        };
        Rc::new(Self {
            config,
            started: unix_time(),
            ranks: engines.into_iter().map(start_rank).collect(),
            responses: RefCell::new(LruCache::new(STORED_RESPONSES)),
            next_rank: Cell::new(0),
            next_id: Cell::new(RandomState::new().hash_one(())),
        })
    }

    pub fn fresh_id(&self) -> u64 {
        scramble(self.next_id.replace(self.next_id.get().wrapping_add(1)))
    }

    /// The rank for a request that names none: vLLM takes the least loaded, SGLang takes turns.
    pub fn balance(&self) -> usize {
        let count = self.ranks.len();
        let turn = self.next_rank.replace((self.next_rank.get() + 1) % count);
        match self.config.engine {
            EngineKind::Sglang => turn,
            EngineKind::Vllm => {
                (0..count).min_by_key(|&rank| self.ranks[rank].engine.borrow().unfinished()).unwrap_or(turn)
            }
        }
    }

    pub fn stats(&self) -> Vec<Stats> {
        self.ranks.iter().map(|rank| rank.engine.borrow().stats()).collect()
    }
}

impl Rank {
    fn crash_log(&self) -> Option<String> {
        let engine = self.engine.borrow();
        let fault = engine.config().fault.filter(|fault| fault.strikes(engine.last_batch()))?;
        Some(fault.log(engine.config().engine))
    }

    async fn run(self: Rc<Self>, end: Rc<Notify>) {
        let mut progress = Vec::new();
        let mut step_end = Instant::now();
        loop {
            let step = self.engine.borrow_mut().step(&mut progress);
            let Some(duration) = step else {
                self.submitted.notified().await;
                step_end = Instant::now();
                continue;
            };
            if let Some(log) = self.crash_log() {
                eprintln!("{log}");
                return end.notify_one();
            }
            // Count from when the last step should have ended, so that late timers do not add up.
            step_end += duration;
            if step_end > Instant::now() {
                tokio::time::sleep_until(step_end).await;
            } else {
                tokio::task::yield_now().await;
            }
            let listeners = self.listeners.borrow();
            for update in progress.drain(..) {
                if let Some((inbox, choice)) = listeners.get(&update.id) {
                    inbox.borrow_mut().deliver(*choice, update);
                }
            }
        }
    }
}
