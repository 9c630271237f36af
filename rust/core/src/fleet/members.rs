//! The backends, and which of them serve each model.

use std::collections::BTreeSet;

use foldhash::HashMap;
use slab::Slab;

use crate::backend::state::Backend;
use crate::ids::BackendId;
use crate::job::description::Refusal;
use crate::math::rate::RecentRate;
use crate::memory::spec::BackendSpec;
use crate::predict::tokens::TokenEstimator;
use crate::{Time, stable_hash};

/// The pool for requests that name no model.
const ALL: u64 = 0;
/// The pool for models that no backend lists: the backends whose models are unknown.
const UNLISTED: u64 = 1;

#[derive(Default)]
pub(crate) struct Pool {
    pub backends: Vec<usize>,
    /// The base model. Its adapters share its tokenizer and what is learned of it.
    pub family: u64,
    /// It is named after another model than the base: an adapter, or else an alias.
    pub is_adapter: bool,
}

#[derive(Default)]
pub(crate) struct Family {
    pub name: String,
    pub estimator: TokenEstimator,
    /// When the estimator last had, or asked for, a true count.
    pub counted_at: Option<Time>,
    /// Learned from streams that carry `usage`: speculative decoding puts several tokens in an event.
    pub tokens_an_event: Option<f64>,
    pub admitted: RecentRate,
    /// For want of room.
    pub refused: RecentRate,
}

#[derive(Default)]
pub(crate) struct Fleet {
    pub backends: Slab<Backend>,
    pub pools: HashMap<u64, Pool>,
    pub families: HashMap<u64, Family>,
}

impl Fleet {
    /// Makes `specs` the fleet. A backend that stays, by name, keeps its ledger.
    pub fn configure(&mut self, specs: Vec<BackendSpec>) {
        for (_, backend) in &mut self.backends {
            backend.retired = true;
        }
        let slots: Vec<usize> = specs.into_iter().map(|spec| self.upsert(spec)).collect();
        self.backends.retain(|_, backend| !backend.retired || !backend.flights.is_empty());

        self.pools.clear();
        let mut unlisted = Vec::new();
        for &slot in &slots {
            let models = &self.backends[slot].spec.models;
            let base = models.first().map_or("", String::as_str);
            let family = stable_hash(base.as_bytes());
            self.families.entry(family).or_default().name = base.to_owned();
            let mut pools: BTreeSet<u64> = models.iter().map(|model| stable_hash(model.as_bytes())).collect();
            if models.is_empty() {
                unlisted.push(slot);
                pools.insert(UNLISTED);
            }
            for pool in pools.into_iter().chain([ALL]) {
                let is_adapter = ![ALL, UNLISTED, family].contains(&pool);
                self.pools
                    .entry(pool)
                    .or_insert(Pool { backends: Vec::new(), family, is_adapter })
                    .backends
                    .push(slot);
            }
        }
        for (_, pool) in self.pools.iter_mut().filter(|(id, _)| ![ALL, UNLISTED].contains(id)) {
            pool.backends.extend(&unlisted);
        }
        self.families.retain(|&family, _| self.pools.values().any(|pool| pool.family == family));
    }

    fn upsert(&mut self, mut spec: BackendSpec) -> usize {
        spec.cost.block = spec.cost.block.max(1);
        let Some((slot, backend)) = self.backends.iter_mut().find(|(_, b)| b.spec.name == spec.name) else {
            return self.backends.insert(Backend::new(spec));
        };
        (backend.spec, backend.retired) = (spec, false);
        backend.trim();
        slot
    }

    pub fn pool_for(&self, model: Option<&str>) -> Result<u64, Refusal> {
        let listed = |name: &str| Some(stable_hash(name.as_bytes())).filter(|id| self.pools.contains_key(id));
        let pool = match model {
            // SGLang names an adapter `base:adapter`.
            Some(model) => listed(model).or_else(|| listed(model.split_once(':')?.0)).unwrap_or(UNLISTED),
            None => ALL,
        };
        if self.pools.contains_key(&pool) { Ok(pool) } else { Err(self.no_pool()) }
    }

    pub fn no_pool(&self) -> Refusal {
        if !self.backends.iter().any(|(_, backend)| backend.health.is_good()) {
            return Refusal::NoBackend;
        }
        let current = self.backends.iter().filter(|(_, backend)| !backend.retired);
        let served: BTreeSet<&String> = current.flat_map(|(_, backend)| &backend.spec.models).collect();
        Refusal::UnknownModel { served: served.into_iter().cloned().collect() }
    }

    /// Takes a backend out of service for a while, unless it is the last for its model: a backend that
    /// may be broken is then better than none.
    pub fn eject(&mut self, slot: usize, now: Time) {
        let model = self.backends[slot].spec.models.first();
        let stands_in = |(other, b): (usize, &Backend)| {
            other != slot && b.health.is_good() && !b.retired && b.spec.models.first() == model
        };
        if self.backends.iter().any(stands_in) {
            self.backends[slot].health.eject(now);
        }
    }

    /// The slot of a backend that is still configured.
    pub fn slot(&self, key: BackendId) -> Option<usize> {
        self.backends.iter().find(|(_, b)| b.key == key && !b.retired).map(|(slot, _)| slot)
    }
}
