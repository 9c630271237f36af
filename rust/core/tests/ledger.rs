//! The ledger against a count made afresh, after every step, from the requests in flight.

mod common;

use std::collections::{BTreeMap, BTreeSet};

use common::{Rig, backend_id, spec};
use kvgate_core::{Admission, BackendSpec, Config, Fault, TicketId};
use proptest::prelude::*;

const PIECE: usize = 32;
const BLOCK: usize = 16;
const BUDGETS: [u64; 2] = [700, 1500];
const NAMES: [&str; 2] = ["a", "b"];
const SLOTS: u32 = 6;

#[derive(Clone, Debug)]
enum Step {
    Send { pieces: Vec<u32>, max_tokens: u32 },
    FlightEnd { which: usize, how: u8 },
    Leave { which: usize },
    Restart { slot: usize },
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let request = (prop::collection::vec(0..2u32, 1..12), 1..200u32);
    let step = prop_oneof![
        10 => request.prop_map(|(pieces, max_tokens)| Step::Send { pieces, max_tokens }),
        7 => (0..64usize, 0..4u8).prop_map(|(which, how)| Step::FlightEnd { which, how }),
        1 => (0..64usize).prop_map(|which| Step::Leave { which }),
        1 => (0..2usize).prop_map(|slot| Step::Restart { slot }),
    ];
    prop::collection::vec(step, 1..150)
}

/// Each distinct piece once, and each output in whole blocks.
fn naive<'a>(requests: impl Iterator<Item = &'a (Vec<u32>, u32)> + Clone) -> u64 {
    let prefixes = requests.clone().flat_map(|(pieces, _)| (1..=pieces.len()).map(|end| &pieces[..end]));
    let outputs = requests.map(|&(_, max_tokens)| (max_tokens as usize).next_multiple_of(BLOCK));
    (prefixes.collect::<BTreeSet<_>>().len() * PIECE + outputs.sum::<usize>()) as u64
}

fn take_one<T>(requests: &mut BTreeMap<TicketId, T>, which: usize) -> Option<T> {
    let id = *requests.keys().nth(which % requests.len().max(1))?;
    requests.remove(&id)
}

proptest! {
    #![proptest_config(common::seeded(150))]

    #[test]
    fn the_ledger_is_exact_and_within_its_budget(steps in steps(), strict in any::<bool>()) {
        let admission = if strict { Admission::Strict } else { Admission::Predictive };
        let specs = [("a", BUDGETS[0]), ("b", BUDGETS[1])].map(|(name, budget)| {
            BackendSpec { max_sequences: Some(SLOTS), abort_lag: (0.0, 0.0), ..spec(name, budget) }
        });
        let mut rig = Rig::new(Config { admission, ..Config::default() }, specs.into());
        let mut sent = BTreeMap::new();
        for step in steps {
            match step {
                Step::Send { pieces, max_tokens } => {
                    let prompt: Vec<u32> = pieces.iter().flat_map(|&piece| [piece; PIECE]).collect();
                    sent.insert(rig.send(&prompt, max_tokens), (pieces, max_tokens));
                }
                Step::FlightEnd { which, how } => match take_one(&mut rig.running, which) {
                    Some(reservation) if how == 0 => reservation.unserved(),
                    Some(reservation) if how == 1 => reservation.fail(Fault::Broken),
                    Some(reservation) if how == 2 => reservation.finish(rig.now, Default::default()),
                    abandoned => drop(abandoned),
                },
                Step::Leave { which } => drop(take_one(&mut rig.waiting, which)),
                Step::Restart { slot } => rig.scheduler.note_process_gone(rig.now, backend_id(NAMES[slot])),
            }
            rig.wait(0.0625);
            prop_assert_eq!(rig.scheduler.queue_len(), rig.waiting.len());
            for (slot, budget) in BUDGETS.into_iter().enumerate() {
                let flights = rig.running.iter().filter(|(_, reservation)| reservation.backend == backend_id(NAMES[slot]));
                let (backend, expected) = (rig.backend(slot), naive(flights.clone().map(|(id, _)| &sent[id])));
                prop_assert_eq!(backend.in_flight_requests, flights.count());
                prop_assert!(backend.in_flight_sequences <= SLOTS);
                // Prediction rounds to blocks only at an output's limit.
                let slack = if strict { 0 } else { BLOCK as u64 * u64::from(SLOTS) };
                prop_assert!(backend.in_flight_tokens.abs_diff(expected) <= slack, "{backend:?} {expected}");
                prop_assert!(expected <= budget + slack && backend.cached_tokens <= budget);
            }
        }
        rig.waiting.clear();
        rig.running.clear();
        rig.wait(0.0625);
        prop_assert_eq!([0, 1].map(|slot| rig.backend(slot).in_flight_tokens), [0, 0]);
    }
}
