//! Models with a few huge channels, as real ones have. Their activations pass 65,504, which is the most that f16 holds.

use tare_engine::{Kernel, Options};
use tare_tests::planted::Planted;
use tare_tests::{BLOCKS_MODEL, expected_logits, tokens, tolerance};

use crate::{PATHS, all_logits, load, options};

const HUGE_CHANNELS: [usize; 3] = [1, 7, 17];
/// Of `moe`.
const HIDDEN: usize = 64;
/// Each form of the tuned kernels, and the portable path.
const FORMS: [(Kernel, usize); 4] =
    [(Kernel::Tuned, 4), (Kernel::Tuned, 7), (Kernel::Tuned, 41), (Kernel::Portable, 41)];

fn logits_of(model: &Planted, options: &Options, tokens: &[u32]) -> Vec<f32> {
    all_logits(&mut load(model.path.to_str().unwrap(), options), tokens)
}

/// Multiplies the values of a tensor that `channel_of` their index puts in a huge channel.
fn scale_channels(model: &Planted, tensor: &str, factor: f32, channel_of: impl Fn(usize) -> usize) {
    model.map(tensor, |index, value| if HUGE_CHANNELS.contains(&channel_of(index)) { value * factor } else { value });
}

/// Raises some of a feed-forward's inner channels, and lowers the weights that read them by as much.
fn raise_inner_channels(model: &Planted, feed_forward: &str, width: usize) {
    const FACTOR: f32 = 65_536.0;
    scale_channels(model, &format!("{feed_forward}.up_proj.weight"), FACTOR, |index| index / HIDDEN);
    scale_channels(model, &format!("{feed_forward}.down_proj.weight"), 1.0 / FACTOR, |index| index % width);
}

/// For a copy of `moe` that still computes what the fixture does.
fn assert_matches_transformers(model: &Planted) {
    for (kernel, chunk_tokens) in FORMS {
        let found = logits_of(model, &options(kernel, "f32", chunk_tokens), &tokens("moe"));
        tolerance::HALF.assert(&found, &expected_logits("moe"), &format!("{kernel}, chunks of {chunk_tokens}"));
    }
}

#[test]
fn a_feed_forward_takes_huge_inner_channels() {
    let model = Planted::copy("moe");
    raise_inner_channels(&model, "model.layers.1.mlp", 96);
    assert_matches_transformers(&model);
}

#[test]
fn experts_take_huge_inner_channels() {
    let model = Planted::copy("moe");
    for expert in 0..4 {
        raise_inner_channels(&model, &format!("model.layers.2.mlp.experts.{expert}"), 32);
    }
    assert_matches_transformers(&model);
}

#[test]
fn products_take_huge_channels_from_a_norm() {
    const FACTOR: f32 = 32_768.0;
    let model = Planted::copy("moe");
    for norm in ["model.layers.1.input_layernorm", "model.norm"] {
        scale_channels(&model, &format!("{norm}.weight"), FACTOR, |index| index);
    }
    let projections = ["q", "k", "v"].map(|name| format!("model.layers.1.self_attn.{name}_proj.weight"));
    for matrix in projections.iter().map(String::as_str).chain(["lm_head.weight"]) {
        scale_channels(&model, matrix, 1.0 / FACTOR, |index| index % HIDDEN);
    }
    assert_matches_transformers(&model);
}

/// Nothing lowers these again, so the products' results and the residual are huge too.
#[test]
fn float_and_quantised_weights_give_huge_results_as_the_cpu_does() {
    for (name, norm) in
        [("moe", "model.layers.1.post_attention_layernorm.weight"), (BLOCKS_MODEL, "blk.0.ffn_norm.weight")]
    {
        let model = Planted::copy(name);
        scale_channels(&model, norm, 16_384.0, |index| index);
        let expected = logits_of(&model, &options(Kernel::Reference, "f32", 41), &tokens(name));
        for (kernel, chunk_tokens) in FORMS {
            let found = logits_of(&model, &options(kernel, "f32", chunk_tokens), &tokens(name));
            tolerance::HALF.assert(&found, &expected, &format!("{name}, {kernel}, chunks of {chunk_tokens}"));
        }
    }
}

#[test]
fn huge_queries_attend_over_an_f16_cache() {
    let model = Planted::copy("dense");
    // RoPE turns channels 1 and 17 together.
    for (norm, factor) in [("q_norm", 2f32.powi(19)), ("k_norm", 2f32.powi(-19))] {
        let tensor = format!("model.layers.0.self_attn.{norm}.weight");
        model.map(&tensor, |channel, gain| if channel % 16 == 1 { gain * factor } else { gain });
    }
    for kernel in PATHS {
        let found = logits_of(&model, &options(kernel, "f16", 41), &tokens("dense"));
        tolerance::HALF.assert(&found, &expected_logits("dense"), &kernel.to_string());
    }
}

/// A copy of `dense` that computes the same, with larger values in its second layer's cache.
fn with_raised_values(factor: f32) -> Planted {
    let model = Planted::copy("dense");
    model.map("model.layers.1.self_attn.v_proj.weight", |_, weight| weight * factor);
    model.map("model.layers.1.self_attn.o_proj.weight", |_, weight| weight / factor);
    model
}

/// A block's scale is in f16, so its values reach many times as far. A power of two changes none of their digits.
#[test]
fn huge_values_come_out_of_a_cache_of_blocks_as_small_ones_do() {
    let model = with_raised_values(65_536.0);
    for kernel in PATHS {
        for cache in ["q8_0", "q4_0"] {
            let options = options(kernel, cache, 41);
            let expected = all_logits(&mut load("dense", &options), &tokens("dense"));
            let found = logits_of(&model, &options, &tokens("dense"));
            tolerance::F32.assert(&found, &expected, &format!("{kernel}, {cache}"));
        }
    }
}

/// The window holds these in f16, and the rounding of a retired block takes some of them past its end.
#[test]
fn a_tiered_cache_takes_values_at_the_end_of_its_range() {
    let model = with_raised_values(32_768.0);
    for matrix in ["self_attn.o_proj", "mlp.down_proj"] {
        model.map(&format!("model.layers.0.{matrix}.weight"), |_, _| 0.0);
    }
    // With the first layer silent, the largest value for each of these is between 64,000 and 65,504.
    let tokens = [45, 164, 219, 65, 253].repeat(36);
    let logits_on = |kernel| {
        let mut options = options(kernel, "f16", 60);
        options.settings.value_type = "t4".parse().unwrap();
        logits_of(&model, &options, &tokens)
    };
    let expected = logits_on(Kernel::Reference);
    for kernel in PATHS {
        tolerance::HALF.assert(&logits_on(kernel), &expected, &kernel.to_string());
    }
}
