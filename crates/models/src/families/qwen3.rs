//! Qwen3, dense and mixture-of-experts.

use tare_files::Result;
use tare_files::limits::WIDTH;

use super::qwen2;
use crate::blocks::{attention_inputs, feed_forward};
use crate::export::Export;
use crate::family::Family;
use crate::headers::{Config, GgufHeader};
use crate::names::{ATTENTION_NORM, FEED_FORWARD_NORM, KEY_NORM, OUTPUT, QUERY_NORM};
use crate::shape::{FeedForward, Shape, layer};
use crate::writer::Writer;

pub static DENSE: Family = Family {
    model_types: &["qwen3"],
    class: Some("Qwen3ForCausalLM"),
    architectures: &["qwen3"],
    defaults: &[("sliding_window", 4096), ("max_window_layers", 28)],
    from_config: dense_from_config,
    from_gguf: qwen2::from_gguf,
    write,
    write_predictor: None,
    export: Some(|shape| export("qwen3", shape)),
};

pub static MOE: Family = Family {
    model_types: &["qwen3_moe"],
    class: Some("Qwen3MoeForCausalLM"),
    architectures: &["qwen3moe"],
    defaults: &[("sliding_window", 4096)],
    from_config: moe_from_config,
    from_gguf: moe_from_gguf,
    write,
    write_predictor: None,
    export: Some(export_moe),
};

fn write(p: &Writer) {
    let Shape { hidden, biases, .. } = *p.shape;
    let mut residual = p.embed();
    for (p, layer) in p.layers() {
        let heads = p.heads(layer);
        let x = p.norm(residual, ATTENTION_NORM);
        let [q, k, v] = attention_inputs(&p, x, heads);
        let q = p.rotate(p.norm_heads(q, QUERY_NORM, heads.key_dim), heads.key_dim);
        let k = p.rotate(p.norm_heads(k, KEY_NORM, heads.key_dim), heads.key_dim);
        residual = p.add(residual, p.linear(p.attend(q, k, v, heads), OUTPUT, hidden, biases.output));

        let x = p.norm(residual, FEED_FORWARD_NORM);
        residual = p.add(residual, feed_forward(&p, x, layer.feed_forward));
    }
    p.logits(residual);
}

fn dense_from_config(config: &Config) -> Result<Shape> {
    let shape = config.shape(|index| Ok(layer(config.attention(qwen2::window(config, index)?)?, config.dense()?)))?;
    Ok(Shape { biases: config.attention_biases(false)?, ..shape })
}

fn moe_from_config(config: &Config) -> Result<Shape> {
    config.require_experts()?;
    let shape = config.shape(|index| {
        let feed_forward = config.experts_or_dense(index)?;
        if let FeedForward::Routed { .. } = feed_forward {
            // `intermediate_size` is the dense layers' alone.
            config.keys.required("moe_intermediate_size", WIDTH)?;
        }
        Ok(layer(config.attention(config.window(index, false, true)?)?, feed_forward))
    })?;
    Ok(Shape { biases: config.attention_biases(false)?, ..shape })
}

fn moe_from_gguf(gguf: &GgufHeader) -> Result<Shape> {
    gguf.usual_shape(|_| true)
}

fn export(architecture: &'static str, shape: &Shape) -> Result<Export, &'static str> {
    if shape.biases.qkv || shape.biases.output {
        return Err("Qwen3 with biases");
    }
    Ok(Export::renamed(architecture, shape))
}

fn export_moe(shape: &Shape) -> Result<Export, &'static str> {
    let kinds = || shape.layers.iter().map(|layer| layer.feed_forward);
    if kinds().any(|kind| matches!(kind, FeedForward::Routed { normalize: false, .. })) {
        Err("experts with `norm_topk_prob` false")
    } else if kinds().any(|kind| matches!(kind, FeedForward::Dense { .. })) {
        Err("dense layers among sparse ones")
    } else {
        export("qwen3moe", shape)
    }
}
