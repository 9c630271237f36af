//! vLLM's scheduler: one token budget for prefill and decode, nothing reserved for output, and preemption
//! of the newest sequence when a block is lacking.

use super::Engine;

pub(super) fn schedule(engine: &mut Engine) {
    let preemptions = engine.totals.preemptions;
    let token_budget = continue_running(engine);
    if engine.totals.preemptions == preemptions {
        admit_waiting(engine, token_budget);
    }
}

/// Returns what is left of the step's token budget.
fn continue_running(engine: &mut Engine) -> u32 {
    let mut token_budget = engine.config.prefill_chunk;
    let mut index = 0;
    while token_budget > 0
        && let Some(sequence) = engine.running.get_mut(index)
    {
        if sequence.schedule(sequence.uncomputed().min(token_budget), &mut engine.kv_cache) {
            sequence.publish(&mut engine.kv_cache, false);
            token_budget -= sequence.scheduled;
            index += 1;
        } else {
            // The victim may be the sequence that asked, which ends the loop.
            let victim = engine.preempt(engine.running.len() - 1);
            engine.waiting.push_front(victim);
        }
    }
    token_budget
}

fn admit_waiting(engine: &mut Engine, mut token_budget: u32) {
    let mut from = 0;
    while token_budget > 0
        && let Some(index) = engine.next_candidate(from)
    {
        let candidate = &engine.waiting[index];
        let hit = candidate.look_up(&mut engine.kv_cache);
        // The whole prompt has to fit, although only this chunk's blocks are taken now.
        if candidate.blocks_needed() - hit.blocks + hit.unreferenced > engine.kv_cache.free() {
            break;
        }
        token_budget -= engine.admit(index, token_budget);
        if let Some(admitted) = engine.running.last_mut() {
            admitted.publish(&mut engine.kv_cache, false);
        }
        from = index;
    }
}
