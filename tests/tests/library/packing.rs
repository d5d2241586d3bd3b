//! Where the weights are changes no bit, and they come to be where the plan says.

use std::time::Duration;

use serde_json::json;
use tare_engine::{Backing, Engine, Kernel, Pack, Spec};
use tare_tests::experts::many_experts;
use tare_tests::{
    BLOCKS_MODEL, FLOAT_MODELS, FP8_MODEL, GPT_OSS_MODELS, HYBRID_FP8_MODEL, HYBRID_MODELS, QWEN4_MODELS,
    RARE_BLOCKS_MODEL,
};

use crate::{options, spec};

fn engine(spec: &Spec, kernel: Kernel, pack: Pack) -> Engine {
    let mut options = options(kernel, "f16");
    options.settings.threads = 1;
    Engine::builder(spec).options(options).pack(pack).load().unwrap()
}

/// Of one pass, so that no weight moves meanwhile.
fn bits(engine: &mut Engine, tokens: &[u32]) -> Vec<u32> {
    let mut sequence = engine.sequence().unwrap();
    engine.feed(&mut sequence, tokens).unwrap().iter().map(|logit| logit.to_bits()).collect()
}

#[test]
fn every_format_gives_the_same_bits_packed_and_packs_what_is_planned() {
    let others = [BLOCKS_MODEL, RARE_BLOCKS_MODEL, FP8_MODEL, HYBRID_FP8_MODEL];
    let prompt = Vec::from_iter(1..50);
    for model in [&FLOAT_MODELS[..], &HYBRID_MODELS, &QWEN4_MODELS, &GPT_OSS_MODELS, &others].concat() {
        for kernel in Kernel::available().filter(|&kernel| kernel != Kernel::Reference) {
            let [mut mapped, mut packed] = [Pack::Off, Pack::On].map(|pack| engine(&spec(model), kernel, pack));
            packed.finish_packing().unwrap();
            for tokens in [1, 3, 7, 49] {
                assert!(
                    bits(&mut packed, &prompt[..tokens]) == bits(&mut mapped, &prompt[..tokens]),
                    "{model}, {kernel}"
                );
            }
            assert_eq!((mapped.packed_bytes(), mapped.plan().packed_bytes()), (0, 0));
            assert_eq!(packed.packed_bytes(), packed.plan().packed_bytes(), "{model}");
            let weights_bytes = packed.plan().weights_bytes();
            assert!((weights_bytes / 2..=weights_bytes).contains(&packed.packed_bytes()), "{model}");
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn the_first_token_comes_from_the_map_and_a_half_packed_matrix_gives_the_same_bits() {
    // The tied head takes several rounds, and its last band is short.
    let model = many_experts("moe-tied", json!({"vocab_size": 100_003, "num_experts": 4}));
    let spec = Spec::open(model.path()).unwrap();
    let prompt = [5, 40_000, 70_001, 100_002];
    let expected = bits(&mut engine(&spec, Kernel::Auto, Pack::Off), &prompt);
    let mut stages = Vec::new();
    for rounds in 0..4 {
        let mut engine = engine(&spec, Kernel::Auto, Pack::Auto);
        for _ in 0..rounds {
            assert!(engine.pack_for(Duration::ZERO).unwrap());
        }
        assert!(bits(&mut engine, &prompt) == expected, "after {rounds} rounds");
        stages.push(engine.packed_bytes());
    }
    let head_bytes = 2 * 100_003 * spec.description().unwrap().shape.hidden as u64;
    assert!(stages[0] == 0 && (1 << 20..head_bytes).contains(&stages[1]), "{stages:?} of {head_bytes}");

    let mut engine = engine(&spec, Kernel::Auto, Pack::Auto);
    let planned_bytes = engine.plan().packed_bytes();
    let has_packed_all = (0..20_000).any(|_| {
        assert!(bits(&mut engine, &prompt) == expected);
        engine.packed_bytes() == planned_bytes
    });
    assert!(has_packed_all, "passes pack by themselves");
}

#[test]
#[cfg(unix)]
fn weights_whose_files_have_been_removed_are_packed() {
    let copy = tare_tests::copy_of("dense");
    let spec = Spec::open(copy.path()).unwrap();
    let expected = bits(&mut engine(&spec, Kernel::Auto, Pack::Off), &[1, 2, 3]);
    let weights = tare_formats::Weights::map(&spec).unwrap();
    drop(copy);
    let plan = tare_engine::Plan::new(&spec, &options(Kernel::Auto, "f16").settings).unwrap();
    let mut engine = Engine::from_plan(plan, &weights, Kernel::Auto, None).unwrap();
    engine.finish_packing().unwrap();
    assert!(engine.packed_bytes() > 0 && bits(&mut engine, &[1, 2, 3]) == expected);
}

#[test]
fn random_weights_are_the_same_packed() {
    let spec = spec(BLOCKS_MODEL);
    let [mapped, packed] = [Pack::Off, Pack::On].map(|pack| {
        let builder = Engine::builder(&spec).options(options(Kernel::Auto, "f16"));
        bits(&mut builder.backing(Backing::Random).pack(pack).load().unwrap(), &[1, 2, 3])
    });
    assert!(mapped == packed);
}
