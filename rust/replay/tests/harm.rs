//! A quick slice of `make harm`, and the rules by which the search judges.

use kvgate_replay::harm::{Findings, Options, Trial};

/// Scenarios that are quick to simulate even in an unoptimized build.
const SLICE_SEEDS: [u64; 10] = [8, 9, 10, 11, 12, 18, 22, 23, 25, 26];
/// The limits of the slice: useful throughput against admission off, the fraction refused with a target and
/// no overload, and goodput against capacity.
const MIN_RATIO: f64 = 0.97;
const MAX_REFUSED_FRACTION: f64 = 0.01;
const MIN_GOODPUT: f64 = 0.85;

#[test]
fn admission_does_no_harm_in_a_slice_of_the_search() {
    for seed in SLICE_SEEDS {
        let trial = Trial::run(seed, &Options::default()).unwrap();
        assert!(trial.ratio() >= MIN_RATIO, "{trial:?}");
        assert!(trial.refused_with_target.is_none_or(|refused| refused <= MAX_REFUSED_FRACTION), "{trial:?}");
        assert!(trial.goodput.is_none_or(|goodput| goodput >= MIN_GOODPUT), "{trial:?}");
    }
}

#[test]
fn a_seed_fixes_its_figures_and_a_nudge_to_the_engines_hardly_moves_them() {
    let options = Options { noise_floor: true, ..Options::default() };
    let [first, again] = [(); 2].map(|()| Trial::run(SLICE_SEEDS[0], &options).unwrap());
    assert_eq!((first.useful_off, first.useful_on), (again.useful_off, again.useful_on));
    assert!(first.useful_off > 0.0 && (first.ratio() - 1.0).abs() < 0.01, "{first:?}");
}

#[test]
fn each_promise_is_broken_by_the_trials_that_miss_its_limit() {
    let good = Trial {
        seed: 0,
        description: String::new(),
        useful_off: 1.0,
        useful_on: 0.97,
        refused_with_target: Some(0.01),
        goodput: Some(0.85),
    };
    for (count, odd, broken) in [
        (1, Trial { useful_on: 0.9, ..good.clone() }, None),
        (2, Trial { useful_on: 0.96, ..good.clone() }, Some("in 99% of scenarios")),
        (1, Trial { useful_on: 0.89, ..good.clone() }, Some("never under 90%")),
        (1, Trial { refused_with_target: Some(0.011), ..good.clone() }, Some("at most 1% are refused")),
        (1, Trial { goodput: Some(0.84), ..good.clone() }, Some("at least 85% of capacity")),
    ] {
        let trials = [vec![odd; count], vec![good.clone(); 100 - count]].concat();
        let promises = Findings { trials, worst: 0 }.broken_promises();
        assert_eq!(promises.len(), usize::from(broken.is_some()), "{promises:?}");
        assert!(broken.is_none_or(|words| promises[0].contains(words)), "{promises:?}");
    }
}
