//! Holds that `make harm` showed to cost throughput, each kept from coming back.

mod common;

use common::{Rig, backend_id, prompt, spec};
use kvgate_core::{BackendSpec, Config, EngineLoad, Route, TicketId};
use serde_json::json;

fn with_slots(name: &str, slots: u32) -> BackendSpec {
    BackendSpec { max_sequences: Some(slots), ..spec(name, 100_000) }
}

/// Three reports a second apart, of an engine that generates `tokens_per_second`.
fn report(rig: &mut Rig, running: u32, waiting: u32, tokens_per_second: u64) {
    for second in 1..=3 {
        rig.wait(1.0);
        let load = EngineLoad {
            running: Some(running),
            waiting: Some(waiting),
            kv_usage: Some(0.1 + 0.01 * second as f64),
            generated_tokens: Some(second * tokens_per_second),
            ..EngineLoad::default()
        };
        rig.scheduler.report_load(rig.now, backend_id("a"), load);
    }
}

#[test]
fn requests_that_wait_in_the_engine_for_an_adapter_slot_hold_up_only_other_adapters() {
    let models = ["m".to_owned()].into_iter().chain((0..20).map(|number| number.to_string())).collect();
    let mut rig = Rig::new(Config::default(), vec![BackendSpec { models, ..with_slots("a", 16) }]);
    let send = |rig: &mut Rig, model: String| -> TicketId {
        rig.submit(&rig.job_for(Route::Completions, json!({"model": model, "prompt": [1], "max_tokens": 8})))
    };
    (0..16).for_each(|adapter| _ = send(&mut rig, adapter.to_string()));
    report(&mut rig, 4, 12, 100);
    let admitted = ["19", "0", "m"].map(|model| {
        let id = send(&mut rig, model.into());
        rig.running.contains_key(&id)
    });
    assert_eq!(admitted, [false, true, true]);
    (0..50).for_each(|_| _ = send(&mut rig, "0".into()));
    assert_eq!(rig.running.len(), 16 + 12);
}

#[test]
fn a_long_wait_for_all_backends_does_not_send_a_request_away_from_its_prefix() {
    let mut rig = Rig::new(Config::default(), vec![with_slots("a", 1), with_slots("b", 1)]);
    let (on_a, on_b) = (rig.send(&prompt(1, 8000), 16), rig.send(&prompt(2, 64), 16));
    let next_turn = rig.send(&prompt(1, 8000), 16);
    rig.wait(60.0);
    rig.finish(on_b);
    rig.wait(0.01);
    rig.finish(on_a);
    assert_eq!(rig.running[&next_turn].backend, backend_id("a"));
}

#[test]
fn a_request_that_has_only_just_become_first_does_not_close_its_backend() {
    let mut rig = Rig::new(Config::default(), vec![BackendSpec { budget: Some(2000), ..with_slots("a", 2) }]);
    let [_, ending, large, small] = [1000, 32, 1500, 32].map(|tokens| rig.send(&prompt(tokens, tokens), 16));
    rig.wait(60.0);
    rig.finish(ending);
    assert!(rig.waiting.contains_key(&large) && rig.running.contains_key(&small));
}

#[test]
fn a_new_gateway_does_not_reserve_all_of_a_limit_that_says_nothing() {
    for stream in [false, true] {
        let mut rig = Rig::new(Config::default(), vec![spec("a", 20_000)]);
        for name in 0..40 {
            let body = json!({"prompt": prompt(name, 512), "max_tokens": 16_000, "stream": stream});
            rig.submit(&rig.job_for(Route::Completions, body));
        }
        assert!((20..36).contains(&rig.running.len()), "{}", rig.running.len());
    }
}

#[test]
fn an_engine_that_only_prefills_is_not_taken_to_be_out_of_sequence_slots() {
    for (tokens_per_second, has_limit) in [(100, true), (0, false)] {
        let mut rig = Rig::new(Config::default(), vec![spec("a", 100_000)]);
        (0..20).for_each(|name| _ = rig.send(&prompt(name, 32), 16));
        report(&mut rig, 7, 13, tokens_per_second);
        assert_eq!(rig.backend(0).max_sequences.is_some(), has_limit);
    }
}
