//! Qwen3-Next and Qwen3.5, which are only counted. Three layers in four are Gated DeltaNet, with a state of fixed size.

use tare_files::Result;
use tare_files::limits::{HEAD_DIM, HEADS, LAYERS, WIDTH};

use crate::counted;
use crate::family::Family;
use crate::headers::{Config, GgufHeader};
use crate::names::{ATTENTION_NORM, Name};
use crate::shape::{FeedForward, Layer, Mixer, Shape, layer};
use crate::state::Memory;
use crate::vision::{Encoder, linear, norm};
use crate::writer::Writer;

const QKV: Name = Name("attn_qkv.weight", "linear_attn.in_proj_qkv.weight");
const Z: Name = Name("attn_gate.weight", "linear_attn.in_proj_z.weight");
const BETA_AND_ALPHA: Name = Name("ssm_ba.weight", "linear_attn.in_proj_a.weight");
const CONVOLUTION: Name = Name("ssm_conv1d.weight", "linear_attn.conv1d.weight");
const STEP_BIAS: Name = Name("ssm_dt.bias", "linear_attn.dt_bias");
const DECAY: Name = Name("ssm_a", "linear_attn.A_log");
const DELTA_NORM: Name = Name("ssm_norm.weight", "linear_attn.norm.weight");
const DELTA_OUTPUT: Name = Name("ssm_out.weight", "linear_attn.out_proj.weight");
const SHARED: [Name; 3] = [
    Name("ffn_gate_shexp.weight", "mlp.shared_expert.gate_proj.weight"),
    Name("ffn_up_shexp.weight", "mlp.shared_expert.up_proj.weight"),
    Name("ffn_down_shexp.weight", "mlp.shared_expert.down_proj.weight"),
];
const SHARED_GATE: Name = Name("ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight");

pub static FAMILY: Family = Family {
    model_types: &["qwen3_next", "qwen3_5", "qwen3_5_moe"],
    class: None,
    architectures: &["qwen3next", "qwen35", "qwen35moe"],
    defaults: &[("full_attention_interval", 4)],
    from_config,
    from_gguf,
    write,
    export: None,
};

fn write(p: &Writer) {
    let hidden = p.shape.hidden;
    counted::embedding(p);
    for (p, layer) in p.layers() {
        if let Mixer::Linear { key_heads, value_heads, key_dim, value_dim, kernel } = layer.mixer {
            let values = value_heads * value_dim;
            let channels = 2 * key_heads * key_dim + values;
            p.weight(ATTENTION_NORM, &[hidden]);
            p.weight(QKV, &[channels, hidden]);
            p.weight(Z, &[values, hidden]);
            p.weight(BETA_AND_ALPHA, &[2 * value_heads, hidden]);
            p.weight(CONVOLUTION, &[channels, kernel]);
            p.weight(STEP_BIAS, &[value_heads]);
            p.weight(DECAY, &[value_heads]);
            p.keep(Memory::of(layer.mixer));
            p.weight(DELTA_NORM, &[value_dim]);
            p.weight(DELTA_OUTPUT, &[hidden, values]);
        } else {
            let heads = p.heads(layer);
            // The query projection also yields a gate on attention's output.
            counted::projections(&p, heads, 2 * heads.query_width());
            counted::head_norms(&p, heads);
            counted::attention(&p, heads);
        }
        counted::feed_forward(&p, layer.feed_forward);
        if layer.shared_width > 0 {
            counted::gated(&p, SHARED, layer.shared_width);
            p.weight(SHARED_GATE, &[hidden]);
        }
    }
    counted::ending(p);
}

fn from_config(config: &Config) -> Result<Shape> {
    let mut shape = config.shape(|index| {
        let listed = config.layer_type(index, &["full_attention", "linear_attention"])?;
        let mixer = delta_in_config(config, index, listed)?.map_or_else(|| config.attention(None), Ok)?;
        let feed_forward = config.experts_or_dense(index)?;
        let shared_width = match feed_forward {
            FeedForward::Routed { .. } => config.keys.count("shared_expert_intermediate_size", WIDTH)?.unwrap_or(0),
            FeedForward::Dense { .. } => 0,
        };
        Ok(Layer { mixer, feed_forward, shared_width })
    })?;
    shape.biases = config.attention_biases(false)?;
    if let Some(encoder @ Encoder { hidden, patch, .. }) = Encoder::of(config.outer)? {
        let pixels = 3 * encoder.size("temporal_patch_size", 64, 2)? * patch * patch;
        let embedding = linear(pixels, hidden) + encoder.size("num_position_embeddings", WIDTH, 2304)? * hidden;
        let merged = hidden * encoder.size("spatial_merge_size", 16, 2)?.pow(2);
        let merger = norm(hidden) + linear(merged, merged) + linear(merged, shape.hidden as u64);
        shape.vision_parameters = embedding + encoder.size("depth", LAYERS, 27)? * encoder.layer + merger;
    }
    Ok(shape)
}

/// A layer's Gated DeltaNet, if it is one. `listed` is its entry in `layer_types`.
pub(super) fn delta_in_config(config: &Config, index: usize, listed: Option<&str>) -> Result<Option<Mixer>> {
    let keys = config.keys;
    let by_pattern = config.is_off_beat("full_attention_interval", index)?;
    if listed.map(|kind| kind == "linear_attention").or(by_pattern) != Some(true) {
        return Ok(None);
    }
    Ok(Some(Mixer::Linear {
        key_heads: keys.required("linear_num_key_heads", HEADS)?,
        value_heads: keys.required("linear_num_value_heads", HEADS)?,
        key_dim: keys.required("linear_key_head_dim", HEAD_DIM)?,
        value_dim: keys.required("linear_value_head_dim", HEAD_DIM)?,
        kernel: keys.required("linear_conv_kernel_dim", HEADS)?,
    }))
}

fn from_gguf(gguf: &GgufHeader) -> Result<Shape> {
    gguf.shape(|index| {
        let feed_forward = gguf.feed_forward(index, true)?;
        Ok(layer(delta_in_gguf(gguf, index, 4)?.map_or_else(|| gguf.attention(index, None), Ok)?, feed_forward))
    })
}

/// The same from a GGUF. `interval` stands in for `full_attention_interval`.
pub(super) fn delta_in_gguf(gguf: &GgufHeader, index: usize, interval: usize) -> Result<Option<Mixer>> {
    let keys = gguf.keys;
    if (index + 1).is_multiple_of(keys.size("full_attention_interval", LAYERS)?.unwrap_or(interval)) {
        return Ok(None);
    }
    let value_heads = keys.required("ssm.time_step_rank", HEADS)?;
    Ok(Some(Mixer::Linear {
        key_heads: keys.required("ssm.group_count", HEADS)?,
        value_heads,
        key_dim: keys.required("ssm.state_size", HEAD_DIM)?,
        value_dim: keys.required("ssm.inner_size", WIDTH)? / value_heads,
        kernel: keys.required("ssm.conv_kernel", HEADS)?,
    }))
}
