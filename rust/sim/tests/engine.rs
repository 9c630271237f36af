//! The engine's promises, checked one step at a time.

use std::collections::BTreeMap;
use std::time::Duration;

use kvgate_sim::EngineKind::{self, Sglang, Vllm};
use kvgate_sim::text::{Reply, Token};
use kvgate_sim::{Engine, Finish, Progress, Rejection, SimConfig, Submission};
use proptest::prelude::*;

fn engine(engine: EngineKind, kv_tokens: u32) -> Engine {
    Engine::new(SimConfig { engine, kv_tokens, ..SimConfig::default() }).unwrap()
}

/// Prompts of one family are prefixes of each other.
fn prompt(family: u32, length: u32) -> Vec<Token> {
    (0..length).map(|position| family << 16 | position).collect()
}

fn submission(id: u64, prompt: &[Token], output: u32) -> Submission<'_> {
    let reply = Reply { length: output, seed: id as u32 };
    Submission {
        id,
        prompt,
        adapter: None,
        cache_salt: "",
        max_tokens: Some(output),
        reply,
        ignore_eos: false,
    }
}

fn step(engine: &mut Engine) -> (Duration, Vec<u64>) {
    let mut progress = Vec::new();
    let duration = engine.step(&mut progress).unwrap();
    (duration, progress.iter().map(|progress| progress.id).collect())
}

/// Steps until idle, and returns everything reported.
fn drain(engine: &mut Engine) -> Vec<Progress> {
    let mut progress = Vec::new();
    assert!((0..100_000).any(|_| engine.step(&mut progress).is_none()), "the engine is stuck");
    progress
}

fn run(engine: &mut Engine, submission: Submission<'_>) -> Progress {
    engine.submit(&submission).unwrap();
    drain(engine).pop().unwrap()
}

#[test]
fn a_step_costs_its_prefill_chunk_or_its_decoding_context() {
    let mut engine = Engine::new(SimConfig { sequence_us: 7.0, ..SimConfig::default() }).unwrap();
    engine.submit(&submission(1, &prompt(1, 2999), 2)).unwrap();
    assert_eq!(step(&mut engine), (Duration::from_micros(12_000 + 2048 * 50), vec![]));
    assert_eq!(step(&mut engine), (Duration::from_micros(12_000 + 951 * 50), vec![1]));
    assert_eq!(step(&mut engine), (Duration::from_micros(12_000 + 360 + 7), vec![1]));
    assert_eq!(engine.step(&mut Vec::new()), None);
}

#[test]
fn a_hit_is_whole_blocks_before_the_last_token_with_the_same_salt_and_adapter() {
    for kind in [Vllm, Sglang] {
        let mut engine = engine(kind, 4096);
        let text = prompt(1, 100);
        assert_eq!(run(&mut engine, submission(1, &text, 1)).cached, 0);
        assert_eq!(run(&mut engine, submission(2, &text, 1)).cached, 96);
        assert_eq!(run(&mut engine, submission(3, &text[..96], 1)).cached, 80);
        assert_eq!(run(&mut engine, Submission { cache_salt: "salt", ..submission(4, &text, 1) }).cached, 0);
        assert_eq!(run(&mut engine, Submission { adapter: Some(0), ..submission(5, &text, 1) }).cached, 0);
    }
}

#[test]
fn generated_tokens_are_cached_for_the_next_turn() {
    for kind in [Vllm, Sglang] {
        let mut engine = engine(kind, 4096);
        let mut text = prompt(1, 30);
        let first = submission(1, &text, 70);
        let reply = first.reply;
        run(&mut engine, first);
        text.extend((0..70).map(|position| reply.token(position)));
        assert_eq!(run(&mut engine, submission(2, &text, 1)).cached, 96);
    }
}

#[test]
fn the_oldest_sequence_is_evicted_first_and_from_its_tail() {
    let mut engine = engine(Vllm, 11 * 16);
    for family in 1..=3 {
        run(&mut engine, submission(family.into(), &prompt(family, 64), 1));
    }
    assert_eq!(run(&mut engine, submission(4, &prompt(1, 49), 1)).cached, 32);
}

#[test]
fn vllm_preempts_the_newest_sequence_and_still_finishes_all() {
    let mut engine = engine(Vllm, 1024);
    for id in 0..3 {
        engine.submit(&submission(id, &prompt(id as u32, 300), 200)).unwrap();
    }
    let survivors = (0..200).map(|_| step(&mut engine).1).find(|batch| batch.len() < 3);
    assert_eq!(survivors, Some(vec![0, 1]));
    assert_eq!(engine.stats().preemptions, 1);
    drain(&mut engine);
    assert_eq!(engine.stats().generated_tokens, 600);
    assert_eq!(engine.stats().prompt_tokens, 900, "a resumed prompt is not counted again");
}

#[test]
fn a_waiting_sequence_that_does_not_fit_blocks_those_behind_it() {
    for kind in [Vllm, Sglang] {
        let mut engine = engine(kind, 1024);
        for (id, length) in [(1, 600), (2, 600), (3, 10)] {
            engine.submit(&submission(id, &prompt(id as u32, length), 8)).unwrap();
        }
        assert_eq!(step(&mut engine).1, [1]);
    }
}

#[test]
fn only_sglang_lets_a_large_output_limit_lower_concurrency() {
    for (kind, admitted) in [(Vllm, 8), (Sglang, 2)] {
        let mut engine = engine(kind, 10_000);
        for id in 0..8 {
            engine
                .submit(&Submission { max_tokens: None, ..submission(id, &prompt(id as u32, 100), 8) })
                .unwrap();
        }
        assert_eq!(step(&mut engine).1.len(), admitted);
    }
}

#[test]
fn only_vllm_decodes_while_it_prefills() {
    for (kind, batch) in [(Vllm, vec![1, 2]), (Sglang, vec![2])] {
        let mut engine = engine(kind, 4096);
        engine.submit(&submission(1, &prompt(1, 50), 8)).unwrap();
        step(&mut engine);
        engine.submit(&submission(2, &prompt(2, 50), 8)).unwrap();
        assert_eq!(step(&mut engine).1, batch);
    }
}

#[test]
fn sglang_retracts_when_outputs_run_to_their_limit_unless_ignore_eos_reserved_them() {
    for ignore_eos in [false, true] {
        let mut engine = engine(Sglang, 2048);
        for id in 0..12 {
            engine.submit(&Submission { ignore_eos, ..submission(id, &prompt(id as u32, 20), 600) }).unwrap();
        }
        drain(&mut engine);
        assert_eq!(engine.stats().preemptions > 0, !ignore_eos);
        assert_eq!(engine.stats().generated_tokens, 12 * 600);
    }
}

#[test]
fn a_request_without_an_adapter_slot_is_skipped_and_loads_cost_time() {
    let config = SimConfig { adapter_slots: 2, step_ms: 0.0, prefill_us: 0.0, ..SimConfig::default() };
    let mut engine = Engine::new(config).unwrap();
    for (id, adapter) in [Some(0), Some(1), Some(2), Some(0), None].into_iter().enumerate() {
        engine.submit(&Submission { adapter, ..submission(id as u64, &prompt(1, 8), 1) }).unwrap();
    }
    assert_eq!(step(&mut engine), (Duration::from_millis(100), vec![0, 1, 3, 4]));
    assert_eq!(step(&mut engine), (Duration::from_millis(50), vec![2]));
}

#[test]
fn each_engine_has_its_own_rule_for_a_request_that_exceeds_the_context() {
    use Rejection::{OutputTooLong, PromptTooLong};
    for (engine, length, max_tokens, expected) in [
        (Vllm, 250, 100, Ok(6)),
        (Vllm, 256, 1, Err(PromptTooLong { prompt: 256, limit: 255 })),
        (Vllm, 5, 257, Err(OutputTooLong { prompt: 5, max_tokens: 257, context: 256 })),
        (Sglang, 250, 6, Ok(6)),
        (Sglang, 250, 7, Err(OutputTooLong { prompt: 250, max_tokens: 7, context: 256 })),
        (Sglang, 251, 1, Err(PromptTooLong { prompt: 251, limit: 250 })),
    ] {
        let mut engine =
            Engine::new(SimConfig { engine, max_model_len: 256, ..SimConfig::default() }).unwrap();
        let outcome = engine.submit(&submission(1, &prompt(1, length), max_tokens));
        assert_eq!(outcome.map(|()| drain(&mut engine).len()), expected);
    }
}

#[test]
fn events_hold_one_token_first_and_then_several() {
    let mut engine = Engine::new(SimConfig { tokens_per_event: 4, ..SimConfig::default() }).unwrap();
    engine.submit(&Submission { max_tokens: Some(11), ..submission(1, &prompt(1, 8), 99) }).unwrap();
    let seen: Vec<_> =
        drain(&mut engine).iter().map(|progress| (progress.generated, progress.finish)).collect();
    assert_eq!(seen, [(1, None), (5, None), (9, None), (11, Some(Finish::Length))]);
}

#[test]
fn a_bad_setting_is_named() {
    for (json, message) in [
        (r#"{"block_size": 0}"#, "block_size must be at least 1, got 0"),
        (r#"{"step_ms": -1}"#, "step_ms must be between 0 and 1000000, got -1"),
        (r#"{"kv_tokens": 20}"#, "kv_tokens must be 32 to 268435456 with blocks of 16, got 20"),
        (r#"{"adapters": ["a", "a"]}"#, r#"adapters must each have a name of their own, got "a""#),
    ] {
        assert_eq!(
            serde_json::from_str::<SimConfig>(json).unwrap().validate().unwrap_err().to_string(),
            message
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]
    #[test]
    fn every_accepted_submission_ends_once_and_returns_its_blocks(
        engine in prop::sample::select(vec![Vllm, Sglang]),
        block_size in prop::sample::select(vec![1, 4, 16]),
        prefill_chunk in 3..200u32,
        actions in prop::collection::vec((0..3u32, 1..260u32, 0..120u32, 0..4usize, 0..30, 0..80u64), 1..40),
    ) {
        let config = SimConfig { engine, block_size, prefill_chunk, kv_tokens: 256, adapter_slots: 2, ..SimConfig::default() };
        let mut engine = Engine::new(config).unwrap();
        let (mut open, mut progress) = (BTreeMap::new(), Vec::new());
        for (id, (family, length, output, adapter, steps, victim)) in (0..).zip(actions) {
            let text = prompt(family, length);
            if engine.submit(&Submission { adapter: adapter.checked_sub(1), ..submission(id, &text, output) }).is_ok() {
                open.insert(id, 0);
            }
            for _ in 0..steps {
                engine.step(&mut progress);
            }
            engine.abort(victim);
            open.remove(&victim);
        }
        progress.extend(drain(&mut engine));
        for ended in progress.iter().filter(|progress| progress.finish.is_some()) {
            open.entry(ended.id).and_modify(|endings| *endings += 1);
        }
        prop_assert!(open.values().all(|&endings| endings == 1));
        prop_assert_eq!(engine.stats().used_tokens, 0);
    }
}

#[test]
fn each_engine_times_prefill_in_its_own_way_and_a_pause_counts() {
    // One step of 10 ms, 200 tokens at 1 ms and a pause of 90 ms. vLLM counts it once for each request.
    for (kind, prefill_seconds) in [(Vllm, 0.6), (Sglang, 0.3)] {
        let config = SimConfig {
            engine: kind,
            step_ms: 10.0,
            prefill_us: 1e3,
            context_us: 0.0,
            ..SimConfig::default()
        };
        let mut engine = Engine::new(config).unwrap();
        for id in [1, 2] {
            engine.submit(&submission(id, &prompt(id as u32, 100), 4)).unwrap();
        }
        engine.pause(Duration::from_millis(90));
        assert_eq!(step(&mut engine).0, Duration::from_millis(300));
        assert_eq!(engine.stats().timings.prefill_tokens, 0, "the step has not ended yet");
        drain(&mut engine);
        let timings = engine.stats().timings;
        assert_eq!((timings.prefill_tokens, timings.token_gaps), (200, 6));
        assert!((timings.prefill_seconds - prefill_seconds).abs() < 1e-9, "{timings:?}");
        assert!((timings.token_gap_seconds - 0.06).abs() < 1e-9, "{timings:?}");
    }
}
