//! SGLang's scheduler: a step is all prefill or all decode, admission reserves a share of each sequence's
//! output limit, and sequences are retracted when that share proves too small.
//!
//! The radix tree is modelled by the hashed-block pool, which evicts in the same order: leaves, oldest first.

use std::cmp::Reverse;

use super::sequence::Sequence;
use super::state::State;

/// The share of the output limits that an idle engine expects to be used.
pub(super) const INITIAL_RATIO: f64 = 0.7;
const LEAST_RATIO: f64 = INITIAL_RATIO * 0.14;
const RATIO_DECAY: f64 = (INITIAL_RATIO - LEAST_RATIO) / 600.0;
/// No sequence is expected to need more output than this.
const OUTPUT_CLIP: u32 = 4096;
/// After a retraction, each survivor is expected to go on for this many tokens.
const RETRACTION_MARGIN: f64 = 20.0;

pub(super) fn schedule(state: &mut State, new_token_ratio: &mut f64) {
    if !prefill(state, *new_token_ratio) {
        decode(state, new_token_ratio);
    }
}

fn expected_output(sequence: &Sequence) -> f64 {
    (sequence.max_tokens - sequence.generated).min(OUTPUT_CLIP).into()
}

/// Forms a prefill batch, if it can.
fn prefill(state: &mut State, new_token_ratio: f64) -> bool {
    let page = state.config.block_size;
    let mut token_budget = state.config.prefill_chunk;
    let mut reserved = 0.0;
    for sequence in &mut state.running {
        if sequence.decoding {
            let ratio = if sequence.ignore_eos { 1.0 } else { new_token_ratio };
            reserved += ratio * expected_output(sequence);
        } else if sequence.schedule(sequence.uncomputed().min(token_budget), &mut state.kv_cache) {
            // A chunked prompt goes on first. Nothing has decoded since it was admitted, so it still fits.
            token_budget -= sequence.scheduled;
            reserved += expected_output(sequence);
        }
    }

    let mut from = 0;
    while token_budget > 0
        && let Some(index) = state.next_candidate(from)
    {
        let candidate = &state.waiting[index];
        let hit = candidate.look_up(&mut state.kv_cache);
        let room = f64::from((state.kv_cache.free() - hit.unreferenced) * page) - reserved;
        let output = expected_output(candidate);
        let need = f64::from(candidate.len() - hit.blocks * page + page) + output;
        // A prompt within a page of the pool's size fails the test even alone, and would wait for ever.
        if need >= room && !state.running.is_empty() {
            break;
        }
        token_budget -= state.admit(index, token_budget);
        reserved += output;
        from = index;
    }

    // The tree learns of a prefix only after its batch has run, so twins in one batch are each computed.
    for sequence in state.running.iter_mut().filter(|sequence| sequence.scheduled > 0) {
        sequence.publish(&mut state.kv_cache, true);
    }
    token_budget < state.config.prefill_chunk
}

fn decode(state: &mut State, new_token_ratio: &mut f64) {
    let before = state.running.len();
    while state.running.iter().map(Sequence::blocks_needed).sum::<u32>() > state.kv_cache.free()
        && let Some((index, _)) = (state.running.iter().enumerate())
            .min_by_key(|(_, sequence)| (sequence.generated, Reverse(sequence.prompt)))
    {
        let victim = state.preempt(index);
        state.waiting.push_back(victim);
    }

    *new_token_ratio = if state.running.len() < before {
        let total = |of: fn(&Sequence) -> u32| state.running.iter().map(of).map(f64::from).sum::<f64>();
        let expected = total(|sequence| sequence.generated) + RETRACTION_MARGIN * state.running.len() as f64;
        (expected / (total(|sequence| sequence.max_tokens) + 1.0)).min(1.0)
    } else {
        (*new_token_ratio - RATIO_DECAY).max(LEAST_RATIO)
    };

    for sequence in &mut state.running {
        let fits = sequence.schedule(1, &mut state.kv_cache);
        debug_assert!(fits, "retraction left a block for every survivor");
    }
}
