//! A scheduler on a clock that the test moves.

#![allow(dead_code, reason = "each test file uses its own part of this")]

use std::collections::BTreeMap;

use kvgate_core::{
    BackendId, BackendSnapshot, BackendSpec, Config, Job, Refusal, Reservation, Route, Scheduler, Submitted,
    TenantId, Ticket, TicketId, Time, Usage, read_request,
};
use proptest::test_runner::{Config as Cases, RngSeed};
use serde_json::json;

pub fn seeded(cases: u32) -> Cases {
    Cases { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Cases::default() }
}

pub fn spec(name: &str, budget: u64) -> BackendSpec {
    BackendSpec {
        name: name.into(),
        models: vec!["m".into()],
        budget: Some(budget),
        ..BackendSpec::default()
    }
}

pub fn backend_id(name: &str) -> BackendId {
    BackendId::named(name)
}

pub fn tenant(number: u64) -> TenantId {
    TenantId::named(&number.to_le_bytes())
}

/// Token ids that share nothing with those of another `name`.
pub fn prompt(name: u32, tokens: u32) -> Vec<u32> {
    vec![name; tokens as usize]
}

pub struct Rig {
    pub scheduler: Scheduler,
    pub now: Time,
    pub waiting: BTreeMap<TicketId, Ticket>,
    pub running: BTreeMap<TicketId, Reservation>,
    pub refused: BTreeMap<TicketId, Refusal>,
}

impl Rig {
    pub fn new(config: Config, specs: Vec<BackendSpec>) -> Self {
        let mut scheduler = Scheduler::new(config, || {});
        scheduler.set_backends(specs);
        Self {
            scheduler,
            now: Time::START,
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            refused: BTreeMap::new(),
        }
    }

    pub fn job(&self, prompt: &[u32], max_tokens: u32) -> Job {
        let body = json!({"model": "m", "prompt": prompt, "max_tokens": max_tokens}).to_string();
        Job::new(read_request(Route::Completions, body.as_bytes()).unwrap(), body.len(), self.now)
    }

    pub fn submit(&mut self, job: &Job) -> TicketId {
        let Ok(Submitted::Queued(ticket)) = self.scheduler.submit(self.now, job) else {
            panic!("not queued")
        };
        let id = ticket.id();
        self.waiting.insert(id, ticket);
        self.wait(0.0);
        id
    }

    pub fn send(&mut self, prompt: &[u32], max_tokens: u32) -> TicketId {
        self.submit(&self.job(prompt, max_tokens))
    }

    pub fn finish(&mut self, id: TicketId) {
        self.running.remove(&id).unwrap().finish(self.now, Usage::default());
        self.wait(0.0);
    }

    /// Moves the clock, and steps once.
    pub fn wait(&mut self, seconds: f64) {
        let mut decisions = Vec::new();
        self.now += seconds;
        self.scheduler.step(self.now, &mut decisions);
        for decision in decisions {
            self.waiting.remove(&decision.ticket).expect("one decision for each ticket").settle();
            match decision.outcome {
                Ok(mut reservation) => {
                    reservation.mark_sent();
                    self.running.insert(decision.ticket, reservation);
                }
                Err(refusal) => drop(self.refused.insert(decision.ticket, refusal)),
            }
        }
    }

    pub fn backend(&self, slot: usize) -> BackendSnapshot {
        self.scheduler.snapshot(self.now).backends.swap_remove(slot)
    }
}
