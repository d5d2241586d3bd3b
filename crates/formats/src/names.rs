//! Tensor names: what each format calls a [`Slot`], and what a name says about a tensor's role.

use crate::decoder::{Part, Slot};
use crate::tensor::Role;

/// A part's name within a layer: in a GGUF, and in a checkpoint.
fn part_names(part: Part) -> (&'static str, &'static str) {
    match part {
        Part::AttentionNorm => ("attn_norm.weight", "input_layernorm.weight"),
        Part::Query => ("attn_q.weight", "self_attn.q_proj.weight"),
        Part::Key => ("attn_k.weight", "self_attn.k_proj.weight"),
        Part::Value => ("attn_v.weight", "self_attn.v_proj.weight"),
        Part::Output => ("attn_output.weight", "self_attn.o_proj.weight"),
        Part::QueryBias => ("attn_q.bias", "self_attn.q_proj.bias"),
        Part::KeyBias => ("attn_k.bias", "self_attn.k_proj.bias"),
        Part::ValueBias => ("attn_v.bias", "self_attn.v_proj.bias"),
        Part::OutputBias => ("attn_output.bias", "self_attn.o_proj.bias"),
        Part::QueryNorm => ("attn_q_norm.weight", "self_attn.q_norm.weight"),
        Part::KeyNorm => ("attn_k_norm.weight", "self_attn.k_norm.weight"),
        Part::FeedForwardNorm => ("ffn_norm.weight", "post_attention_layernorm.weight"),
        Part::Router => ("ffn_gate_inp.weight", "mlp.gate.weight"),
        Part::Gate => ("ffn_gate.weight", "mlp.gate_proj.weight"),
        Part::Up => ("ffn_up.weight", "mlp.up_proj.weight"),
        Part::Down => ("ffn_down.weight", "mlp.down_proj.weight"),
    }
}

/// The GGUF tensor that holds a slot. A layer's experts share one stacked tensor.
pub(crate) fn in_gguf(slot: Slot) -> String {
    match slot {
        Slot::Embedding => "token_embd.weight".into(),
        Slot::FinalNorm => "output_norm.weight".into(),
        Slot::Head => "output.weight".into(),
        Slot::RopeDivisors => "rope_freqs.weight".into(),
        Slot::Layer(layer, part) => format!("blk.{layer}.{}", part_names(part).0),
        Slot::Expert { layer, part, .. } => format!("blk.{layer}.{}", part_names(part).0.replace('.', "_exps.")),
    }
}

pub(crate) fn in_checkpoint(slot: Slot) -> String {
    match slot {
        Slot::Embedding => "model.embed_tokens.weight".into(),
        Slot::FinalNorm => "model.norm.weight".into(),
        Slot::Head => "lm_head.weight".into(),
        Slot::RopeDivisors => "rope_freqs.weight".into(),
        Slot::Layer(layer, part) => format!("model.layers.{layer}.{}", part_names(part).1),
        Slot::Expert { layer, expert, part } => {
            format!("model.layers.{layer}.mlp.experts.{expert}.{}", part_names(part).1.trim_start_matches("mlp."))
        }
    }
}

/// Where transformers 5 keeps all of a layer's experts. In `gate_up_proj`, each expert's gate rows come first.
pub(crate) fn fused_experts(layer: usize, part: Part) -> String {
    format!("model.layers.{layer}.mlp.experts.{}", if part == Part::Down { "down_proj" } else { "gate_up_proj" })
}

/// A tensor's role and layer, from its name in either format.
pub(crate) fn classify(name: &str) -> (Role, Option<usize>) {
    let pieces: Vec<&str> = name.split('.').collect();
    let layer = pieces.windows(2).find_map(|pair| {
        matches!(pair[0], "blk" | "layers" | "layer" | "h" | "blocks").then(|| pair[1].parse().ok()).flatten()
    });
    let is = |words: &[&str]| pieces.iter().any(|piece| words.contains(piece));
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    let role = if has(&["vision", "visual", "multi_modal", "audio_tower"]) || matches!(pieces[0], "v" | "mm") {
        return (Role::Vision, None);
    } else if is(&["mtp", "nextn"]) {
        Role::Prediction
    } else if has(&["per_layer_token_embd", "embed_tokens_per_layer"]) {
        Role::Lookup
    } else if has(&["rope_freqs", "rope_factors", "inv_freq", "position_ids", "e_score_correction", "exp_probs_b"]) {
        Role::Constants
    } else if has(&["q_norm", "k_norm", "_a_norm", "_a_layernorm", "ssm_", "linear_attn"]) {
        Role::Attention
    } else if has(&["norm", "Norm"]) || pieces.iter().any(|piece| piece.starts_with("ln_")) {
        Role::Norms
    } else if has(&["shexp", "shared_expert"]) {
        Role::FeedForward
    } else if has(&["_exps"]) || is(&["experts"]) {
        Role::Experts
    } else if is(&["ffn_gate_inp", "router", "gate"]) {
        Role::Router
    } else if has(&["attn", "attention"]) {
        Role::Attention
    } else if has(&["ffn", "mlp", "feed_forward"]) || layer.is_some() && is(&["intermediate", "output"]) {
        Role::FeedForward
    } else if layer.is_none() && is(&["output", "lm_head", "embed_out"]) {
        Role::Head
    } else if has(&["embd", "embed"]) || is(&["wte", "wpe", "token_types"]) {
        Role::Embedding
    } else {
        Role::Other
    };
    (role, layer)
}
