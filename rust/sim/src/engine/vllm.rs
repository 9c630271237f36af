//! vLLM's scheduler. Prefill and decode run in the same step, under one limit on its tokens (vLLM's
//! `token_budget`). Nothing is reserved for output: when no block is free, the newest sequence is preempted.

use super::state::State;

pub(super) fn schedule(state: &mut State) {
    let preemptions = state.totals.preemptions;
    let token_budget = continue_running(state);
    // vLLM admits nothing in a step in which it had to preempt.
    if state.totals.preemptions == preemptions {
        admit_waiting(state, token_budget);
    }
}

/// Schedules the running sequences, oldest first. Returns how many more tokens the step can compute.
fn continue_running(state: &mut State) -> u32 {
    let mut token_budget = state.config.prefill_chunk;
    let mut index = 0;
    while token_budget > 0
        && let Some(sequence) = state.running.get_mut(index)
    {
        if sequence.schedule(sequence.uncomputed().min(token_budget), &mut state.kv_cache) {
            sequence.publish(&mut state.kv_cache, false);
            token_budget -= sequence.scheduled;
            index += 1;
        } else {
            // The victim may be the sequence that asked, which ends the loop.
            let victim = state.preempt(state.running.len() - 1);
            state.waiting.push_front(victim);
        }
    }
    token_budget
}

fn admit_waiting(state: &mut State, mut token_budget: u32) {
    let mut from = 0;
    while token_budget > 0
        && let Some(index) = state.next_candidate(from)
    {
        let candidate = &state.waiting[index];
        let hit = candidate.look_up(&mut state.kv_cache);
        // The whole prompt has to fit, although only this chunk's blocks are taken now.
        if candidate.blocks_needed() - hit.blocks + hit.unreferenced > state.kv_cache.free() {
            break;
        }
        token_budget -= state.admit(index, token_budget);
        if let Some(admitted) = state.running.last_mut() {
            admitted.publish(&mut state.kv_cache, false);
        }
        from = index;
    }
}
