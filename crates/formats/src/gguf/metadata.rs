//! A GGUF's `{architecture}.*` keys, read into a [`Blueprint`].

use serde_json::Value;

use super::header::TOKENS;
use crate::blueprint::{Blueprint, Family, Layer, Mixer, derived_head_dim, routed, yarn_scale};
use crate::decoder::{FeedForward, Part, Rope, RopeScaling, Slot};
use crate::error::Result;
use crate::fields::Fields;
use crate::limits::{EXPERTS, HEAD_DIM, HEADS, HIDDEN, LAYERS, TOKENS as MOST_TOKENS, VOCAB, WIDTH};
use crate::spec::Spec;

pub(super) fn blueprint(family: Family, keys: Fields, spec: &Spec) -> Result<Blueprint> {
    let blocks = keys.required("block_count", LAYERS)?;
    let count = blocks - keys.count("nextn_predict_layers", blocks - 1)?.unwrap_or(0);
    let hidden = keys.required("embedding_length", HIDDEN)?;
    let layers = (0..count)
        .map(|index| {
            let feed_forward = feed_forward(family, keys, spec, index)?;
            Ok(Layer { mixer: mixer(family, keys, hidden, index)?, feed_forward, shared_width: 0 })
        })
        .collect::<Result<Vec<_>>>()?;

    let mut obstacles = Vec::new();
    let declared = keys.size("context_length", MOST_TOKENS)?;
    let rope = rope(family, keys, spec, declared, &mut obstacles)?;
    if let (Some(rotated), Mixer::Attention { key_dim, .. }) =
        (keys.count("rope.dimension_count", HEAD_DIM)?, layers[0].mixer)
        && rotated != key_dim
    {
        obstacles.push(format!("partial rotary embedding ({rotated} of {key_dim} channels) is not supported"));
    }
    if keys.number("attention.scale")?.is_some_and(|scale| scale != 0.0) {
        obstacles.push("a custom `attention.scale` is not supported".into());
    }
    if family != Family::Qwen3Moe && layers.iter().any(|layer| matches!(layer.feed_forward, FeedForward::Routed { .. }))
    {
        obstacles.push("only qwen3_moe runs with experts".into());
    }
    if (count..blocks).is_empty() && spec.tensors.iter().any(|t| t.layer.is_some_and(|layer| layer >= blocks)) {
        obstacles.push(format!("it has tensors beyond its {blocks} layers"));
    }
    let rows = spec.share(Slot::Embedding).and_then(|share| share.tensor.shape.first().copied());
    let tokens = keys.map.get(TOKENS).and_then(|tokens| tokens["length"].as_u64());
    let listed = keys.count("vocab_size", VOCAB)?.map(|vocab| vocab as u64);
    let has = |part| spec.share(Slot::Layer(0, part)).is_some();
    Ok(Blueprint {
        family,
        hidden,
        vocab: rows.or(listed).or(tokens).filter(|&vocab| vocab <= VOCAB as u64).unwrap_or(0) as usize,
        window_tokens: declared.map(|declared| rope.as_ref().map_or(declared, |rope| rope.window_tokens(declared))),
        tied: spec.share(Slot::Head).is_none(),
        embeds: family == Family::Bert
            || keys.flag("attention.causal")? == Some(false)
            || keys.number("pooling_type")?.is_some_and(|pooling| pooling > 0.0),
        head_norms: matches!(family, Family::Qwen3 | Family::Qwen3Moe | Family::Gemma3 | Family::QwenHybrid),
        qkv_bias: has(Part::QueryBias),
        output_bias: has(Part::OutputBias),
        feed_forward_bias: spec.tensor("blk.0.ffn_down.bias").is_some(),
        layers,
        vision_parameters: 0,
        position_rows: 0,
        norm_eps: keys.number("attention.layer_norm_rms_epsilon")?.filter(|&eps| eps >= 0.0).map(|eps| eps as f32),
        rope,
        obstacles,
    })
}

/// A key that holds one number for all layers, or a list with one for each.
fn per_layer(keys: Fields, key: &str, most: usize, layer: usize) -> Result<Option<usize>> {
    match keys.counts(key, most)?.as_deref() {
        None => Ok(None),
        Some(&[all]) => Ok(Some(all)),
        Some(each) => each.get(layer).map(|&n| Some(n)).ok_or_else(|| keys.wrong(key, "a list as long as the layers")),
    }
}

fn mixer(family: Family, keys: Fields, hidden: usize, layer: usize) -> Result<Mixer> {
    let heads = per_layer(keys, "attention.head_count", HEADS, layer)?;
    let heads = heads.ok_or_else(|| keys.absent("attention.head_count"))?;
    let kv_heads = per_layer(keys, "attention.head_count_kv", HEADS, layer)?.unwrap_or(heads);
    let interval = keys.size("full_attention_interval", LAYERS)?;
    if let Some(interval) = interval.or((family == Family::QwenHybrid).then_some(4))
        && !(layer + 1).is_multiple_of(interval)
    {
        let value_heads = keys.required("ssm.time_step_rank", HEADS)?;
        return Ok(Mixer::Linear {
            key_heads: keys.required("ssm.group_count", HEADS)?,
            value_heads,
            key_dim: keys.required("ssm.state_size", HEAD_DIM)?,
            value_dim: keys.required("ssm.inner_size", WIDTH)? / value_heads,
            kernel: keys.required("ssm.conv_kernel", HEADS)?,
        });
    }
    if family != Family::Unknown && (heads == 0 || kv_heads == 0) {
        return Err(keys.wrong(if heads == 0 { "attention.head_count" } else { "attention.head_count_kv" }, "above 0"));
    }
    let key_dim = match keys.size("attention.key_length", HEAD_DIM)? {
        Some(length) => length,
        None => derived_head_dim(keys.file, hidden, heads)?,
    };
    let value_dim = keys.size("attention.value_length", HEAD_DIM)?.unwrap_or(key_dim);
    if let Some(kv_rank) = keys.size("attention.kv_lora_rank", HEAD_DIM)? {
        let rope_dim = keys.required("rope.dimension_count", HEAD_DIM)?;
        return Ok(Mixer::Latent {
            heads,
            query_rank: keys.count("attention.q_lora_rank", HIDDEN)?.unwrap_or(0),
            kv_rank,
            rope_dim,
            plain_dim: keys.size("attention.key_length_mla", HEAD_DIM)?.unwrap_or(key_dim).saturating_sub(rope_dim),
            value_dim: keys.size("attention.value_length_mla", HEAD_DIM)?.unwrap_or(value_dim),
        });
    }
    // Which layers slide is a rule of the architecture unless the file lists it. Unknown rules get no discount.
    let slides = match (keys.get("attention.sliding_window_pattern"), family) {
        (Some(Value::Array(each)), _) => each.get(layer).is_some_and(|slides| *slides == true || *slides == 1),
        (Some(_), _) => {
            !(layer + 1).is_multiple_of(keys.count("attention.sliding_window_pattern", LAYERS)?.unwrap_or(1))
        }
        (None, Family::Gemma3) => !(layer + 1).is_multiple_of(6),
        (None, Family::GptOss) => layer.is_multiple_of(2),
        (None, family) => family != Family::Unknown,
    };
    let window = keys.count("attention.sliding_window", MOST_TOKENS)?.filter(|&window| slides && window > 0);
    Ok(Mixer::Attention { heads, kv_heads, key_dim, value_dim, window })
}

fn feed_forward(family: Family, keys: Fields, spec: &Spec, layer: usize) -> Result<FeedForward> {
    let dense_width = per_layer(keys, "feed_forward_length", WIDTH, layer)?.unwrap_or(0);
    let experts = keys.count("expert_count", EXPERTS)?.unwrap_or(0);
    let leading = keys.count("leading_dense_block_count", LAYERS)?.unwrap_or(0);
    if experts == 0 || layer < leading || spec.share(Slot::Layer(layer, Part::Gate)).is_some() {
        return Ok(FeedForward::Dense { width: dense_width });
    }
    let stack = spec.share(Slot::Expert { layer, expert: 0, part: Part::Up });
    let stored = stack.and_then(|stack| stack.tensor.shape.get(1).map(|&rows| rows.min(WIDTH as u64) as usize));
    let width = per_layer(keys, "expert_feed_forward_length", WIDTH, layer)?.or(stored).unwrap_or(dense_width);
    // Qwen3-MoE files do not say so, and every published model normalises.
    let normalize = keys.flag("expert_weights_norm")?.unwrap_or(family != Family::DeepSeek);
    routed(keys.file, width, experts, keys.required("expert_used_count", EXPERTS)?, normalize)
}

fn rope(
    family: Family,
    keys: Fields,
    spec: &Spec,
    declared: Option<usize>,
    obstacles: &mut Vec<String>,
) -> Result<Option<Rope>> {
    let factor = keys.number("rope.scaling.factor")?.or(keys.number("rope.scale_linear")?).filter(|&n| n > 0.0);
    let multiplier = keys.positive("rope.scaling.attn_factor")?.unwrap_or(1.0);
    let mut scaling = match (keys.text("rope.scaling.type")?, factor) {
        (Some("none"), _) | (None | Some("linear"), None | Some(1.0)) => RopeScaling::None,
        (None | Some("linear"), Some(factor)) => RopeScaling::Linear { factor },
        (Some("yarn"), _) => {
            let factor = factor.ok_or_else(|| keys.absent("rope.scaling.factor"))?;
            let original = keys.size("rope.scaling.original_context_length", MOST_TOKENS)?.or(declared);
            let stated = keys.positive("rope.scaling.yarn_attn_factor")?;
            RopeScaling::Yarn {
                factor,
                original_tokens: original.ok_or_else(|| keys.absent("rope.scaling.original_context_length"))?,
                beta_fast: keys.positive("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0),
                beta_slow: keys.positive("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0),
                attention_factor: stated.unwrap_or(yarn_scale(factor, 1.0) * multiplier),
                truncate: true,
            }
        }
        (Some(other), _) => {
            obstacles.push(format!("RoPE type `{other}` is not supported"));
            RopeScaling::None
        }
    };
    if multiplier != 1.0 && !matches!(scaling, RopeScaling::Yarn { .. }) {
        obstacles.push("`rope.scaling.attn_factor` without YaRN is not supported".into());
    }
    if spec.share(Slot::RopeDivisors).is_some() {
        if scaling != RopeScaling::None {
            obstacles.push("`rope_freqs.weight` together with RoPE scaling is not supported".into());
        }
        scaling = RopeScaling::Stored;
    }
    Ok(keys.positive("rope.freq_base")?.map(|theta| Rope { theta, interleaved: family == Family::Llama, scaling }))
}

/// llama.cpp's name for each `general.file_type`.
#[rustfmt::skip]
pub(super) const FILE_TYPES: [&str; 39] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "", "Q8_0", "Q5_0", "Q5_1", "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L",
    "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "IQ2_XXS", "IQ2_XS", "Q2_K_S", "IQ3_XS", "IQ3_XXS", "IQ1_S",
    "IQ4_NL", "IQ3_S", "IQ3_M", "IQ2_S", "IQ2_M", "IQ4_XS", "IQ1_M", "BF16", "", "", "", "TQ1_0", "TQ2_0",
    "MXFP4_MOE",
];

pub(super) fn file_type_name(id: u64) -> String {
    let name = usize::try_from(id).ok().and_then(|id| FILE_TYPES.get(id)).filter(|name| !name.is_empty());
    name.map_or_else(|| format!("file type {id}"), |name| name.to_string())
}
