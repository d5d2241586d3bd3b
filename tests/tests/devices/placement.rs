use tare_engine::{CacheCheck, Engine, Error, Kernel, Spec};
use tare_formats::Weights;
use tare_plan::{CpuExperts, Plan, Split};
use tare_shim::Shim;
use tare_tests::tolerance::{self, Tolerance};
use tare_tests::{
    BLOCKS_MODEL, FP8_MODEL, RARE_BLOCKS_MODEL, expected_logits, fixtures, tokens, write_zero_checkpoint,
};

use crate::{PATHS, all_logits, load, on_shim, options};

const fn offload(layers: Option<usize>, cpu_moe: bool) -> Option<Split> {
    Some(Split { gpu_layers: layers, cpu_experts: if cpu_moe { CpuExperts::All } else { CpuExperts::None } })
}

#[test]
fn every_split_matches_transformers_and_puts_on_each_device_what_the_plan_says() {
    // `moe` is in f16: a layer's attention, a dense feed-forward, four experts with their router, and the head.
    let (attention, dense) = (2 * 64 * (128 + 64 + 64 + 128), 2 * 3 * 64 * 96);
    let (experts, head) = (2 * 4 * (3 * 64 * 32 + 64), 2 * 320 * 64);
    let splits = [
        (None, 3 * attention + dense + 2 * experts + head, [true, true, true]),
        (offload(None, true), 3 * attention + dense + head, [true, true, true]),
        (offload(Some(1), false), attention + experts + head, [false, false, true]),
        (offload(Some(2), true), 2 * attention + dense + head, [false, true, true]),
        (offload(Some(99), false), 3 * attention + dense + 2 * experts + head, [true, true, true]),
    ];
    let (tokens, expected) = (tokens("moe"), expected_logits("moe"));
    for (kernel, (split, weights_bytes, caches)) in
        PATHS.into_iter().flat_map(|kernel| splits.map(|split| (kernel, split)))
    {
        let mut options = options(kernel, "f32", 16);
        options.settings.gpu = split;
        let mut engine = load("moe", &options);
        let mut sequence = engine.sequence().unwrap();
        let mut fed = 0;
        for count in [30, 1, 1, 1, 8] {
            let found = engine.feed(&mut sequence, &tokens[fed..fed + count]).unwrap();
            fed += count;
            let case = format!("{kernel}, {split:?}, after {fed} tokens");
            tolerance::HALF.assert(found, &expected[(fed - 1) * 320..fed * 320], &case);
        }

        let (plan, check) = (engine.plan(), CacheCheck::new(engine.plan(), &sequence));
        let gpu = plan.gpu.as_ref().unwrap();
        assert_eq!((gpu.weights_bytes, engine.gpu_weights_bytes()), (weights_bytes, weights_bytes), "{split:?}");
        assert_eq!(check.layers.iter().map(|layer| layer.on_gpu).collect::<Vec<_>>(), caches);
        let live =
            |side| check.layers.iter().filter(|layer| layer.on_gpu == side).map(|layer| layer.allocated_bytes).sum();
        assert_eq!((plan.kv_bytes(), gpu.kv_bytes), (live(false), live(true)), "{split:?}");
    }
}

#[test]
fn quantised_experts_and_a_tied_head_are_held_in_their_stored_size() {
    for model in [BLOCKS_MODEL, RARE_BLOCKS_MODEL, FP8_MODEL, "moe-tied", "moe-tied/model.gguf", "qwen2"] {
        for split in [None, offload(None, true)] {
            let mut options = options(Kernel::Portable, "f32", 64);
            options.settings.gpu = split;
            let mut engine = load(model, &options);
            assert_eq!(engine.gpu_weights_bytes(), engine.plan().gpu.as_ref().unwrap().weights_bytes, "{model}");
            let found = all_logits(&mut engine, &tokens(model));
            Tolerance::rounded(model).assert(&found, &expected_logits(model), &format!("{model}, {split:?}"));
        }
    }
}

#[test]
fn a_cache_on_the_wrong_device_is_refused() {
    let mut engines = [Kernel::Reference, Kernel::Portable].map(|kernel| load("dense", &options(kernel, "f16", 8)));
    for own in [0, 1] {
        let mut foreign = engines[1 - own].sequence().unwrap();
        assert!(matches!(engines[own].feed(&mut foreign, &[1]), Err(Error::ForeignSequence)));
    }
}

#[test]
fn only_the_first_layers_experts_stay_when_a_count_is_given() {
    let spec = Spec::open(fixtures().join("moe")).unwrap();
    let mut options = options(Kernel::Tuned, "f32", 16);
    options.settings.gpu = offload(None, true);
    let all_stay = Plan::new(&spec, &options.settings).unwrap();
    // The first and the last of three layers have experts.
    let experts_bytes = 2 * 4 * (3 * 64 * 32 + 64);
    for (layers, routed_on_gpu) in [(0, 2), (1, 1), (2, 1), (3, 0), (99, 0)] {
        let split = Split { gpu_layers: None, cpu_experts: CpuExperts::FirstLayers(layers) };
        let plan = all_stay.changed(|settings| settings.gpu = Some(split)).unwrap();
        let expected_bytes = all_stay.gpu.as_ref().unwrap().weights_bytes + routed_on_gpu * experts_bytes;
        assert_eq!(plan.gpu.as_ref().unwrap().weights_bytes, expected_bytes, "{layers}");
        let weights = Weights::map(&spec).unwrap();
        let mut engine = Engine::from_plan(plan, &weights, Kernel::Tuned, Some(Box::new(Shim::default()))).unwrap();
        assert_eq!(engine.gpu_weights_bytes(), expected_bytes, "{layers}");
        tolerance::HALF.assert(&all_logits(&mut engine, &tokens("moe")), &expected_logits("moe"), &format!("{layers}"));
    }
}

#[test]
fn the_plan_has_room_for_experts_that_are_wider_than_the_residual() {
    let config = std::fs::read(fixtures().join("moe/config.json")).unwrap();
    let mut config: serde_json::Value = serde_json::from_slice(&config).unwrap();
    config["moe_intermediate_size"] = 512.into();
    let folder = tempfile::tempdir().unwrap();
    write_zero_checkpoint(folder.path(), &config);
    let engine = on_shim(folder.path().to_str().unwrap(), &options(Kernel::Tuned, "f16", 24), &Shim::default());
    assert_eq!((engine.kernel(), engine.fallback()), (Kernel::Tuned, None));
}
