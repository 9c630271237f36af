//! A job in a split pool is admitted on both sides at once, and each side is released when its engine is.

mod common;

use common::{PREFILL_SECONDS_PER_TOKEN, Rig, STEP_SECONDS, backend_id, prompt, spec, tenant, with_target};
use kvgate_core::{
    BackendSpec, Config, Job, Refusal, Role, Route, SessionId, TicketId, Transfer, Usage, WaitCause,
};
use serde_json::json;

const BUDGET: u64 = 20_000;
const HANDOVER_SECONDS: f64 = 0.03;

/// A backend whose name begins with `p` prefills, and one with `d` decodes.
fn rig_of(config: Config, transfer: Transfer, names: &[&str]) -> Rig {
    let backend = |name: &&str| {
        let role = match name.as_bytes()[0] {
            b'p' => Role::Prefill,
            b'd' => Role::Decode,
            _ => Role::Whole,
        };
        BackendSpec { role, transfer, ..spec(name, BUDGET) }
    };
    Rig::new(config, names.iter().map(backend).collect())
}

fn is_split(rig: &Rig, id: TicketId) -> bool {
    rig.running[&id].prefill.is_some()
}

fn end_prefill(rig: &mut Rig, id: TicketId) {
    let prefill = rig.running.get_mut(&id).unwrap().prefill.take().unwrap();
    let tokens = prefill.placement.prompt_tokens - prefill.placement.matched_tokens;
    rig.now += STEP_SECONDS + tokens as f64 * PREFILL_SECONDS_PER_TOKEN;
    prefill.finish(rig.now, Usage::default());
    rig.wait(0.0);
}

/// Plays a split stream as far as its first token.
fn hand_over(rig: &mut Rig, id: TicketId) {
    end_prefill(rig, id);
    rig.now += HANDOVER_SECONDS;
    rig.progress(id, 1);
}

fn teach_costs(rig: &mut Rig) {
    for name in 0..24 {
        let id = rig.stream(&prompt(1000 + name, 2000 << (name % 3)), 10);
        hand_over(rig, id);
        rig.finish(id);
    }
}

fn charges(rig: &Rig) -> [u64; 2] {
    [0, 1].map(|slot| rig.backend(slot).in_flight_tokens)
}

#[test]
fn a_pair_waits_for_room_on_the_decode_side_and_charges_nothing_meanwhile() {
    let mut rig = rig_of(Config::default(), Transfer::Push, &["p", "d"]);
    let first = rig.stream(&prompt(1, 12_000), 10);
    hand_over(&mut rig, first);
    let second = rig.stream(&prompt(2, 12_000), 10);
    rig.wait(1.0);
    assert_eq!(rig.scheduler.wait_times(rig.now, second).unwrap().main_cause(), Some(WaitCause::Memory));
    assert_eq!(charges(&rig)[0], 0);
    rig.finish(first);
    assert!(is_split(&rig, second));
}

#[test]
fn a_prefill_backends_sequence_slots_bound_its_legs_only_if_the_operator_set_them() {
    for (max_sequences_is_cap, admitted) in [(false, 20), (true, 4)] {
        let with_role = |name, role| BackendSpec { role, transfer: Transfer::Push, ..spec(name, BUDGET) };
        let prefiller =
            BackendSpec { max_sequences: Some(4), max_sequences_is_cap, ..with_role("p", Role::Prefill) };
        let mut rig = Rig::new(Config::default(), vec![prefiller, with_role("d", Role::Decode)]);
        (0..20).for_each(|name| _ = rig.stream(&prompt(name, 100), 10));
        assert_eq!(rig.running.len(), admitted);
    }
}

#[test]
fn a_leg_that_is_pulled_may_have_the_room_of_one_that_will_end_during_its_prefill() {
    for (transfer, is_promised) in [(Transfer::Pull, true), (Transfer::Push, false)] {
        let with_role = |name, role, budget| BackendSpec { role, transfer, ..spec(name, budget) };
        let specs = vec![with_role("p", Role::Prefill, 1_000_000), with_role("d", Role::Decode, BUDGET)];
        let mut rig = Rig::new(Config::default(), specs);
        // One leg ends for each prefill.
        for name in 100..160 {
            let id = rig.stream(&prompt(name, 8000), 10);
            hand_over(&mut rig, id);
            rig.finish(id);
        }
        // The decode backend has room for two, and they are both still to be prefilled.
        let [.., third] = [1, 2, 3].map(|name| {
            let id = rig.stream(&prompt(name, 8000), 10);
            rig.wait(0.4);
            id
        });
        assert_eq!(rig.running.contains_key(&third), is_promised);
    }
}

#[test]
fn the_prefill_side_is_chosen_by_prefix_and_the_decode_side_by_memory() {
    let mut rig = rig_of(Config::default(), Transfer::Push, &["p1", "p2", "d1", "d2"]);
    let legs = |rig: &Rig, id| (rig.running[&id].prefill.as_ref().unwrap().backend, rig.running[&id].backend);
    let first = rig.stream(&prompt(1, 4000), 10);
    let (prefiller, decoder) = legs(&rig, first);
    hand_over(&mut rig, first);
    rig.finish(first);
    let other = rig.stream(&prompt(2, 1000), 10);
    assert_ne!(legs(&rig, other).0, prefiller);
    let large = rig.stream(&prompt(3, 12_000), 10);
    assert_eq!(legs(&rig, large).1, decoder);
    [other, large].into_iter().for_each(|id| hand_over(&mut rig, id));
    let again = rig.stream(&prompt(1, 4100), 10);
    assert_eq!(legs(&rig, again).0, prefiller);
    assert_ne!(legs(&rig, again).1, decoder);
}

#[test]
fn a_prefill_is_released_when_it_has_been_pushed_or_read() {
    for (transfer, is_held) in [(Transfer::Push, false), (Transfer::Pull, true)] {
        let mut rig = rig_of(Config::default(), transfer, &["p", "d"]);
        let id = rig.stream(&prompt(1, 4000), 1000);
        let [prefill, decode] = charges(&rig);
        assert!((4000..4100).contains(&prefill) && decode > 4100, "{prefill} and {decode}");
        end_prefill(&mut rig, id);
        rig.wait(10.0);
        assert_eq!(charges(&rig)[0] > 0, is_held);
        rig.progress(id, 1);
        assert_eq!(charges(&rig)[0], 0);
    }
}

#[test]
fn a_prefill_for_a_reply_that_is_not_streamed_is_held_for_the_learned_handover() {
    let mut rig = rig_of(Config::default(), Transfer::Pull, &["p", "d"]);
    teach_costs(&mut rig);
    let id = rig.send(&prompt(1, 4000), 1000);
    end_prefill(&mut rig, id);
    rig.wait(HANDOVER_SECONDS / 2.0);
    assert!(charges(&rig)[0] > 0);
    rig.wait(HANDOVER_SECONDS);
    assert_eq!(charges(&rig)[0], 0);
}

#[test]
fn both_sides_are_freed_whenever_and_in_whichever_order_the_legs_are_dropped() {
    for transfer in [Transfer::Push, Transfer::Pull] {
        for (stage, prefill_goes_first) in [(0, false), (0, true), (1, false), (2, false)] {
            let mut rig = rig_of(Config::default(), transfer, &["p", "d"]);
            for name in 0..3 {
                let id = rig.stream(&prompt(name, 4000), 10);
                match stage {
                    0 => {}
                    1 => end_prefill(&mut rig, id),
                    _ => hand_over(&mut rig, id),
                }
                let mut decode = rig.running.remove(&id).unwrap();
                let prefill = decode.prefill.take().filter(|_| !prefill_goes_first);
                drop(decode);
                rig.wait(0.0);
                prefill.into_iter().for_each(|prefill| prefill.finish(rig.now, Usage::default()));
                rig.wait(0.0);
                rig.wait(1.0);
                assert_eq!(charges(&rig), [0, 0]);
            }
        }
    }
}

#[test]
fn the_split_is_skipped_while_that_costs_less_than_it_stalls() {
    let mut rig = rig_of(Config::default(), Transfer::Pull, &["p", "d"]);
    teach_costs(&mut rig);
    let short = rig.stream(&prompt(1, 100), 10);
    assert!(!is_split(&rig, short));
    for name in 2..22 {
        let id = rig.stream(&prompt(name, 900), 10);
        hand_over(&mut rig, id);
    }
    let among_many = rig.stream(&prompt(30, 100), 10);
    assert!(is_split(&rig, among_many));
}

#[test]
fn a_prompt_that_the_decode_backend_has_cached_skips_the_split() {
    let mut rig = rig_of(Config::default(), Transfer::Pull, &["p", "d"]);
    teach_costs(&mut rig);
    let first = rig.stream(&prompt(1, 4000), 10);
    hand_over(&mut rig, first);
    rig.finish(first);
    let next_turn = rig.stream(&prompt(1, 4100), 10);
    assert!(!is_split(&rig, next_turn));
}

#[test]
fn with_prefill_saturated_a_target_is_met_by_decoding_alone_if_the_engine_can_and_refused_if_not() {
    for transfer in [Transfer::Pull, Transfer::Push] {
        let mut rig = rig_of(with_target(1.0), transfer, &["p", "d"]);
        teach_costs(&mut rig);
        for name in 0..30 {
            let id = rig.stream(&prompt(name, 100), 10);
            if is_split(&rig, id) {
                hand_over(&mut rig, id);
            } else {
                rig.now += STEP_SECONDS;
                rig.progress(id, 1);
            }
        }
        rig.scheduler.set_backends(vec![
            BackendSpec {
                role: Role::Prefill,
                transfer,
                max_sequences: Some(1),
                max_sequences_is_cap: true,
                ..spec("p", BUDGET)
            },
            BackendSpec { role: Role::Decode, transfer, ..spec("d", BUDGET) },
        ]);
        let (_blocking, late) = (rig.stream(&prompt(50, 2000), 10), rig.stream(&prompt(51, 2000), 10));
        rig.wait(0.2);
        assert!(rig.waiting.contains_key(&late));
        (0..10).for_each(|_| rig.wait(0.1));
        match transfer {
            Transfer::Pull => assert!(!is_split(&rig, late)),
            Transfer::Push => assert!(matches!(rig.refused[&late], Refusal::WouldBeLate { .. })),
        }
    }
}

#[test]
fn a_pool_that_pushes_needs_both_roles_unless_it_has_a_whole_backend() {
    let mut rig = rig_of(Config::default(), Transfer::Push, &["p", "d", "w"]);
    rig.scheduler.set_reported_up(rig.now, backend_id("p"), false);
    let id = rig.stream(&prompt(1, 100), 10);
    assert_eq!(rig.running[&id].backend, backend_id("w"));
    rig.scheduler.set_reported_up(rig.now, backend_id("w"), false);
    let job = rig.job(&prompt(2, 100), 10);
    assert!(matches!(rig.scheduler.submit(rig.now, &job), Err(Refusal::NoBackend)));
}

#[test]
fn the_last_backend_of_a_role_that_is_needed_is_not_ejected() {
    for (transfer, stays) in [(Transfer::Push, true), (Transfer::Pull, false)] {
        let mut rig = rig_of(Config::default(), transfer, &["p", "d1", "d2"]);
        (0..10).for_each(|_| rig.scheduler.record_failure(rig.now, backend_id("p")));
        assert_eq!(rig.backend(0).healthy, stays);
    }
}

#[test]
fn a_request_that_names_no_model_gets_a_pair_of_one_model() {
    let backend =
        |name: &str, role| BackendSpec { role, models: vec![name[..1].into()], ..spec(name, BUDGET) };
    let roles = [("a1", Role::Prefill), ("b1", Role::Decode), ("b2", Role::Prefill), ("a2", Role::Decode)];
    let mut rig = Rig::new(Config::default(), roles.map(|(name, role)| backend(name, role)).into());
    for name in 0..4 {
        let id =
            rig.submit(&rig.job_for(Route::Completions, json!({"model": null, "prompt": prompt(name, 100)})));
        let legs = (rig.running[&id].prefill.as_ref().unwrap().backend, rig.running[&id].backend);
        assert!([("a1", "a2"), ("b2", "b1")].map(|(p, d)| (backend_id(p), backend_id(d))).contains(&legs));
    }
}

#[test]
fn what_a_pair_cannot_serve_rightly_goes_to_a_whole_backend() {
    for (route, fields, is_for_pair) in [
        (Route::Completions, json!({"n": 2}), false),
        (Route::Completions, json!({"echo": true, "logprobs": 0}), false),
        (Route::Generate, json!({"return_logprob": true, "logprob_start_len": 0}), false),
        (Route::Generate, json!({"return_logprob": true, "logprob_start_len": -1}), true),
        (Route::Completions, json!({"echo": true}), true),
    ] {
        let names: &[&str] = if is_for_pair { &["p", "d"] } else { &["p", "d", "w"] };
        let mut rig = rig_of(Config::default(), Transfer::Push, names);
        for name in 0..5 {
            let mut body = fields.clone();
            (body["prompt"], body["input_ids"]) = (json!(prompt(name, 500)), json!(prompt(name, 500)));
            (body["max_tokens"], body["sampling_params"]) = (json!(1), json!({"max_new_tokens": 1}));
            let id = rig.submit(&rig.job_for(route, body));
            assert_eq!(is_split(&rig, id), is_for_pair, "{fields}");
        }
    }
}

#[test]
fn a_session_leaves_a_decode_backend_that_has_lost_its_prefill_backends() {
    let mut rig = rig_of(Config::default(), Transfer::Push, &["p", "d", "w"]);
    let turn = |rig: &mut Rig, down: &str, up: &str| {
        rig.scheduler.set_reported_up(rig.now, backend_id(up), true);
        rig.scheduler.set_reported_up(rig.now, backend_id(down), false);
        let session = Some(SessionId::named(tenant(1), b"s"));
        let id = rig.submit(&Job { session, ..rig.stream_job(&prompt(1, 100), 10) });
        rig.running[&id].backend
    };
    assert_eq!(turn(&mut rig, "w", "p"), backend_id("d"));
    assert_eq!(turn(&mut rig, "p", "w"), backend_id("w"));
}
