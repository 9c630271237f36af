//! A hold rests on evidence: no single sample sets an estimate, and the engine's own report overrules it.

mod common;

use common::{Rig, prompt, spec, tenant, with_target};
use kvgate_core::{BackendId, Config, EngineLoad, Job, Route, TenantId, WaitCause};
use serde_json::json;

fn report(rig: &mut Rig, load: EngineLoad) {
    rig.scheduler.report_load(rig.now, BackendId::named("a"), load);
    rig.wait(0.0);
}

#[test]
fn one_late_first_token_holds_nothing_back() {
    for config in [Config::default(), with_target(1.0)] {
        let mut rig = Rig::new(config, vec![spec("a", 1_000_000)]);
        let first = rig.stream(&prompt(0, 500), 1);
        rig.wait(1.0);
        rig.progress(first, 1);
        rig.finish(first);
        (1..=60).for_each(|name| _ = rig.send(&prompt(name, 500), 16));
        assert_eq!(rig.running.len(), 60);
    }
}

#[test]
fn an_engine_that_has_begun_all_it_was_sent_overrules_the_estimate_of_its_backlog() {
    for (waiting, running, is_admitted) in [(0, 2, true), (1, 1, false), (0, 1, false)] {
        let mut rig = Rig::new(Config::default(), vec![spec("a", 1_000_000)]);
        rig.teach_speeds(1.0);
        rig.send(&prompt(1, 64), 16);
        // A prefix that the engine has cached, unknown to the gateway, is prefilled in no time.
        let cached = rig.send(&prompt(2, 100_000), 16);
        rig.wait(0.0);
        let oldest = *rig.running.keys().next().unwrap();
        assert!(rig.running.contains_key(&cached));
        // Only an idle backend takes a job whatever its backlog, so the next is sent without admission.
        rig.scheduler.set_config(Config { admission: kvgate_core::Admission::Off, ..Config::default() });
        rig.send(&prompt(3, 64), 16);
        rig.scheduler.set_config(Config::default());
        rig.running.remove(&oldest).unwrap().unserved();

        let held = rig.send(&prompt(4, 64), 16);
        assert!(rig.waiting.contains_key(&held));
        report(
            &mut rig,
            EngineLoad { waiting: Some(waiting), running: Some(running), ..EngineLoad::default() },
        );
        assert_eq!(rig.running.contains_key(&held), is_admitted, "{waiting} waiting, {running} running");
    }
}

#[test]
fn under_a_target_a_new_gateway_times_a_few_streams_before_it_sends_a_burst() {
    // A CPU that takes 2 s for each prompt is never sent more than it can start in time. A GPU gets all.
    for (seconds_per_prompt, admitted) in [(2.0, 2..=5), (0.015, 30..=30)] {
        let mut rig = Rig::new(with_target(4.0), vec![spec("a", 1_000_000)]);
        let burst: Vec<_> = (0..30).map(|name| rig.stream(&prompt(name, 500), 16)).collect();
        assert_eq!(rig.running.len(), 2);
        for id in burst {
            rig.wait(seconds_per_prompt);
            if rig.running.contains_key(&id) {
                rig.progress(id, 1);
            }
        }
        assert!(admitted.contains(&rig.running.len()), "{}", rig.running.len());
    }
}

#[test]
fn a_new_gateway_starts_from_the_speeds_in_the_engines_counters() {
    let mut rig = Rig::new(with_target(4.0), vec![spec("a", 1_000_000)]);
    report(
        &mut rig,
        EngineLoad { prefill_seconds: Some(40.0), prefill_tokens: Some(10_000.0), ..EngineLoad::default() },
    );
    (0..30).for_each(|name| _ = rig.send(&prompt(name, 500), 16));
    assert!((1..=4).contains(&rig.running.len()), "{}", rig.running.len());
}

#[test]
fn without_a_target_the_engines_mean_time_for_prefill_alone_holds_nothing_back() {
    // A hundred short prompts that share a step each count all of it, so a GPU can look slower than a CPU.
    for prefill_seconds in [10.0, 100.0, 1000.0] {
        let mut rig = Rig::new(Config::default(), vec![spec("a", 1_000_000)]);
        let load = EngineLoad { prefill_tokens: Some(10_000.0), ..EngineLoad::default() };
        report(&mut rig, EngineLoad { prefill_seconds: Some(prefill_seconds), ..load });
        (0..150).for_each(|name| _ = rig.send(&prompt(name, 80), 16));
        assert_eq!(rig.running.len(), 150, "after {prefill_seconds} s");
    }
}

#[test]
fn replies_that_outlive_the_forecast_correct_it_within_a_few_tokens() {
    let mut rig = Rig::new(Config::default(), vec![spec("a", 40_000)]);
    for name in 0..300 {
        let id = rig.stream(&prompt(name, 64), 1000);
        rig.play(id, 8 + name % 32, 1.0);
    }
    let long: Vec<_> = (0..24).map(|name| rig.stream(&prompt(1000 + name, 64), 1000)).collect();
    assert!(rig.backend(0).in_flight_tokens < 24 * 200);
    for events in 1..=64 {
        rig.now += common::STEP_SECONDS;
        long.iter().for_each(|&id| rig.progress(id, events));
    }
    rig.wait(1.0);
    let before = rig.backend(0).in_flight_tokens;
    rig.stream(&prompt(2000, 64), 1000);
    let newcomer = rig.backend(0).in_flight_tokens - before;
    assert!(before > 24 * 900 && newcomer > 500, "{before} {newcomer}");
}

#[test]
fn outputs_that_are_known_to_run_long_are_reserved_for_beyond_a_thousand_tokens() {
    let mut rig = Rig::new(Config::default(), vec![spec("a", 1_000_000)]);
    let charge_of_ten = |rig: &mut Rig, first_name: u32| {
        let ids: Vec<_> = (0..10).map(|name| rig.stream(&prompt(first_name + name, 64), 8000)).collect();
        let charge = rig.backend(0).in_flight_tokens;
        for id in ids {
            rig.progress(id, 4200);
            rig.finish(id);
        }
        charge
    };
    let charges: Vec<_> = (0..6).map(|round| charge_of_ten(&mut rig, 10 * round)).collect();
    assert!(charges[0] < 17_000 && charges[5] > 35_000, "{charges:?}");
}

#[test]
fn one_tenants_dense_text_does_not_change_anothers_estimates() {
    let mut rig = Rig::new(Config::default(), vec![spec("a", 1_000_000)]);
    let job = |rig: &Rig, tenant: TenantId| Job {
        tenant,
        ..rig.job_for(Route::Completions, json!({"prompt": "plain looking words ".repeat(300)}))
    };
    let estimate = |rig: &mut Rig, tenant: TenantId| {
        let id = rig.submit(&job(rig, tenant));
        rig.running[&id].placement.prompt_tokens
    };
    let before = estimate(&mut rig, tenant(1));
    let dense = job(&rig, tenant(2));
    (0..50).for_each(|_| rig.scheduler.calibrate(rig.now, Some(dense.tenant), &dense.request, 0, 2500));
    assert_eq!(estimate(&mut rig, tenant(1)), before);
    assert!(estimate(&mut rig, tenant(2)).abs_diff(2500) < 50);
}

#[test]
fn a_chat_leaves_a_backend_that_has_become_slow_which_is_tried_again_later() {
    let mut rig = Rig::new(Config::default(), vec![spec("a", 100_000), spec("b", 100_000)]);
    rig.teach_speeds(1.0);
    let turn = |rig: &mut Rig, name: u32, slow: Option<BackendId>| {
        let id = rig.stream(&prompt(name, 4000), 48);
        let backend = rig.running[&id].backend;
        rig.play(id, 48, if Some(backend) == slow { 5.0 } else { 1.0 });
        backend
    };
    let home = turn(&mut rig, 1, None);
    assert_eq!([(); 5].map(|()| turn(&mut rig, 1, None)), [home; 5]);
    let later = [(); 4].map(|()| turn(&mut rig, 1, Some(home)));
    assert_ne!(later[3], home);

    rig.wait(600.0);
    assert!([2, 3].map(|name| turn(&mut rig, name, None)).contains(&home));
}

#[test]
fn a_ttft_target_paces_prefill_only_beside_a_token_gap_target() {
    for token_gap_target in [None, Some(0.02)] {
        let mut rig = Rig::new(Config { token_gap_target, ..with_target(30.0) }, vec![spec("a", 1_000_000)]);
        rig.teach_speeds(1.0);
        (0..20).for_each(|name| _ = rig.send(&prompt(name, 2000), 16));
        (0..1000).for_each(|_| rig.wait(0.01));
        let paced: f64 = rig.waited.values().map(|waited| waited[WaitCause::Pace]).sum();
        assert_eq!(paced > 0.0, token_gap_target.is_some());
    }
}

#[test]
fn under_a_target_first_tokens_that_have_not_come_outweigh_the_estimate_of_the_backlog() {
    let mut rig = Rig::new(with_target(4.0), vec![spec("a", 1_000_000)]);
    rig.teach_speeds(1.0);
    // Each prompt should take 0.5 s, and the engine returns nothing.
    let streams = [1, 2, 3].map(|name| {
        let id = rig.stream(&prompt(name, 10_000), 16);
        rig.wait(0.6);
        id
    });
    assert!(rig.waiting.contains_key(&streams[2]));
    streams[..2].iter().for_each(|&id| rig.progress(id, 1));
    assert!(rig.running.contains_key(&streams[2]));
}

#[test]
fn a_late_first_token_shows_that_the_prompts_behind_it_are_still_to_be_prefilled() {
    let mut rig = Rig::new(Config::default(), vec![spec("a", 1_000_000)]);
    rig.teach_speeds(1.0);
    let [first, ..] = [1, 2, 3].map(|name| {
        let id = rig.stream(&prompt(name, 10_000), 16);
        rig.wait(0.6);
        id
    });
    rig.progress(first, 1);
    let next = rig.stream(&prompt(4, 32), 16);
    rig.wait(0.55);
    assert!(rig.waiting.contains_key(&next));
}

#[test]
fn decode_speed_is_learned_in_tokens_where_an_event_holds_several() {
    let mut rig = Rig::new(Config::default(), vec![spec("a", 1_000_000)]);
    let id = rig.stream(&prompt(1, 32), 4000);
    for events in 1..=800 {
        rig.now += 0.04;
        rig.running.get_mut(&id).unwrap().report_progress(rig.now, events, 20.0);
        rig.wait(0.0);
    }
    let next = rig.stream(&prompt(2, 32), 16);
    let step_seconds = rig.running[&next].placement.step_seconds;
    assert!((0.009..0.011).contains(&step_seconds), "{step_seconds}");
}

/// A new gateway with a target of 2 s, whose engine's mean time for prefill is `too_long` times the truth.
fn after_full_batches(too_long: f64) -> Rig {
    let mut rig = Rig::new(with_target(2.0), vec![spec("a", 10_000_000)]);
    report(&mut rig, totals(too_long, 1.0));
    rig
}

fn totals(too_long: f64, millions_of_tokens: f64) -> EngineLoad {
    let tokens = 1e6 * millions_of_tokens;
    EngineLoad {
        prefill_seconds: Some(too_long * common::PREFILL_SECONDS_PER_TOKEN * tokens),
        prefill_tokens: Some(tokens),
        ..EngineLoad::default()
    }
}

#[test]
fn under_a_target_an_engine_that_keeps_up_overrules_its_own_mean_time_for_prefill() {
    for too_long in [5.0, 20.0, 100.0, 300.0, 450.0, 600.0, 2000.0] {
        let mut rig = after_full_batches(too_long);
        // Prefill takes half of the engine's time. No reply is streamed or ends, so nothing is timed.
        for name in 1..=500 {
            rig.send(&prompt(name, 100), 4000);
            rig.wait(0.01);
            if name % 100 == 0 {
                let running = Some(rig.running.len() as u32);
                let load = totals(too_long, 1.0 + f64::from(name) / 100.0);
                report(&mut rig, EngineLoad { waiting: Some(0), running, ..load });
            }
        }
        assert_eq!((rig.refused.len(), rig.waiting.len()), (0, 0), "{too_long} times too long");
    }
}

#[test]
fn under_a_target_one_early_first_token_overrules_the_engines_mean_time_for_prefill() {
    for too_long in [60.0, 120.0] {
        let mut rig = after_full_batches(too_long);
        let first = rig.stream(&prompt(0, 500), 4000);
        rig.wait(common::STEP_SECONDS + 500.0 * common::PREFILL_SECONDS_PER_TOKEN);
        rig.progress(first, 1);
        (1..=3).for_each(|name| _ = rig.send(&prompt(name, 500), 4000));
        assert_eq!(rig.running.len(), 4, "{too_long} times too long");
    }
}

#[test]
fn the_engines_mean_time_for_prefill_stands_while_the_engine_is_behind() {
    let mut rig = after_full_batches(60.0);
    (0..30).for_each(|name| _ = rig.send(&prompt(name, 500), 16));
    assert_eq!(rig.running.len(), 3);
    rig.wait(0.5);
    report(&mut rig, EngineLoad { waiting: Some(0), running: Some(1), ..totals(60.0, 1.0) });
    assert_eq!(rig.running.len(), 3);
}
