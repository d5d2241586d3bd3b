use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::qwen3;
use tare_engine::{Feed, Kernel};
use tare_tests::tolerance::{self, Tolerance};
use tare_tests::{
    BLOCKS_MODEL, FLOAT_MODELS, FP8_MODEL, RARE_BLOCKS_MODEL, expected_logits, fixtures, read_f32, relative_error,
    tokens,
};

use crate::{all_logits, load, options};

/// Transformers' logits after the first `count` tokens.
fn expected_row(model: &str, count: usize) -> Vec<f32> {
    let all = expected_logits(model);
    all.chunks(all.len() / tokens(model).len()).nth(count - 1).unwrap().to_vec()
}

/// The tolerance for a few positions of a float model, which is `exact` unless the kernel rounds.
fn for_rows(kernel: Kernel, exact: Tolerance) -> Tolerance {
    if kernel.rounds_to_bf16() { tolerance::HALF_ONE_ROW } else { exact }
}

fn dense_and_moe_on_every_kernel() -> impl Iterator<Item = (&'static str, Kernel)> {
    Kernel::available().flat_map(|kernel| [("dense", kernel), ("moe", kernel)])
}

#[test]
fn the_reference_is_within_1e_4_of_transformers() {
    for model in FLOAT_MODELS.into_iter().chain([BLOCKS_MODEL, RARE_BLOCKS_MODEL, FP8_MODEL]) {
        let found = all_logits(model, &options(Kernel::Reference, "f32"), &tokens(model));
        tolerance::F32.assert(&found, &expected_logits(model), model);
    }
}

#[test]
fn every_kernel_matches_transformers_at_any_chunk_and_thread_count() {
    for kernel in Kernel::available().filter(|&kernel| kernel != Kernel::Reference) {
        for (chunk_tokens, threads) in [(64, 2), (1, 1), (7, 3)] {
            let mut options = options(kernel, "f32");
            (options.settings.chunk_tokens, options.settings.threads) = (chunk_tokens, threads);
            for model in FLOAT_MODELS.into_iter().chain([FP8_MODEL, BLOCKS_MODEL, RARE_BLOCKS_MODEL]) {
                let rounds = kernel.rounds_to_bf16() || [BLOCKS_MODEL, RARE_BLOCKS_MODEL].contains(&model);
                let tolerance = if rounds { Tolerance::rounded(model) } else { tolerance::F32 };
                let case = format!("{model}, {kernel}, chunks of {chunk_tokens}");
                tolerance.assert(&all_logits(model, &options, &tokens(model)), &expected_logits(model), &case);
            }
        }
    }
}

#[test]
fn each_cache_type_costs_only_its_rounding() {
    // `least` shows that the cache really is of that type.
    let cases = [
        ("f16", "f16", 1e-5, tolerance::F16_CACHE),
        ("bf16", "bf16", 5e-4, tolerance::BF16_CACHE),
        ("q8_0", "q8_0", 1e-3, tolerance::Q8_0_CACHE),
        ("q8_0", "f32", 1e-3, tolerance::Q8_0_CACHE),
        ("f32", "q8_0", 1e-3, tolerance::Q8_0_CACHE),
    ];
    for kernel in Kernel::available().filter(|&kernel| !kernel.rounds_to_bf16()) {
        for (keys, values, least, tolerance) in cases {
            for chunk_tokens in [1, 16] {
                let mut options = options(kernel, keys);
                (options.settings.value_type, options.settings.chunk_tokens) = (values.parse().unwrap(), chunk_tokens);
                let found = all_logits("dense", &options, &tokens("dense"));
                let case = format!("{kernel}, {keys} and {values}");
                tolerance.assert(&found, &expected_logits("dense"), &case);
                assert!(relative_error(&found, &expected_logits("dense")) >= least, "{case}");
            }
        }
    }
}

#[test]
fn thirteen_tokens_at_once_in_pieces_and_singly_agree() {
    for (model, kernel) in dense_and_moe_on_every_kernel() {
        let mut engine = load(model, &options(kernel, "f32"));
        for size in [13, 5, 1] {
            let mut sequence = engine.sequence().unwrap();
            let mut last = Vec::new();
            for piece in tokens(model)[..13].chunks(size) {
                last = engine.feed(&mut sequence, piece).unwrap().to_vec();
            }
            let case = format!("{model}, {kernel}, pieces of {size}");
            for_rows(kernel, tolerance::F32).assert(&last, &expected_row(model, 13), &case);
        }
    }
}

#[test]
fn prompts_in_one_batch_each_match_the_single_run() {
    for (model, kernel) in dense_and_moe_on_every_kernel() {
        let (mut options, tokens) = (options(kernel, "f32"), tokens(model));
        options.settings.slots = 3;
        let mut engine = load(model, &options);
        let [mut first, mut second, mut ahead] = [(); 3].map(|()| engine.sequence().unwrap());
        engine.feed(&mut ahead, &tokens[..20]).unwrap();
        let mut feeds = [
            Feed { sequence: &mut first, tokens: &tokens[..9] },
            Feed { sequence: &mut ahead, tokens: &tokens[20..21] },
            Feed { sequence: &mut second, tokens: &tokens[..9] },
        ];
        let expected = [9, 21, 9].map(|count| expected_row(model, count)).concat();
        let found = engine.step(&mut feeds).unwrap();
        for_rows(kernel, tolerance::F32).assert(found, &expected, &format!("{model}, {kernel}"));
    }
}

#[test]
fn a_refused_feed_leaves_the_sequence_usable() {
    let (mut options, tokens) = (options(Kernel::fastest_in_f32(), "f32"), tokens("dense"));
    options.settings.context_tokens = 10;
    let mut engine = load("dense", &options);
    let mut sequence = engine.sequence().unwrap();
    engine.feed(&mut sequence, &tokens[..6]).unwrap();
    for refused in [&tokens[6..11], &[1, 320], &[]] {
        assert!(engine.feed(&mut sequence, refused).is_err(), "{refused:?}");
    }
    tolerance::F32.assert(engine.feed(&mut sequence, &tokens[6..10]).unwrap(), &expected_row("dense", 10), "dense");
}

#[test]
fn positions_16_000_and_16_001_of_a_bf16_model_match_transformers() {
    let tokens: Vec<u32> = tokens("dense").into_iter().cycle().take(16_002).collect();
    let mut options = options(Kernel::fastest_in_f32(), "f32");
    options.settings.context_tokens = tokens.len();
    let mut engine = load("dense", &options);
    let mut sequence = engine.sequence().unwrap();
    let found = [&tokens[..16_001], &tokens[16_001..]].map(|piece| engine.feed(&mut sequence, piece).unwrap().to_vec());
    tolerance::F32_FAR.assert(&found.concat(), &read_f32(&fixtures().join("dense/far.f32")), "dense");
}

/// Long enough to cross the kernels' tiles and the split of a cache between threads.
#[test]
fn candles_own_qwen3_agrees_on_a_long_prompt() {
    let mut config: serde_json::Value =
        serde_json::from_str(include_str!("../../../fixtures/dense/config.json")).unwrap();
    (config["attention_bias"], config["use_sliding_window"]) = (false.into(), false.into());
    config["max_window_layers"] = 2.into();
    let bytes = std::fs::read(fixtures().join("dense/model.safetensors")).unwrap();
    let weights = VarBuilder::from_buffered_safetensors(bytes, DType::F32, &Device::Cpu).unwrap();
    let mut candle = qwen3::ModelForCausalLM::new(&serde_json::from_value(config).unwrap(), weights).unwrap();

    let tokens: Vec<u32> = (0..1100u32).map(|at| at * at % 317).collect();
    let pieces = [0..701, 701..1099, 1099..1100];
    let expected = pieces.clone().map(|piece| -> Vec<f32> {
        let input = Tensor::new(&tokens[piece.clone()], &Device::Cpu).unwrap().unsqueeze(0).unwrap();
        candle.forward(&input, piece.start).unwrap().flatten_all().unwrap().to_vec1().unwrap()
    });
    for kernel in Kernel::available() {
        let mut options = options(kernel, "f32");
        (options.settings.context_tokens, options.settings.threads) = (tokens.len(), 3);
        let mut engine = load("dense", &options);
        let mut sequence = engine.sequence().unwrap();
        for (piece, expected) in pieces.iter().zip(&expected) {
            let found = engine.feed(&mut sequence, &tokens[piece.clone()]).unwrap();
            for_rows(kernel, tolerance::F32_FAR).assert(found, expected, &format!("{kernel}, {piece:?}"));
        }
    }
}
