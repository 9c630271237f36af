//! The index against a plain list of pieces.

mod common;

use kvgate_core::{PieceChain, PrefixIndex, Time, stable_hash};
use proptest::prelude::*;

const PIECE: u64 = 10;

#[derive(Clone, Debug)]
enum Step {
    Pin(Vec<u8>),
    Unpin { which: usize, computed: bool },
    Shrink { pieces: u64 },
    Expire { age: u32 },
    Forget,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        8 => prop::collection::vec(0..3u8, 0..9).prop_map(Step::Pin),
        8 => (0..64usize, prop::bool::weighted(0.8)).prop_map(|(which, computed)| Step::Unpin { which, computed }),
        2 => (0..30u64).prop_map(|pieces| Step::Shrink { pieces }),
        1 => (0..30u32).prop_map(|age| Step::Expire { age }),
        1 => Just(Step::Forget),
    ];
    prop::collection::vec(step, 1..120)
}

struct Piece {
    /// The prompt up to its end.
    prefix: Vec<u8>,
    pins: u32,
    computed: bool,
    last_used: Time,
}

/// Unpinned pieces are evicted from the front.
#[derive(Default)]
struct Naive(Vec<Piece>);

impl Naive {
    fn tokens(&self, counts: impl Fn(&Piece) -> bool) -> u64 {
        PIECE * self.0.iter().filter(|piece| counts(piece)).count() as u64
    }

    fn pin(&mut self, prompt: &[u8]) {
        for prefix in (1..=prompt.len()).map(|end| &prompt[..end]) {
            match self.0.iter_mut().find(|piece| piece.prefix == prefix) {
                Some(piece) => piece.pins += 1,
                None => self.0.push(Piece {
                    prefix: prefix.into(),
                    pins: 1,
                    computed: false,
                    last_used: Time::START,
                }),
            }
        }
    }

    fn unpin(&mut self, prompt: &[u8], computed: bool, now: Time) {
        for end in (1..=prompt.len()).rev() {
            let old = self.0.remove(self.0.iter().position(|piece| piece.prefix == prompt[..end]).unwrap());
            self.0.push(Piece {
                pins: old.pins - 1,
                computed: old.computed || computed,
                last_used: now,
                ..old
            });
        }
        self.0.retain(|piece| piece.pins > 0 || piece.computed);
    }
}

fn with_chain<T>(prompt: &[u8], work: impl FnOnce(PieceChain) -> T) -> T {
    let hashes: Vec<u64> = (1..=prompt.len()).map(|end| stable_hash(&prompt[..end])).collect();
    let ends: Vec<u32> = (1..=prompt.len() as u32).map(|end| end * PIECE as u32).collect();
    work(PieceChain { hashes: &hashes, ends: &ends })
}

proptest! {
    #![proptest_config(common::seeded(300))]

    #[test]
    fn the_index_holds_and_forgets_what_a_list_would(steps in steps()) {
        let (mut index, mut naive) = (PrefixIndex::default(), Naive::default());
        let (mut pins, mut prompts) = (Vec::new(), Vec::new());
        for (now, step) in steps.into_iter().enumerate() {
            let now = Time::from_seconds(now as f64);
            match step {
                Step::Pin(prompt) => {
                    naive.pin(&prompt);
                    pins.push((with_chain(&prompt, |chain| index.pin(chain)), prompt.clone()));
                    prompts.push(prompt);
                }
                Step::Unpin { .. } if pins.is_empty() => {}
                Step::Unpin { which, computed } => {
                    let (pin, prompt) = pins.swap_remove(which % pins.len());
                    index.unpin(pin, computed, now);
                    naive.unpin(&prompt, computed, now);
                }
                Step::Shrink { pieces } => {
                    index.shrink(pieces * PIECE);
                    while naive.tokens(|piece| piece.pins == 0) > pieces * PIECE {
                        naive.0.remove(naive.0.iter().position(|piece| piece.pins == 0).unwrap());
                    }
                }
                Step::Expire { age } => {
                    index.expire(now - f64::from(age));
                    naive.0.retain(|piece| piece.pins > 0 || piece.last_used > now - f64::from(age));
                }
                Step::Forget => {
                    index.forget();
                    naive.0.retain(|piece| piece.pins > 0);
                    naive.0.iter_mut().for_each(|piece| piece.computed = false);
                }
            }
            prop_assert_eq!(index.pinned(), naive.tokens(|piece| piece.pins > 0));
            prop_assert_eq!(index.cached(), naive.tokens(|piece| piece.pins == 0));
            prop_assert!(index.nodes() <= naive.0.len());
            for prompt in &prompts {
                let found = with_chain(prompt, |chain| index.find(chain));
                prop_assert_eq!(found.tokens, naive.tokens(|piece| prompt.starts_with(&piece.prefix)));
                prop_assert_eq!(found.pinned, naive.tokens(|p| p.pins > 0 && prompt.starts_with(&p.prefix)));
            }
        }
    }
}

#[test]
fn branching_prompts_and_short_outputs_leave_no_nodes_behind() {
    let mut index = PrefixIndex::default();
    for number in 0..100_000u32 {
        let prompt: Vec<u8> = (0..12).map(|digit| (number >> (2 * digit)) as u8 & 3).collect();
        let pin = with_chain(&prompt, |chain| index.pin(chain));
        index.unpin(pin, true, Time::from_seconds(number.into()));
        index.add_output_tokens(3, Time::from_seconds(number.into()));
        index.shrink(1000 * PIECE);
        assert!(index.nodes() <= 1000 && index.cached() <= 1000 * PIECE);
    }
}
