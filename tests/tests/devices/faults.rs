use tare_cuda::Kernel::*;
use tare_engine::{Backing, Engine, Error, Kernel, Plan, Split};
use tare_formats::{Spec, Weights};
use tare_quant::BlockType;
use tare_shim::{Shim, State};
use tare_tests::{BLOCKS_MODEL, expected_logits, fixtures, relative_error, tokens, tolerance};

use crate::{PATHS, all_logits, on_shim, options};

#[test]
fn a_broken_kernel_or_graph_is_caught_at_load_and_the_portable_path_answers() {
    let broken = |kernel| State { broken_kernel: Some(kernel), ..State::default() };
    let of_kernels = [
        ("moe", "projection", &[Project, ProjectFew, Accumulate, AccumulateFew, RoundInputs, Batch][..]),
        // Only the check's large values give this one any work.
        ("moe", "projection", &[Rescale]),
        ("moe", "attention", &[Store, Attend, Spread, AttendTiles]),
        ("moe", "feed-forward", &[Gate, GateFew]),
        ("moe", "experts", &[Choose, Mix, SortChoices, Grouped, Gather]),
        ("hybrid", "delta rule", &[Convolve, Delta, NormRuns]),
        ("hybrid", "unfused", &[Elementwise]),
        ("flash-next", "attention", &[AttendChosen]),
        ("flash-next", "unfused experts", &[TakeChoices]),
    ];
    let of_kernels =
        of_kernels.into_iter().flat_map(|(model, words, all)| all.iter().map(move |&it| (model, broken(it), words)));
    for (model, state, words) in of_kernels.chain([
        ("moe", State { broken_products: true, ..State::default() }, "projection"),
        ("moe", State { broken_graphs: true, ..State::default() }, "attention"),
        ("moe", State { failure: Some("no image"), ..State::default() }, "no image"),
    ]) {
        let shim = Shim::default();
        *shim.state() = state.clone();
        // Keys and values of two types have to be spread out.
        let mut options = options(Kernel::Auto, "f16", 64);
        options.settings.value_type = "bf16".parse().unwrap();
        let mut engine = on_shim(model, &options, &shim);
        assert_eq!(engine.kernel(), Kernel::Portable, "{state:?}");
        assert!(engine.fallback().unwrap().contains(words), "{state:?}: {:?}", engine.fallback());
        if model == "moe" {
            assert!(relative_error(&all_logits(&mut engine, &tokens(model)), &expected_logits(model)) < 0.005);
        }
    }
}

#[test]
fn the_check_goes_on_until_a_tiered_cache_has_retired_a_block() {
    for kernel in [Observe, ShiftBlocks] {
        let shim = Shim::default();
        shim.state().broken_kernel = Some(kernel);
        assert_eq!(on_shim("dense", &options(Kernel::Auto, "t2", 64), &shim).kernel(), Kernel::Portable, "{kernel:?}");
    }
}

#[test]
fn wrong_quantised_products_are_refused_on_either_path_with_the_way_to_rebuild() {
    let spec = Spec::open(fixtures().join(BLOCKS_MODEL)).unwrap();
    for kernel in PATHS {
        let shim = Shim::default();
        shim.state().broken_kernel = Some(Unpack);
        let loaded = crate::try_on_shim(&spec, &options(kernel, "f16", 64), shim);
        let message = loaded.err().unwrap().to_string();
        assert!(message.contains("weights wrongly") && message.contains("scripts/build-cuda"), "{message}");
    }
}

#[test]
fn steps_that_no_kernel_takes_go_by_the_portable_path_and_leave_the_others_tuned() {
    let config = std::fs::read(fixtures().join("dense/config.json")).unwrap();
    let mut config: serde_json::Value = serde_json::from_slice(&config).unwrap();
    config["head_dim"] = 24.into();
    let spec = Spec::of_config("odd heads", config.as_object().unwrap()).unwrap().with_only(BlockType::F16).unwrap();
    let shim = Shim::default();
    let [mut tuned, mut reference] = [Kernel::Tuned, Kernel::Reference].map(|kernel| {
        let mut settings = options(kernel, "f32", 4).settings;
        settings.backing = Backing::Random;
        settings.gpu = (kernel == Kernel::Tuned).then(Split::default);
        let driver = settings.gpu.map(|_| Box::new(shim.clone()) as _);
        Engine::from_plan(Plan::new(&spec, &settings).unwrap(), &Weights::sensitive(&spec).unwrap(), kernel, driver)
            .unwrap()
    });
    assert_eq!((tuned.kernel(), tuned.fallback()), (Kernel::Tuned, None));
    let tokens = &tokens("dense")[..12];
    let before = shim.state().seed;
    tolerance::F32.assert(&all_logits(&mut tuned, tokens), &all_logits(&mut reference, tokens), "heads of 24");
    assert!(shim.state().seed > before, "no kernel ran");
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
