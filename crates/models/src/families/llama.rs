//! Llama, and SmolLM2 and the decoder of SmolVLM with it.

use tare_files::Result;

use crate::blocks::{attention_inputs, feed_forward};
use crate::export::{Export, Origin};
use crate::family::Family;
use crate::headers::{Config, GgufHeader};
use crate::names::{ATTENTION_NORM, FEED_FORWARD_NORM, KEY, OUTPUT, QUERY, bias_of};
use crate::shape::{FeedForward, Shape, layer};
use crate::weight::Weight;
use crate::writer::Writer;

pub static FAMILY: Family = Family {
    model_types: &["llama", "idefics3", "smolvlm"],
    class: Some("LlamaForCausalLM"),
    architectures: &["llama"],
    defaults: &[],
    from_config,
    from_gguf,
    write,
    write_predictor: None,
    export: Some(export),
};

pub(super) fn write(p: &Writer) {
    let Shape { hidden, biases, .. } = *p.shape;
    let mut residual = p.embed();
    for (p, layer) in p.layers() {
        let heads = p.heads(layer);
        let x = p.norm(residual, ATTENTION_NORM);
        let [q, k, v] = attention_inputs(&p, x, heads);
        let q = p.rotate(q, heads.key_dim);
        let k = p.rotate(k, heads.key_dim);
        residual = p.add(residual, p.linear(p.attend(q, k, v, heads), OUTPUT, hidden, biases.output));

        let x = p.norm(residual, FEED_FORWARD_NORM);
        residual = p.add(residual, feed_forward(&p, x, layer.feed_forward));
    }
    p.logits(residual);
}

fn from_config(config: &Config) -> Result<Shape> {
    let mut shape = config.shape(|_| Ok(layer(config.attention(None)?, config.dense()?)))?;
    shape.biases = config.attention_biases(false)?;
    shape.biases.feed_forward = config.keys.flag("mlp_bias")? == Some(true);
    Ok(shape)
}

/// Mistral's and Mixtral's GGUFs have this architecture too.
pub(super) fn from_gguf(gguf: &GgufHeader) -> Result<Shape> {
    let mut shape = without_experts(gguf.usual_shape(|_| true)?);
    shape.rope.iter_mut().for_each(|rope| rope.interleaved = true);
    Ok(shape)
}

/// For an architecture whose way of routing is not known.
pub(super) fn without_experts(mut shape: Shape) -> Shape {
    if shape.layers.iter().any(|layer| matches!(layer.feed_forward, FeedForward::Routed { .. })) {
        shape.obstacles.push("only qwen3_moe runs with experts".into());
    }
    shape
}

pub(super) fn export(shape: &Shape) -> Result<Export, &'static str> {
    let mut export = Export { origin: with_pairs_side_by_side, ..Export::renamed("llama", shape) };
    export.shape.rope.iter_mut().for_each(|rope| rope.interleaved = true);
    Ok(export)
}

/// A checkpoint has the two channels of a RoPE pair half a head apart.
fn with_pairs_side_by_side(shape: &Shape, weight: &Weight) -> Origin {
    let mut turned = [QUERY, KEY].into_iter().map(|name| name.in_gguf(weight.layer));
    let is_turned = turned.any(|name| name == weight.name || bias_of(&name) == weight.name);
    let Some(heads) = shape.first_heads().filter(|_| is_turned) else { return Origin::default() };
    let size = heads.key_dim;
    let source = |at: usize| at - at % size + at % 2 * (size / 2) + at % size / 2;
    Origin::reordered(weight, (0..weight.shape[0] as usize).map(source).collect())
}
