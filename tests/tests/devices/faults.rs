use tare_cuda::Kernel::{Accumulate, Attend, Gate, Gather, Grouped, Mix, Observe, Project, Route, Store};
use tare_engine::{Error, Kernel};
use tare_shim::{Shim, State};
use tare_tests::{expected_logits, relative_error, tokens};

use crate::{all_logits, on_shim, options};

#[test]
fn a_broken_kernel_or_graph_is_caught_at_load_and_the_portable_path_answers() {
    let broken = |kernel| State { broken_kernel: Some(kernel), ..State::default() };
    for (state, words) in [
        (broken(Project), "attention"),
        (broken(Store), "attention"),
        (broken(Attend), "attention"),
        (broken(Accumulate), "attention"),
        (broken(Gate), "feed-forward"),
        (broken(Route), "experts"),
        (broken(Mix), "experts"),
        (broken(Grouped), "experts"),
        (broken(Gather), "experts"),
        (State { broken_graphs: true, ..State::default() }, "attention"),
        (State { failure: Some("no image"), ..State::default() }, "no image"),
    ] {
        let shim = Shim::default();
        *shim.state() = state.clone();
        let mut engine = on_shim("moe", &options(Kernel::Auto, "f32", 64), &shim);
        assert_eq!(engine.kernel(), Kernel::Portable, "{state:?}");
        assert!(engine.fallback().unwrap().contains(words), "{state:?}: {:?}", engine.fallback());
        assert!(relative_error(&all_logits(&mut engine, &tokens("moe")), &expected_logits("moe")) < 0.005);
    }
}

#[test]
fn the_check_goes_on_until_a_tiered_cache_has_retired_a_block() {
    let shim = Shim::default();
    shim.state().broken_kernel = Some(Observe);
    assert_eq!(on_shim("dense", &options(Kernel::Auto, "t2", 64), &shim).kernel(), Kernel::Portable);
}

#[test]
fn a_shape_that_the_kernels_cannot_take_runs_on_the_portable_path() {
    let engine = on_shim("llama", &options(Kernel::Auto, "f32", 64), &Shim::default());
    assert_eq!(engine.kernel(), Kernel::Portable);
    assert!(engine.fallback().unwrap().contains("head size"), "{:?}", engine.fallback());
}

#[test]
fn running_out_of_gpu_memory_is_an_error_with_the_plan_beside_it() {
    let shim = Shim::default();
    let mut engine = on_shim("dense", &options(Kernel::Auto, "f16", 64), &shim);
    let (mut sequence, planned) = (engine.sequence().unwrap(), engine.plan().gpu_bytes());
    shim.state().failure = Some("DriverError(CUDA_ERROR_OUT_OF_MEMORY, \"out of memory\")");
    let error = engine.feed(&mut sequence, &[1, 2]).unwrap_err();
    assert!(matches!(error, Error::GpuFull(_)) && error.to_string().contains(&planned.to_string()), "{error}");
    shim.state().failure = Some("DriverError(CUDA_ERROR_LAUNCH_FAILED)");
    assert!(matches!(engine.feed(&mut sequence, &[1, 2]), Err(Error::Tensor(_))));
    shim.state().failure = None;
    assert!(
        relative_error(engine.feed(&mut sequence, &tokens("dense")[..1]).unwrap(), &expected_logits("dense")[..320])
            < 2e-3
    );
}
