//! The admission that `docs/scheduling.md` works through. Change the page and this test together.

mod common;

use common::{Rig, backend_id, prompt, spec};
use kvgate_core::{Config, Job, PlacementReason, Route, TicketId, read_request};
use serde_json::json;

const SYSTEM_PROMPT: u32 = 0;

fn stream(rig: &mut Rig, parts: &[(u32, u32)]) -> TicketId {
    let tokens: Vec<u32> = parts.iter().flat_map(|&(name, tokens)| prompt(name, tokens)).collect();
    let body = json!({"model": "m", "prompt": tokens, "max_tokens": 512, "stream": true}).to_string();
    let job = Job::new(read_request(Route::Completions, body.as_bytes()).unwrap(), body.len(), rig.now);
    rig.submit(&job)
}

#[test]
fn the_manuals_example_has_the_figures_that_it_gives() {
    let mut rig = Rig::new(Config::default(), vec![spec("A", 10_000), spec("B", 10_000)]);
    let in_use = |rig: &Rig| [0, 1].map(|position| rig.backend(position).in_flight_tokens);
    let earlier: [&[(u32, u32)]; 3] =
        [&[(SYSTEM_PROMPT, 2048), (1, 1024)], &[(SYSTEM_PROMPT, 2048), (2, 1024)], &[(3, 6144)]];
    let [first, ..] = earlier.map(|parts| {
        let id = stream(&mut rig, parts);
        rig.wait(0.1);
        rig.running.get_mut(&id).unwrap().report_progress(rig.now, 128, 0.0);
        rig.wait(1.0);
        id
    });
    assert_eq!(in_use(&rig), [5120, 6656]);

    let admitted = stream(&mut rig, &[(SYSTEM_PROMPT, 2048), (4, 2048)]);
    let reservation = &rig.running[&admitted];
    assert_eq!(
        (reservation.backend, reservation.placement.reason),
        (backend_id("A"), PlacementReason::Prefix)
    );
    assert_eq!(in_use(&rig), [7680, 6656]);

    let held = stream(&mut rig, &[(SYSTEM_PROMPT, 2048), (5, 2048)]);
    rig.wait(1.0);
    assert!(rig.waiting.contains_key(&held));
    rig.finish(first);
    assert_eq!(in_use(&rig), [8704, 6656]);
}
