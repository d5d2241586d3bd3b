//! Qwen3, dense and mixture-of-experts, and the decoder of Qwen3-VL.

use tare_files::Result;
use tare_files::limits::{LAYERS, WIDTH};

use super::qwen2;
use crate::blocks::{attention_inputs, feed_forward};
use crate::export::{Export, Key};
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

pub static VL: Family = Family {
    model_types: &["qwen3_vl"],
    class: Some("Qwen3VLForConditionalGeneration"),
    architectures: &["qwen3vl"],
    from_config: |config| seeing_in_config(config, dense_from_config(config)?),
    from_gguf: |gguf| seeing_in_gguf(gguf, qwen2::from_gguf(gguf)?),
    export: Some(|shape| Ok(seeing("qwen3vl", export("qwen3", shape)?))),
    ..DENSE
};

pub static VL_MOE: Family = Family {
    model_types: &["qwen3_vl_moe"],
    class: Some("Qwen3VLMoeForConditionalGeneration"),
    architectures: &["qwen3vlmoe"],
    from_config: |config| seeing_in_config(config, moe_from_config(config)?),
    from_gguf: |gguf| seeing_in_gguf(gguf, moe_from_gguf(gguf)?),
    export: Some(|shape| Ok(seeing("qwen3vlmoe", export_moe(shape)?))),
    ..MOE
};

const USUAL_AXIS_PAIRS: [usize; 3] = [24, 20, 20];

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
        residual = p.inlet(p.add(residual, feed_forward(&p, x, layer.feed_forward)));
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

fn seeing_in_config(config: &Config, mut shape: Shape) -> Result<Shape> {
    if let Some(tower) = config.outer.section("vision_config")? {
        shape.deepstack_layers = tower.counts("deepstack_visual_indexes", LAYERS)?.unwrap_or_default().len();
    }
    // Its router does this whatever `norm_topk_prob` says.
    for layer in &mut shape.layers {
        if let FeedForward::Routed { normalize, .. } = &mut layer.feed_forward {
            *normalize = true;
        }
    }
    Ok(Shape { axes: config.axes(USUAL_AXIS_PAIRS)?, ..shape })
}

fn seeing_in_gguf(gguf: &GgufHeader, shape: Shape) -> Result<Shape> {
    let deepstack_layers = gguf.keys.count("n_deepstack_layers", LAYERS)?.unwrap_or(0);
    Ok(Shape { axes: gguf.axes(USUAL_AXIS_PAIRS)?, deepstack_layers, ..shape })
}

fn seeing(architecture: &'static str, mut export: Export) -> Export {
    export.keys.extend(Key::of_axes(export.shape.axes));
    export.keys.push(("n_deepstack_layers", Key::Count(export.shape.deepstack_layers)));
    Export { architecture, ..export }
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
