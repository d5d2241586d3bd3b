//! gpt-oss. Every other layer has a sliding window, each query head a sink, and every projection a bias.

use tare_files::Result;

use crate::blocks::attention_inputs;
use crate::export::{Export, Key};
use crate::family::Family;
use crate::headers::{Config, GgufHeader, UsualScaling};
use crate::names::{ATTENTION_NORM, EXPERT_DOWN, EXPERT_GATE, EXPERT_UP, Name, OUTPUT, POST_ATTENTION_NORM};
use crate::program::{Experts, Focus, Linear, Router, Value};
use crate::rope::RopeScaling;
use crate::shape::{Biases, FeedForward, Gating, Shape, layer};
use crate::writer::Writer;

/// The chat template for a file that has none, as Ollama's have not. The model knows no other format.
pub const HARMONY_TEMPLATE: &str = include_str!("harmony.jinja");

const SINKS: Name = Name("attn_sinks.weight", "self_attn.sinks");
const ROUTER: Name = Name("ffn_gate_inp.weight", "mlp.router.weight");
/// Only in Ollama's first files, whose gate and up rows take turns in one tensor.
const INTERLEAVED_BIASES: Name = Name("ffn_gate_up_exps.bias", "");
const SLOPE: f32 = 1.702;
const LIMIT: f32 = 7.0;
/// A GGUF has no keys for these.
const USUAL_GATING: Gating = Gating::Clamped { slope: SLOPE, limit: LIMIT };

pub static FAMILY: Family = Family {
    model_types: &["gpt_oss"],
    class: Some("GptOssForCausalLM"),
    architectures: &["gpt-oss", "gptoss"],
    defaults: &[("sliding_window", 128), ("sliding_window_pattern", 2)],
    from_config,
    from_gguf,
    write,
    write_predictor: None,
    export: Some(export),
};

fn write(p: &Writer) {
    let Shape { hidden, biases, .. } = *p.shape;
    let mut residual = p.embed();
    for (p, layer) in p.layers() {
        let heads = p.heads(layer);
        let x = p.norm(residual, ATTENTION_NORM);
        let [q, k, v] = attention_inputs(&p, x, heads);
        let focus = Focus { sinks: Some(p.weight(SINKS, &[heads.queries])), chosen: None };
        let mixed = p.attend_with(focus, [p.rotate(q, heads.key_dim), p.rotate(k, heads.key_dim), v], heads);
        residual = p.add(residual, p.linear(mixed, OUTPUT, hidden, biases.output));

        let x = p.norm(residual, POST_ATTENTION_NORM);
        residual = p.add(residual, experts(&p, x, layer.feed_forward));
    }
    p.logits(residual);
}

fn experts(p: &Writer, x: Value, kind: FeedForward) -> Value {
    let FeedForward::Routed { width, experts: count, active, .. } = kind else {
        p.refuse("a layer has no experts");
        return x;
    };
    let Linear { weight, bias } = p.matrix(ROUTER, count, p.shape.hidden, true);
    let choices = p.route(x, Router { weight, bias, active, normalize: true });
    let stacks = p.stacks(count, width);
    p.interleave(stacks.gate, "mlp.experts.gate_up_proj", 0, 2);
    p.interleave(stacks.up, "mlp.experts.gate_up_proj", 1, 2);
    p.interleave(stacks.down, "mlp.experts.down_proj", 0, 1);
    let biases = [
        p.interleave(p.bias(EXPERT_GATE, &[count, width]), "mlp.experts.gate_up_proj_bias", 0, 2),
        p.interleave(p.bias(EXPERT_UP, &[count, width]), "mlp.experts.gate_up_proj_bias", 1, 2),
        p.interleave(p.bias(EXPERT_DOWN, &[count, p.shape.hidden]), "mlp.experts.down_proj_bias", 0, 1),
    ];
    p.experts(x, choices, Experts { biases: Some(biases), ..stacks })
}

fn from_config(config: &Config) -> Result<Shape> {
    let keys = config.keys;
    config.require_experts()?;
    let mut shape = config.shape(|index| {
        let slides = config.is_off_beat("sliding_window_pattern", index)?.unwrap_or(true);
        let mut feed_forward = config.experts_or_dense(index)?;
        if let FeedForward::Routed { normalize, .. } = &mut feed_forward {
            *normalize = true;
        }
        Ok(layer(config.attention(config.window(index, true, slides)?)?, feed_forward))
    })?;
    if keys.get("rope_scaling").or(keys.get("rope_parameters")).is_none() {
        shape.obstacles.push("`rope_scaling` is missing, and gpt-oss was trained with YaRN".into());
    }
    let number = |key, usual: f32| keys.positive(key).map(|given| given.map_or(usual, |given| given as f32));
    Ok(Shape {
        biases: Biases { feed_forward: true, ..config.attention_biases(true)? },
        gating: Gating::Clamped { slope: number("swiglu_alpha", SLOPE)?, limit: number("swiglu_limit", LIMIT)? },
        norm_eps: Some(number("rms_norm_eps", 1e-5)?),
        ..shape
    })
}

fn from_gguf(gguf: &GgufHeader) -> Result<Shape> {
    // Ollama's files give YaRN's factor and no type, and most files leave out that the ramp's ends are not rounded.
    let gguf = GgufHeader { usual_scaling: UsualScaling::UnroundedYarn, ..*gguf };
    let mut shape = gguf.usual_shape(|index| index.is_multiple_of(2))?;
    if gguf.keys.number("rope.scaling.factor")? == Some(0.0) {
        shape.obstacles.push("its `rope.scaling.factor` is 0, and gpt-oss was trained with YaRN".into());
    }
    if gguf.tensor(INTERLEAVED_BIASES, Some(0)).is_some() {
        shape.obstacles.push("`ffn_gate_up_exps` has the layout of Ollama's first files; pull the model again".into());
    }
    shape.biases.feed_forward = true;
    Ok(Shape { gating: USUAL_GATING, ..shape })
}

fn export(shape: &Shape) -> Result<Export, &'static str> {
    let windows = || shape.layers.iter().map(|layer| layer.mixer.heads()?.window);
    let window = windows().next().flatten().ok_or("gpt-oss with no window in its first layer")?;
    if windows().enumerate().any(|(index, own)| own != index.is_multiple_of(2).then_some(window)) {
        return Err("gpt-oss whose windows are not in every other layer");
    } else if shape.gating != USUAL_GATING || !shape.biases.output {
        return Err("gpt-oss with its own `swiglu_limit` or `swiglu_alpha`, or without `attention_bias`");
    }
    let mut export = Export::renamed("gpt-oss", shape);
    export.keys.push(("attention.sliding_window", Key::Count(window)));
    if let Some(RopeScaling::Yarn { truncate, .. }) = shape.rope.as_ref().map(|rope| &rope.scaling) {
        export.keys.push(("rope.scaling.yarn_truncate", Key::Flag(*truncate)));
    }
    Ok(export)
}
