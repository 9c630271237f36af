//! A scheduler on a clock that the test moves.

#![allow(dead_code, reason = "each test file uses its own part of this")]

use std::collections::BTreeMap;

use kvgate_core::{
    BackendId, BackendSnapshot, BackendSpec, Config, Job, Refusal, Reservation, Route, Scheduler, Submitted,
    TenantId, Ticket, TicketId, Time, TtftTargets, Usage, WaitTimes, read_request,
};
use proptest::test_runner::{Config as Cases, RngSeed};
use serde_json::{Value, json};

pub const STEP_SECONDS: f64 = 0.012;
pub const PREFILL_SECONDS_PER_TOKEN: f64 = 50e-6;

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

pub fn with_target(seconds: f64) -> Config {
    Config {
        ttft_targets: TtftTargets { default: Some(seconds), ..TtftTargets::default() },
        ..Config::default()
    }
}

pub struct Rig {
    pub scheduler: Scheduler,
    pub now: Time,
    pub waiting: BTreeMap<TicketId, Ticket>,
    pub running: BTreeMap<TicketId, Reservation>,
    pub refused: BTreeMap<TicketId, Refusal>,
    /// Of every job that has had its decision.
    pub waited: BTreeMap<TicketId, WaitTimes>,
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
            waited: BTreeMap::new(),
        }
    }

    pub fn job(&self, prompt: &[u32], max_tokens: u32) -> Job {
        self.job_for(Route::Completions, json!({"prompt": prompt, "max_tokens": max_tokens}))
    }

    pub fn stream_job(&self, prompt: &[u32], max_tokens: u32) -> Job {
        self.job_for(Route::Completions, json!({"prompt": prompt, "max_tokens": max_tokens, "stream": true}))
    }

    /// The model is "m", unless `body` names another.
    pub fn job_for(&self, route: Route, mut body: Value) -> Job {
        body.as_object_mut().unwrap().entry("model").or_insert("m".into());
        let body = body.to_string();
        Job::new(read_request(route, body.as_bytes()).unwrap(), body.len(), self.now)
    }

    pub fn stream(&mut self, prompt: &[u32], max_tokens: u32) -> TicketId {
        self.submit(&self.stream_job(prompt, max_tokens))
    }

    /// The stream has now had `events` in all.
    pub fn progress(&mut self, id: TicketId, events: u32) {
        self.running.get_mut(&id).unwrap().report_progress(self.now, events, 0.0);
        self.wait(0.0);
    }

    /// Plays a running stream to its end, at the simulator's usual speeds times `slowdown`.
    pub fn play(&mut self, id: TicketId, output_tokens: u32, slowdown: f64) {
        let placement = self.running[&id].placement;
        let prefill_tokens = (placement.prompt_tokens - placement.matched_tokens) as f64;
        self.now += slowdown * prefill_tokens * PREFILL_SECONDS_PER_TOKEN;
        for events in 1..=output_tokens {
            self.now += slowdown * STEP_SECONDS;
            self.progress(id, events);
        }
        self.finish(id);
    }

    /// Lets the scheduler learn the speeds of idle backends, from prompts of several lengths.
    pub fn teach_speeds(&mut self, slowdown: f64) {
        for name in 0..24 {
            let id = self.stream(&prompt(1_000_000 + name, 256 << (name / 2 % 4)), 40);
            self.play(id, 40, slowdown);
        }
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
            self.waited.insert(decision.ticket, decision.waited);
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
