//! Two gateways on one backend, through a stand-in for the store's script.

mod common;

use std::collections::BTreeMap;

use common::{Rig, prompt, spec};
use kvgate_core::{
    BackendId, BackendSpec, Config, EngineLoad, Job, LeaseAsk, Priority, ResponseId, Route, SessionId,
    TenantId, Time, TtftTargets, read_request,
};
use serde_json::{Value, json};

#[derive(Default)]
struct Store {
    leases: BTreeMap<usize, BTreeMap<BackendId, u64>>,
    uses: BTreeMap<String, Value>,
    unread: [Vec<Value>; 2],
}

struct Pair {
    rigs: [Rig; 2],
    store: Store,
}

impl Pair {
    fn apart(specs: [BackendSpec; 2]) -> Self {
        let mut rigs = specs.map(|spec| Rig::new(Config::default(), vec![spec]));
        rigs.iter_mut().enumerate().for_each(|(name, rig)| rig.scheduler.join_siblings(name.to_string()));
        Self { rigs, store: Store::default() }
    }

    fn joined(specs: [BackendSpec; 2]) -> Self {
        let mut pair = Self::apart(specs);
        pair.run(0.2);
        pair
    }

    fn exchange(&mut self, me: usize) {
        let (rig, store, name) = (&mut self.rigs[me], &mut self.store, me.to_string());
        let out = rig.scheduler.begin_exchange(rig.now).unwrap();
        let taken = |backend| store.leases.get(&(1 - me)).map_or(0, |leases| leases[backend]);
        let grant = |(backend, &LeaseAsk { keep, wish, budget })| {
            (BackendId::clone(backend), keep.max(wish.min(budget.saturating_sub(taken(backend)))))
        };
        let grants: BTreeMap<BackendId, u64> = out.asks.iter().map(grant).collect();
        let is_new = store.leases.insert(me, grants.clone()).is_none();
        store.uses.remove(&name);
        let answer = json!({
            "time": (rig.now.seconds() * 1e3) as i64,
            "is_new": is_new,
            "grants": grants,
            "others": store.uses,
            "events": std::mem::take(&mut store.unread[me]),
        });
        store.unread[1 - me].push(json!([name, out.events]));
        store.uses.insert(name, json!(out.uses));
        rig.scheduler.finish_exchange(rig.now, serde_json::from_str(&answer.to_string()).unwrap());
        rig.wait(0.0);
    }

    fn run(&mut self, seconds: f64) {
        for _ in 0..(seconds / 0.02).round() as u32 {
            for me in 0..2 {
                self.rigs[me].wait(0.02);
                self.exchange(me);
            }
        }
    }

    fn lose_an_exchange(&mut self, me: usize) {
        self.rigs[me].scheduler.begin_exchange(self.rigs[me].now);
    }

    fn lease(&self, me: usize) -> u64 {
        self.rigs[me].backend(0).kv_lease_tokens.unwrap()
    }
}

fn alike() -> [BackendSpec; 2] {
    [spec("a", 10_000), spec("a", 10_000)]
}

#[test]
fn what_a_newer_gateway_adds_is_passed_over() {
    let mut pair = Pair::joined(alike());
    let sent = [1, 2].map(|name| pair.rigs[0].send(&prompt(name, 1024), 16));
    pair.rigs[0].finish(sent[0]);
    pair.exchange(0);
    let uses = pair.store.uses["0"].as_object().unwrap().clone();
    for backend in uses.keys() {
        pair.store.uses.get_mut("0").unwrap()[backend]["colour"] = json!({"red": [1]});
    }
    let events = pair.store.unread[1].last_mut().unwrap()[1].as_array_mut().unwrap();
    events[0]["placed"]["colour"] = json!({"red": [1]});
    events.splice(..0, [json!({"moved": {"backend": 1}}), json!("paused")]);
    pair.exchange(1);
    assert_eq!(pair.rigs[1].backend(0).cached_tokens, 1024);
}

#[test]
fn the_events_of_a_lost_exchange_go_with_the_next() {
    let mut pair = Pair::joined(alike());
    let sent = [1, 2].map(|name| pair.rigs[0].send(&prompt(name, 1024), 16));
    pair.run(0.1);
    pair.rigs[0].finish(sent[1]);
    let brief = pair.rigs[0].send(&prompt(3, 2048), 16);
    pair.rigs[0].finish(brief);
    pair.lose_an_exchange(0);
    pair.run(0.1);
    assert_eq!(pair.rigs[1].backend(0).cached_tokens, 1024 + 2048);
    assert!(pair.rigs[0].scheduler.begin_exchange(Time::from_seconds(1.0)).unwrap().events.is_empty());
}

#[test]
fn a_store_that_restarts_between_two_exchanges_gives_no_gateway_the_whole_budget() {
    let mut pair = Pair::joined(alike());
    pair.rigs[1].send(&prompt(1, 4096), 16);
    pair.run(0.1);
    pair.store = Store::default();
    (0..3).for_each(|_| pair.exchange(0));
    assert_eq!(pair.lease(0), 5000);
    pair.run(2.0);
    assert!(pair.lease(1) > 5000 && pair.lease(0) + pair.lease(1) <= 10_000);
}

#[test]
fn a_gateway_that_started_in_an_outage_waits_for_the_others_to_rejoin() {
    let mut pair = Pair::apart(alike());
    pair.lose_an_exchange(0);
    (0..3).for_each(|_| pair.exchange(0));
    assert_eq!(pair.lease(0), 5000);
    pair.rigs[0].wait(1.5);
    pair.exchange(0);
    assert_eq!(pair.lease(0), 10_000);
}

#[test]
fn a_gateway_that_was_paused_does_not_keep_a_lease_that_has_expired() {
    let mut pair = Pair::joined(alike());
    pair.store.leases.insert(1, pair.store.leases[&1].keys().map(|&backend| (backend, 10_000)).collect());
    pair.rigs[0].now += 5.0;
    pair.exchange(0);
    assert_eq!(pair.lease(0), 0);
}

#[test]
fn gateways_that_disagree_on_the_budget_both_get_to_run_a_request_that_needs_all_of_theirs() {
    for order in [[0, 1], [1, 0]] {
        let mut pair = Pair::joined([spec("a", 10_000), spec("a", 8000)]);
        let sent = order.map(|me| {
            pair.rigs.iter_mut().for_each(|rig| rig.wait(0.01));
            (me, pair.rigs[me].send(&prompt(me as u32, [9900, 7900][me]), 64))
        });
        for (me, id) in sent {
            pair.run(0.2);
            assert_eq!(pair.rigs.each_ref().map(|rig| rig.running.len()), [1 - me, me]);
            pair.rigs[me].finish(id);
        }
    }
}

#[test]
fn a_gateway_with_a_standing_queue_does_not_keep_every_sequence_slot() {
    let mut pair = Pair::joined(alike().map(|spec| BackendSpec { max_sequences: Some(2), ..spec }));
    (0..3).for_each(|name| _ = pair.rigs[0].send(&prompt(name, 64), 16));
    pair.run(0.1);
    pair.rigs[1].send(&prompt(99, 64), 16);
    for name in 3..23 {
        pair.rigs[0].send(&prompt(name, 64), 16);
        let oldest = *pair.rigs[0].running.keys().next().unwrap();
        pair.rigs[0].finish(oldest);
        pair.run(0.2);
        assert_eq!(pair.rigs[0].running.len() + pair.rigs[1].running.len(), 2);
    }
    assert_eq!(pair.rigs[1].running.len(), 1);
}

#[test]
fn a_request_of_a_lower_class_does_not_hold_up_the_other_gateway() {
    let mut pair = Pair::joined(alike());
    pair.rigs[0].send(&prompt(1, 2048), 16);
    let batch = Job { priority: Priority::Low, ..pair.rigs[0].job(&prompt(2, 9000), 16) };
    pair.rigs[0].submit(&batch);
    pair.run(3.0);
    assert_eq!(pair.lease(1), 0);
    pair.rigs[1].send(&prompt(3, 64), 16);
    pair.run(0.1);
    assert_eq!(pair.rigs[1].running.len(), 1);
}

#[test]
fn the_other_gateway_makes_way_for_a_claim_where_bypass_traffic_has_taken_the_room() {
    let mut pair = Pair::joined(alike());
    (0..3).for_each(|name| _ = pair.rigs[0].send(&prompt(name, 1024), 16));
    for name in 3..50 {
        let used: u64 = pair.rigs.iter().map(|rig| rig.backend(0).in_flight_tokens).sum();
        let (kv_usage, generated_tokens) = (Some(0.5 + used as f64 / 1e4), Some(name.into()));
        for rig in &mut pair.rigs {
            rig.scheduler.report_load(
                rig.now,
                BackendId::named("a"),
                EngineLoad { kv_usage, generated_tokens, ..EngineLoad::default() },
            );
        }
        if name == 15 {
            pair.rigs[1].send(&prompt(99, 3200), 16);
        }
        pair.rigs[0].send(&prompt(name, 1024), 16);
        let oldest = *pair.rigs[0].running.keys().next().unwrap();
        pair.rigs[0].finish(oldest);
        pair.run(0.2);
    }
    assert_eq!(pair.rigs[1].running.len(), 1);
}

#[test]
fn a_paced_backends_next_turn_goes_to_the_cheaper_request_on_either_gateway() {
    for cheap in 0..2 {
        let mut pair = Pair::joined([spec("a", 200_000), spec("a", 200_000)]);
        for rig in &mut pair.rigs {
            let ttft_targets = TtftTargets { default: Some(1.0), ..TtftTargets::default() };
            rig.scheduler.set_config(Config {
                ttft_targets,
                token_gap_target: Some(0.06),
                ..Config::default()
            });
        }
        pair.rigs[0].send(&prompt(1, 20_000), 16);
        pair.run(0.04);
        let ids = [0, 1]
            .map(|me| pair.rigs[me].send(&prompt(2 + me as u32, if me == cheap { 64 } else { 5000 }), 16));
        let running = |pair: &Pair| [0, 1].map(|me| pair.rigs[me].running.contains_key(&ids[me]));
        for _ in 0..40 {
            if running(&pair) == [false; 2] {
                pair.run(0.02);
            }
        }
        assert_eq!(running(&pair), [cheap == 0, cheap == 1]);
        pair.run(0.4);
        assert_eq!(running(&pair), [true; 2]);
    }
}

/// Gateways of different releases share a store, so a change to any of this needs a new version of its keys.
/// Only `turn` and a stored response's `flight` may be absent, and a reader may ignore them.
#[test]
fn version_1_of_the_stored_format() {
    let mut pair = Pair::joined(alike());
    let rig = &mut pair.rigs[0];
    let body =
        json!({"model": "m", "prompt": "The harbour report. ".repeat(12), "max_tokens": 16}).to_string();
    let text = Job::new(read_request(Route::Completions, body.as_bytes()).unwrap(), body.len(), rig.now);
    let stored = rig.submit(&Job {
        session: Some(SessionId::named(TenantId::named(b"team"), b"chat")),
        ..rig.job(&prompt(1, 64), 16)
    });
    rig.running[&stored].report_stored(ResponseId::named("resp_1"), 80);
    rig.finish(stored);
    rig.send(&prompt(1, 64), 16);
    rig.send(&prompt(2, 8000), 16);
    let (backend, hashes) = (16629034431890738719_u64, [17354456539539343546_u64, 12586184982987068896]);
    let out = json!(rig.scheduler.begin_exchange(rig.now));
    let events = [
        json!({"placed": {
            "backend": backend, "flight": 1, "prompts": [[hashes, 64]],
            "prefill": 64, "paced": 0.0, "session": 16790068449369879637_u64,
            "turn": {
                "tenant": 0, "share": 1.0, "priority": "normal", "one_shot": false, "name": 16790068449369879637_u64,
                "messages": 0, "shared": 0, "warm": false
            }
        }}),
        json!({"stored": {
            "backend": backend, "response": 5544413235959239110_u64, "tokens": 80,
            "flight": 1
        }}),
        json!({"ended": {"backend": backend, "flight": 1, "computed": true, "output": 0}}),
    ];
    assert_eq!(out["events"].as_array().unwrap()[..3], events);
    let uses = json!({backend.to_string(): {
        "charge": 80, "private": 0, "growth": 16, "sequences": 1, "context": 64, "speeds": null, "oldest": 2,
        "want": {"tokens": 8016, "class": 1, "since": 199, "budget": 10_000}
    }});
    assert_eq!(out["uses"], uses);

    rig.submit(&text);
    let out = json!(rig.scheduler.begin_exchange(rig.now));
    assert_eq!(
        out["events"][4]["placed"]["prompts"][0][0],
        json!([5250449434436318612_u64, 10379791474293032121_u64])
    );
}

#[test]
fn a_prompt_that_the_engine_rejected_at_one_gateway_delays_no_one_at_the_other() {
    let mut pair = Pair::apart([spec("a", 1_000_000), spec("a", 1_000_000)]);
    pair.rigs.iter_mut().for_each(|rig| rig.teach_speeds(1.0));
    pair.run(3.0);
    pair.rigs[1].send(&prompt(1, 32), 16);
    let large = pair.rigs[0].send(&prompt(2, 100_000), 16);
    pair.run(0.1);
    let small = pair.rigs[1].send(&prompt(3, 32), 16);
    assert!(pair.rigs[1].waiting.contains_key(&small));
    pair.rigs[0].running.remove(&large).unwrap().unserved();
    pair.run(0.1);
    assert!(pair.rigs[1].running.contains_key(&small));
}

#[test]
fn speeds_learned_by_a_sibling_outweigh_the_engines_mean_time_for_prefill() {
    let mut pair = Pair::apart([spec("a", 1_000_000), spec("a", 1_000_000)]);
    pair.rigs[0].teach_speeds(1.0);
    pair.rigs[1].now = pair.rigs[0].now;
    pair.run(3.0);
    pair.rigs[0].send(&prompt(1, 32), 16);
    pair.run(0.5);
    let new = &mut pair.rigs[1];
    let slow =
        EngineLoad { prefill_seconds: Some(100.0), prefill_tokens: Some(1e4), ..EngineLoad::default() };
    new.scheduler.report_load(new.now, BackendId::named("a"), slow);
    let id = new.send(&prompt(2, 2000), 16);
    let seconds = new.running[&id].placement.first_token_seconds;
    assert!((0.1..0.15).contains(&seconds), "{seconds}");
}

#[test]
fn events_without_the_optional_fields_are_followed() {
    let mut pair = Pair::joined(alike());
    let id = pair.rigs[0].send(&prompt(1, 640), 16);
    pair.rigs[0].running[&id].report_stored(ResponseId::named("resp_1"), 656);
    pair.rigs[0].finish(id);
    pair.exchange(0);
    let events = pair.store.unread[1].last_mut().unwrap()[1].as_array_mut().unwrap();
    events[0]["placed"].as_object_mut().unwrap().remove("turn").unwrap();
    events[1]["stored"].as_object_mut().unwrap().remove("flight").unwrap();
    pair.exchange(1);
    let sibling = &mut pair.rigs[1];
    assert_eq!(sibling.backend(0).cached_tokens, 640);
    assert!(sibling.scheduler.backend_storing(sibling.now, ResponseId::named("resp_1")).is_some());
}
