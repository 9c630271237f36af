//! The order in which many tenants' requests are served and refused.

mod common;

use std::collections::HashMap;

use common::{Rig, prompt, spec};
use kvgate_core::{BackendSpec, Config, Job, Priority, Route, TicketId, read_request};
use proptest::prelude::*;
use serde_json::json;

const CLASSES: [Priority; 3] = [Priority::High, Priority::Normal, Priority::Low];
const MODELS: [&str; 2] = ["m", "n"];

fn backend(name: &str, models: &[&str], slots: u32) -> BackendSpec {
    let models = models.iter().map(|&model| model.into()).collect();
    BackendSpec { models, max_sequences: Some(slots), ..spec(name, 100_000) }
}

/// Every request is the same work, and shares no prefix.
fn send(rig: &mut Rig, model: &str, class: Priority, tenant: u64) -> TicketId {
    let name = (rig.waiting.len() + rig.running.len() + rig.refused.len()) as u32;
    let body = json!({"model": model, "prompt": prompt(name, 32), "max_tokens": 1}).to_string();
    let job = Job::new(read_request(Route::Completions, body.as_bytes()).unwrap(), body.len(), rig.now);
    rig.submit(&Job { priority: class, tenant: common::tenant(tenant), ..job })
}

proptest! {
    #![proptest_config(common::seeded(100))]

    #[test]
    fn tenants_take_turns_within_a_class_whatever_model_they_ask_for(
        requests in prop::collection::vec((0..2usize, 0..3usize, 1..6u64), 1..60),
    ) {
        let mut rig = Rig::new(Config::default(), vec![backend("a", &MODELS, 1)]);
        let mut running = send(&mut rig, "m", Priority::Low, 0);
        let (mut expected, mut sent) = (Vec::new(), HashMap::new());
        for (model, class, tenant) in requests {
            let nth = *sent.entry((class, tenant)).and_modify(|count| *count += 1).or_insert(1);
            expected.push((class, nth, send(&mut rig, MODELS[model], CLASSES[class], tenant)));
        }
        expected.sort_unstable();
        for (_, _, next) in expected {
            rig.finish(running);
            prop_assert_eq!(rig.running.keys().collect::<Vec<_>>(), [&next]);
            running = next;
        }
    }
}

#[test]
fn one_step_fills_a_model_from_every_tenant_while_another_model_is_full() {
    let mut rig = Rig::new(Config::default(), vec![backend("a", &["m"], 1), backend("b", &["n"], 1)]);
    for tenant in 0..30 {
        send(&mut rig, "m", Priority::High, tenant % 10);
        send(&mut rig, "n", Priority::Low, tenant % 10);
    }
    rig.scheduler.set_backends(vec![backend("a", &["m"], 1), backend("b", &["n"], 30)]);
    rig.wait(0.0);
    assert_eq!([0, 1].map(|slot| rig.backend(slot).in_flight_requests), [1, 30]);
}

#[test]
fn a_full_queue_drops_the_last_of_the_longest_lane_in_the_lowest_class() {
    let mut rig = Rig::new(Config { queue_size: 6, ..Config::default() }, vec![backend("a", &["m"], 1)]);
    send(&mut rig, "m", Priority::High, 0);
    let heavy = [1; 4].map(|tenant| send(&mut rig, "m", Priority::Normal, tenant));
    let low = send(&mut rig, "m", Priority::Low, 2);
    for tenant in 3..6 {
        send(&mut rig, "m", Priority::Normal, tenant);
    }
    assert_eq!(rig.refused.keys().collect::<Vec<_>>(), [&heavy[3], &low]);
}

#[test]
fn every_tenant_is_refused_when_its_model_goes() {
    let mut rig = Rig::new(Config::default(), vec![backend("a", &["m"], 1)]);
    for tenant in 0..9 {
        send(&mut rig, "m", Priority::Normal, tenant % 3);
    }
    rig.scheduler.set_backends(vec![backend("b", &["n"], 1)]);
    rig.wait(0.0);
    assert_eq!((rig.refused.len(), rig.waiting.len()), (8, 0));
}

#[test]
fn a_request_that_fits_passes_sixty_tenants_whose_requests_do_not() {
    let mut rig = Rig::new(Config::default(), vec![spec("a", 1000)]);
    for tenant in 0..=60 {
        rig.submit(&Job { tenant: common::tenant(tenant), ..rig.job(&prompt(1000 + tenant as u32, 600), 1) });
    }
    let small = send(&mut rig, "m", Priority::Normal, 61);
    assert!(rig.running.contains_key(&small) && rig.waiting.len() == 60);
}
