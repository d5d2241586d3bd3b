//! `tare check` on the shim. All of its cases take minutes there, so most tests take one.

use std::collections::BTreeSet;

use tare_cuda::Kernel;
use tare_engine::{Check, Comparison};
use tare_shim::{Shim, State};

fn on_shim(state: State) -> Check {
    Check::of_driver(move || {
        let shim = Shim::default();
        *shim.state() = state.clone();
        Box::new(shim)
    })
}

fn compared(name: &str, state: State) -> Comparison {
    let check = on_shim(state);
    let case = check.cases().unwrap().into_iter().find(|case| case.name == name).unwrap();
    check.compare(&case).unwrap().remove(0)
}

#[test]
fn it_has_a_case_for_every_family_that_runs() {
    let cases = on_shim(State::default()).cases().unwrap();
    let checked = BTreeSet::from_iter(cases.iter().map(|case| case.architecture()));
    let running = tare_models::families::ALL.iter().filter(|family| family.runs()).map(|family| family.model_types[0]);
    assert_eq!(checked, running.collect());
}

#[test]
fn sound_kernels_pass() {
    let comparison = compared("mistral with an f16 cache", State::default());
    assert!(comparison.failure.is_none() && comparison.error > Some(0.0), "{comparison:?}");
}

#[test]
fn a_kernel_that_fails_its_check_at_load_is_a_mismatch_though_the_portable_path_answers() {
    let comparison =
        compared("llama with an f32 cache", State { broken_kernel: Some(Kernel::Gate), ..State::default() });
    assert!(comparison.failure.as_ref().is_some_and(|it| it.contains("feed-forward")), "{comparison:?}");
}

/// The check at load has too few tokens for attention to come to a second tile of keys.
#[test]
fn a_fault_that_the_check_at_load_cannot_reach_is_caught() {
    let comparison =
        compared("llama with an f16 cache", State { removed_wait: Some((Kernel::AttendTiles, 3)), ..State::default() });
    assert!(comparison.failure.as_ref().is_some_and(|it| !it.contains("tuned")), "{comparison:?}");
}

#[test]
#[ignore = "it takes minutes"]
fn every_case_passes() {
    let check = on_shim(State::default());
    let mut failures = Vec::new();
    for case in check.cases().unwrap() {
        let comparison = check.compare(&case).unwrap().remove(0);
        println!("{comparison:?}");
        failures.extend(comparison.failure.is_some().then_some(comparison));
    }
    assert!(failures.is_empty(), "{failures:#?}");
}
