//! Each tolerance catches a model with one small thing wrong.
//!
//! The faulty model runs in exact arithmetic, so that no rounding helps it past the tolerance.

use tare_engine::Kernel;
use tare_tests::planted::{Planted, slipped_tensors, strengthened_blocks};
use tare_tests::tolerance::{self, Tolerance};
use tare_tests::{BLOCKS_MODEL, RARE_BLOCKS_MODEL, expected_logits, tokens};

use crate::{all_logits, options};

/// Every tensor of every layer read a row too far on, and every block's input `factor` times too large.
fn faults(model: &str, factor: f32) -> impl Iterator<Item = Planted> {
    slipped_tensors(model).chain(strengthened_blocks(model, factor))
}

fn logits_with(fault: &Planted, model: &str) -> Vec<f32> {
    let tokens = tokens(model);
    let mut options = options(Kernel::Reference, "f32");
    options.settings.context_tokens = tokens.len();
    all_logits(fault.path.to_str().unwrap(), &options, &tokens)
}

#[test]
fn a_whole_run_with_one_wrong_tensor_is_caught() {
    let cases: [(Tolerance, &[&str], f32); 10] = [
        (tolerance::F32, &["dense", "moe", "qwen2", "llama"], 1.01),
        (tolerance::F32_FAR, &["dense"], 1.01),
        (tolerance::F32_PORTABLE, &["llama"], 1.001),
        (tolerance::HALF, &["dense", "moe", "moe-tied/model.gguf", "qwen2"], 1.05),
        (tolerance::BLOCKS, &[BLOCKS_MODEL], 1.05),
        (tolerance::RARE_BLOCKS, &[RARE_BLOCKS_MODEL], 1.1),
        (Tolerance::rounded("gpt-oss"), &["gpt-oss", "gpt-oss/model.gguf"], 1.1),
        (tolerance::F16_CACHE, &["dense"], 1.01),
        (tolerance::BF16_CACHE, &["dense"], 1.02),
        (tolerance::Q8_0_CACHE, &["dense"], 1.05),
    ];
    for (tolerance, models, factor) in cases {
        for model in models {
            let expected = expected_logits(model);
            assert!(faults(model, factor).count() >= 10, "{model}");
            for fault in faults(model, factor) {
                let caught = tolerance.exceeded(&logits_with(&fault, model), &expected).is_some();
                assert!(caught, "{tolerance:?} misses {} in {model}", fault.tensor);
            }
        }
    }
}

#[test]
fn most_single_positions_with_one_wrong_tensor_are_caught() {
    let cases = [
        (tolerance::HALF_ONE_ROW, "dense"),
        (tolerance::HALF_ONE_ROW, "moe"),
        (tolerance::BLOCKS_ONE_ROW, BLOCKS_MODEL),
    ];
    for (tolerance, model) in cases {
        let expected = expected_logits(model);
        let positions = tokens(model).len();
        let vocab = expected.len() / positions;
        for fault in faults(model, 1.1) {
            let found = logits_with(&fault, model);
            let rows = found.chunks(vocab).zip(expected.chunks(vocab));
            let caught = rows.filter_map(|(found, expected)| tolerance.exceeded(found, expected)).count();
            assert!(caught > positions / 2, "{tolerance:?} sees {} of {model} at {caught} positions", fault.tensor);
        }
    }
}
