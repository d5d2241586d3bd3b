//! Qwen3.5 and its successors, dense and mixture-of-experts, and Qwen3-Next.
//!
//! Three layers in four are Gated DeltaNet, whose state has a fixed size. The fourth has attention, with a gate on its
//! result.

use tare_files::Result;
use tare_files::limits::{HEAD_DIM, HEADS, LAYERS, WIDTH};

use crate::blocks::{feed_forward, gated};
use crate::counted;
use crate::export::{Export, Key, Origin};
use crate::family::Family;
use crate::headers::{Config, GgufHeader};
use crate::names::{
    ATTENTION_NORM, CONVOLUTION, DECAY, KEY, KEY_NORM, Name, OUTPUT, POST_ATTENTION_NORM, QKV, QUERY, QUERY_NORM,
    SHARED, STEP_BIAS, VALUE,
};
use crate::positions::Axes;
use crate::program::{Focus, Value};
use crate::shape::{DeltaHeads, DeltaLayout, FeedForward, Heads, Layer, Mixer, Shape};
use crate::vision::{Encoder, linear, norm};
use crate::weight::{Change, Weight};
use crate::writer::Writer;

const GATES: Name = Name("attn_gate.weight", "linear_attn.in_proj_z.weight");
const STRENGTHS: Name = Name("ssm_beta.weight", "linear_attn.in_proj_b.weight");
const STEPS: Name = Name("ssm_alpha.weight", "linear_attn.in_proj_a.weight");
const DELTA_NORM: Name = Name("ssm_norm.weight", "linear_attn.norm.weight");
const DELTA_OUTPUT: Name = Name("ssm_out.weight", "linear_attn.out_proj.weight");
/// Qwen3-Next's, which [`DeltaLayout`] describes.
const JOINED_INPUTS: Name = Name("ssm_in.weight", "linear_attn.in_proj_qkvz.weight");
const JOINED_SCALARS: Name = Name("ssm_ba.weight", "linear_attn.in_proj_ba.weight");
/// Only in a GGUF: one matrix under another.
const MERGED_INPUTS: Name = Name("attn_qkv_gate.weight", "");
const MERGED_SCALARS: Name = Name("ssm_beta_alpha.weight", "");
const SHARED_SCALE: Name = Name("ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight");
/// The prediction layer's, without `nextn.` and with `model.` for `mtp.`.
const TOKEN_NORM: Name = Name("enorm.weight", "model.pre_fc_norm_embedding.weight");
const STATE_NORM: Name = Name("hnorm.weight", "model.pre_fc_norm_hidden.weight");
const TOKEN_AND_STATE: Name = Name("eh_proj.weight", "model.fc.weight");

const USUAL_AXIS_PAIRS: [usize; 3] = [11, 11, 10];
const DEFAULTS: &[(&str, u64)] = &[("full_attention_interval", 4)];

pub static DENSE: Family = Family {
    model_types: &["qwen3_5"],
    class: Some("Qwen3_5ForCausalLM"),
    architectures: &["qwen35"],
    defaults: DEFAULTS,
    from_config: |config| from_config(config, true),
    from_gguf,
    write,
    write_predictor: Some(write_predictor),
    export: Some(|shape| export("qwen35", shape, TILED)),
};

pub static MOE: Family = Family {
    model_types: &["qwen3_5_moe"],
    class: Some("Qwen3_5MoeForCausalLM"),
    architectures: &["qwen35moe"],
    export: Some(|shape| export("qwen35moe", shape, TILED)),
    ..DENSE
};

pub static NEXT: Family = Family {
    model_types: &["qwen3_next"],
    class: Some("Qwen3NextForCausalLM"),
    architectures: &["qwen3next"],
    defaults: DEFAULTS,
    from_config: next_from_config,
    from_gguf,
    write,
    write_predictor: Some(write_predictor),
    export: Some(|shape| export("qwen3next", shape, NEXT_IN_GGUF)),
};

pub(super) const TILED: DeltaLayout = DeltaLayout { joins_inputs: false, joins_scalars: false, tiles_heads: true };
const NEXT_IN_GGUF: DeltaLayout = DeltaLayout { joins_inputs: false, joins_scalars: true, tiles_heads: false };

fn write(p: &Writer) {
    // These models multiply by 1 + w.
    let p = p.with_norms(Change::PlusOne);
    p.logits(layers(&p, p.embed()));
    counted::image_encoder(&p);
}

/// From a token and the state that predicted it to the logits of the token after.
fn write_predictor(p: &Writer) {
    let p = p.with_norms(Change::PlusOne);
    let token = p.norm(p.embed(), TOKEN_NORM);
    let state = p.norm(p.given(p.shape.hidden), STATE_NORM);
    p.logits(layers(&p, p.linear(p.join(token, state), TOKEN_AND_STATE, p.shape.hidden, false)));
}

fn layers(p: &Writer, mut residual: Value) -> Value {
    for (p, layer) in p.layers() {
        let x = p.norm(residual, ATTENTION_NORM);
        residual = p.add(residual, mixer(&p, x, layer, Focus::default()));
        let x = p.norm(residual, POST_ATTENTION_NORM);
        residual = p.add(residual, feed_forward_with_shared(&p, x, layer));
    }
    residual
}

pub(super) fn mixer(p: &Writer, x: Value, layer: &Layer, focus: Focus) -> Value {
    match p.shape.delta(layer) {
        Some((heads, taps)) => delta_net(p, x, heads, taps, p.recurrent_state(layer.mixer)),
        None => gated_attention(p, x, p.heads(layer), focus),
    }
}

pub(super) fn feed_forward_with_shared(p: &Writer, x: Value, layer: &Layer) -> Value {
    let change = feed_forward(p, x, layer.feed_forward);
    if layer.shared_width == 0 {
        return change;
    }
    let shared = gated(p, x, SHARED, layer.shared_width);
    p.add(change, p.multiply(shared, p.sigmoid(p.linear(x, SHARED_SCALE, 1, false))))
}

fn gated_attention(p: &Writer, x: Value, heads: Heads, focus: Focus) -> Value {
    let Shape { hidden, biases, .. } = *p.shape;
    let widths = [(QUERY, 2 * heads.query_width()), (KEY, heads.key_width()), (VALUE, heads.value_width())];
    let [q_and_gates, k, v] = p.linears(x, widths, QKV, biases.qkv);
    let [q, gates] = p.deal(q_and_gates, heads.queries, [heads.key_dim; 2]);
    let q = p.rotate(p.norm_heads(q, QUERY_NORM, heads.key_dim), heads.key_dim);
    let k = p.rotate(p.norm_heads(k, KEY_NORM, heads.key_dim), heads.key_dim);
    let mixed = p.attend_with(focus, [q, k, v], heads);
    p.linear(p.multiply(mixed, p.sigmoid(gates)), OUTPUT, hidden, biases.output)
}

fn delta_net(p: &Writer, x: Value, heads: DeltaHeads, taps: usize, state: usize) -> Value {
    let [qkv, gates] = delta_inputs(p, x, heads);
    let [strengths, steps] = delta_scalars(p, x, heads);
    let qkv = p.silu(p.convolve(qkv, taps, state));
    let mixed = p.delta_rule(qkv, strengths, steps, heads, state);
    let mixed = p.with_norms(Change::Same).norm_heads(mixed, DELTA_NORM, heads.value_dim);
    p.linear(p.multiply(mixed, p.activate(gates, p.shape.delta_gate)), DELTA_OUTPUT, p.shape.hidden, false)
}

fn delta_inputs(p: &Writer, x: Value, heads: DeltaHeads) -> [Value; 2] {
    if !p.shape.delta_layout.joins_inputs {
        return p.linears(x, [(QKV, heads.mixed_width()), (GATES, heads.value_width())], MERGED_INPUTS, false);
    }
    let joined = p.linear(x, JOINED_INPUTS, heads.mixed_width() + heads.value_width(), false);
    let [q, k, v, gates] = p.deal(joined, heads.keys, joined_parts(heads));
    [p.join(p.join(q, k), v), gates]
}

/// The widths of a key head's query, key, values and gates.
fn joined_parts(heads: DeltaHeads) -> [usize; 4] {
    let values = heads.group() * heads.value_dim;
    [heads.key_dim, heads.key_dim, values, values]
}

fn delta_scalars(p: &Writer, x: Value, heads: DeltaHeads) -> [Value; 2] {
    match p.shape.delta_layout.joins_scalars {
        true => p.deal(p.linear(x, JOINED_SCALARS, 2 * heads.values, false), heads.keys, [heads.group(); 2]),
        false => p.linears(x, [(STRENGTHS, heads.values), (STEPS, heads.values)], MERGED_SCALARS, false),
    }
}

/// `normalizes` is whether the chosen experts' weights sum to one.
fn from_config(config: &Config, normalizes: bool) -> Result<Shape> {
    let mut shape = decoder_in_config(config, 0.25, &["full_attention", "linear_attention"], normalizes)?;
    if let Some(gate) = config.keys.text("output_gate_type")?.filter(|name| !matches!(*name, "silu" | "swish")) {
        shape.obstacles.push(format!("`output_gate_type` `{gate}` is not supported"));
    }
    Ok(shape)
}

/// `turned_share` stands in for `partial_rotary_factor`, and `kinds` are those that `layer_types` may list.
pub(super) fn decoder_in_config(config: &Config, turned_share: f64, kinds: &[&str], normalizes: bool) -> Result<Shape> {
    let mut shape = config.partly_turned_shape(turned_share, |index| {
        let listed = config.layer_type(index, kinds)?;
        let mixer = delta_in_config(config, index, listed)?.map_or_else(|| config.attention(None), Ok)?;
        let mut layer = Layer { mixer, feed_forward: config.experts_or_dense(index)?, shared_width: 0 };
        if let FeedForward::Routed { normalize, .. } = &mut layer.feed_forward {
            *normalize = normalizes;
            layer.shared_width = config.keys.count("shared_expert_intermediate_size", WIDTH)?.unwrap_or(0);
        }
        Ok(layer)
    })?;
    shape.biases = config.attention_biases(false)?;
    shape.axes = config.axes(USUAL_AXIS_PAIRS)?;
    if config.keys.flag("attn_output_gate")? == Some(false) {
        shape.obstacles.push("attention without a gate (`attn_output_gate` false) is not supported".into());
    }
    if let Some(encoder @ Encoder { hidden, patch, .. }) = Encoder::of(config.outer)? {
        let pixels = 3 * encoder.size("temporal_patch_size", 64, 2)? * patch * patch;
        let embedding = linear(pixels, hidden) + encoder.size("num_position_embeddings", WIDTH, 2304)? * hidden;
        let merged = hidden * encoder.size("spatial_merge_size", 16, 2)?.pow(2);
        let merger = norm(hidden) + linear(merged, merged) + linear(merged, shape.hidden as u64);
        shape.vision_parameters = embedding + encoder.size("depth", LAYERS, 27)? * encoder.layer + merger;
    }
    Ok(shape)
}

fn next_from_config(config: &Config) -> Result<Shape> {
    let shape = from_config(config, config.keys.flag("norm_topk_prob")?.unwrap_or(true))?;
    Ok(Shape { delta_layout: DeltaLayout { joins_inputs: true, ..NEXT_IN_GGUF }, axes: Axes::Index, ..shape })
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

pub(super) fn from_gguf(gguf: &GgufHeader) -> Result<Shape> {
    // Ollama's converter marks the recurrent layers by giving them no KV heads.
    let kv_heads = gguf.keys.counts("attention.head_count_kv", HEADS)?.unwrap_or_default();
    let marks_layers = kv_heads.len() > 1 && kv_heads.contains(&0);
    let shape = gguf.partly_turned_shape(|index| {
        let is_recurrent = match kv_heads.get(index) {
            Some(&heads) if marks_layers => heads == 0,
            _ => is_recurrent_in_gguf(gguf, index, 4)?,
        };
        let mixer = if is_recurrent { delta_in_gguf(gguf)? } else { gguf.attention(index, None)? };
        let shared_rows = gguf.tensor(SHARED[0], Some(index)).and_then(|matrix| matrix.shape.first());
        let stored = shared_rows.map_or(0, |&rows| rows.min(WIDTH as u64) as usize);
        let feed_forward = gguf.feed_forward(index, true)?;
        let shared_width = match feed_forward {
            FeedForward::Routed { .. } => gguf
                .keys
                .count("expert_shared_feed_forward_length", WIDTH)?
                .filter(|&width| width > 0)
                .unwrap_or(stored),
            FeedForward::Dense { .. } => 0,
        };
        Ok(Layer { mixer, feed_forward, shared_width })
    })?;
    let delta_layout = layout_in_gguf(gguf)?;
    let axes = if delta_layout.joins_scalars { Axes::Index } else { gguf.axes(USUAL_AXIS_PAIRS)? };
    Ok(Shape { delta_layout, axes, ..shape })
}

/// The tensors tell Qwen3-Next's layout from Qwen3.5's, since Ollama's converter calls both `qwen35moe`.
fn layout_in_gguf(gguf: &GgufHeader) -> Result<DeltaLayout> {
    let has = |name: Name| gguf.tensors.iter().any(|tensor| tensor.name.ends_with(name.0));
    let is_next = gguf.keys.prefix == "qwen3next." || has(JOINED_SCALARS);
    Ok(DeltaLayout {
        // The first converters left the checkpoint's projection whole.
        joins_inputs: has(JOINED_INPUTS),
        joins_scalars: is_next,
        tiles_heads: gguf.keys.flag("ssm.v_head_reordered")?.unwrap_or(!is_next),
    })
}

/// Whether a layer is a Gated DeltaNet. `interval` stands in for `full_attention_interval`.
pub(super) fn is_recurrent_in_gguf(gguf: &GgufHeader, index: usize, interval: usize) -> Result<bool> {
    let interval = gguf.keys.size("full_attention_interval", LAYERS)?.unwrap_or(interval);
    let by_pattern = !(index + 1).is_multiple_of(interval);
    Ok(gguf.layer_flag("attention.recurrent_layers", index)?.unwrap_or(by_pattern))
}

pub(super) fn delta_in_gguf(gguf: &GgufHeader) -> Result<Mixer> {
    let keys = gguf.keys;
    let value_heads = keys.required("ssm.time_step_rank", HEADS)?;
    Ok(Mixer::Linear {
        key_heads: keys.required("ssm.group_count", HEADS)?,
        value_heads,
        key_dim: keys.required("ssm.state_size", HEAD_DIM)?,
        value_dim: keys.required("ssm.inner_size", WIDTH)? / value_heads,
        kernel: keys.required("ssm.conv_kernel", HEADS)?,
    })
}

pub(super) fn export(
    architecture: &'static str,
    shape: &Shape,
    delta_layout: DeltaLayout,
) -> Result<Export, &'static str> {
    let (heads, taps) =
        shape.layers.iter().find_map(|layer| shape.delta(layer)).ok_or("a hybrid of attention alone")?;
    let recurrent: Vec<bool> = shape.layers.iter().map(|layer| shape.delta(layer).is_some()).collect();
    let interval = 1 + recurrent.iter().position(|is_recurrent| !is_recurrent).ok_or("a hybrid with no attention")?;
    let has_expected_experts = |layer: &Layer| match layer.feed_forward {
        FeedForward::Dense { .. } => architecture == "qwen35",
        FeedForward::Routed { normalize, .. } => architecture != "qwen35" && normalize && layer.shared_width > 0,
    };
    if heads.key_dim != heads.value_dim {
        return Err("a Gated DeltaNet whose keys and values differ in size");
    } else if shape.biases.qkv || shape.biases.output {
        return Err("a hybrid with biases");
    } else if !shape.layers.iter().all(has_expected_experts) {
        return Err("dense layers among sparse ones, or experts with no shared one or with `norm_topk_prob` false");
    }
    let mut keys = vec![
        ("ssm.conv_kernel", Key::Count(taps)),
        ("ssm.state_size", Key::Count(heads.key_dim)),
        ("ssm.group_count", Key::Count(heads.keys)),
        ("ssm.time_step_rank", Key::Count(heads.values)),
        ("ssm.inner_size", Key::Count(heads.value_width())),
        ("full_attention_interval", Key::Count(interval)),
        ("attention.recurrent_layers", Key::Flags(recurrent)),
    ];
    if let width @ 1.. = shape.layers[0].shared_width {
        keys.push(("expert_shared_feed_forward_length", Key::Count(width)));
    }
    keys.extend(Key::of_axes(shape.axes));
    let origin = if delta_layout.tiles_heads { with_heads_tiled } else { with_inputs_apart };
    Ok(Export { architecture, shape: Shape { delta_layout, ..shape.clone() }, keys, origin })
}

/// The geometry of the Gated DeltaNet that a weight belongs to.
fn heads_at(shape: &Shape, weight: &Weight) -> Option<DeltaHeads> {
    Some(shape.delta(&shape.layers[weight.layer?])?.0)
}

fn with_heads_tiled(shape: &Shape, weight: &Weight) -> Origin {
    let Some(heads) = heads_at(shape, weight) else { return Origin::default() };
    // The first `kept` channels stay. After them come the value heads, of `size` channels each.
    let tiled = |kept: usize, size: usize| -> Vec<usize> {
        let source = |head: usize| kept + size * (head % heads.keys * heads.group() + head / heads.keys);
        (0..kept).chain((0..heads.values).flat_map(|head| source(head)..source(head) + size)).collect()
    };
    let is_among = |names: &[Name]| names.iter().any(|name| name.in_gguf(weight.layer) == weight.name);
    if is_among(&[QKV, CONVOLUTION]) {
        Origin::reordered(weight, tiled(2 * heads.key_width(), heads.value_dim))
    } else if is_among(&[GATES]) {
        Origin::reordered(weight, tiled(0, heads.value_dim))
    } else if is_among(&[STRENGTHS, STEPS, STEP_BIAS, DECAY]) {
        Origin::reordered(weight, tiled(0, 1))
    } else if is_among(&[DELTA_OUTPUT]) {
        Origin { columns: Some(tiled(0, heads.value_dim)), ..Origin::default() }
    } else {
        Origin::default()
    }
}

fn with_inputs_apart(shape: &Shape, weight: &Weight) -> Origin {
    let Some(heads) = heads_at(shape, weight) else { return Origin::default() };
    let wanted = [(QKV, 0..3), (GATES, 3..4)].into_iter().find(|(name, _)| name.in_gguf(weight.layer) == weight.name);
    let Some((_, parts)) = wanted else { return Origin::default() };
    let widths = joined_parts(heads);
    let rows_of = |part: usize, head: usize| {
        let first = head * widths.iter().sum::<usize>() + widths[..part].iter().sum::<usize>();
        first..first + widths[part]
    };
    let rows = parts.flat_map(|part| (0..heads.keys).flat_map(move |head| rows_of(part, head))).collect();
    Origin { weight: Some(JOINED_INPUTS.in_gguf(weight.layer)), rows: Some(rows), columns: None }
}
