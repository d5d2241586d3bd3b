//! Judges the keys of a GGUF that its family's reader never looked up.
//!
//! Converters and forks keep adding keys, so one under the architecture's name counts against the file unless it is
//! known to be harmless. Outside that name, text is a publisher's note and anything else is a fork's setting.

use std::collections::HashSet;

use serde_json::{Value, json};
use tare_files::Fields;
use tare_models::families;

use crate::spec::unapplied::{asks, is_under};

/// Groups that describe the file, its making or its tokenizer. Ollama puts the architecture's name before some.
const OTHER_TOPICS: [&str; 8] =
    ["general", "tokenizer", "split", "quantize", "imatrix", "training", "clip", "mradermacher"];

/// A key with one of these words tells of weights that were transformed, wherever it is and whatever it holds.
const TRANSFORMS: [&str; 6] = ["hadamard", "rotation", "rotated", "transform", "permutation", "codebook"];

/// Keys and groups, under the architecture's name, that change no result for text.
#[rustfmt::skip]
const INERT: [&str; 30] = [
    // For images and sound. A text has the same position on each axis of RoPE.
    "vision", "audio", "mm", "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id",
    "ple.image_token_id", "n_deepstack_layers", "mrope_sections", "rope.mrope_section", "rope.mrope_interleaved",
    "rope.dimension_sections",
    // Another key or the tensors say the same.
    "attention.head_dim", "attention.layer_norm_epsilon", "expert_shared_count", "tensor_data_layout",
    "rope.scaling.finetuned", "full_attention_interval", "attention.recurrent_layers",
    // Read wherever the model has experts, or YaRN.
    "expert_used_count", "expert_feed_forward_length", "expert_shared_feed_forward_length", "expert_weights_norm",
    "norm_top_k_prob", "rope.scaling.original_context_length", "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow", "rope.scaling.yarn_truncate", "rope.scaling.yarn_attn_factor",
];

/// Keys under the architecture's name, each with the values at which it asks for nothing. To llama.cpp a scale of 0 is off.
fn harmless_values() -> Value {
    json!({
        "attention.clamp_kqv": [0], "attention.max_alibi_bias": [0], "attention.rope_pattern": [1],
        "attention.sliding_window": [0], "attn_logit_softcapping": [0], "final_logit_softcapping": [0],
        "embedding_scale": [0, 1], "logit_scale": [0, 1], "residual_scale": [0, 1], "expert_weights_scale": [0, 1],
        "expert_gating_func": [0, 1], "expert_group_count": [0, 1], "expert_group_used_count": [0, 1],
        "hidden_activation": ["silu", "swish"], "use_parallel_residual": [false], "rope.scaling.alpha": [0],
        "rope.scaling.yarn_ext_factor": [-1, 1], "rope.scaling.yarn_log_multiplier": [0],
    })
}

/// The keys that may change the result, in the file's order. `keys` has the architecture's prefix.
pub(super) fn doubtful_keys(keys: Fields, looked_up: &HashSet<String>) -> Vec<String> {
    let harmless = harmless_values();
    let is_other_topic = |key: &str| OTHER_TOPICS.iter().any(|topic| is_under(key, topic));
    let is_doubtful = |key: &str, value: &Value| {
        if key.split(['.', '_']).any(|word| TRANSFORMS.contains(&word)) {
            return true;
        }
        match key.strip_prefix(keys.prefix) {
            Some(own) if is_other_topic(own) || INERT.iter().any(|inert| is_under(own, inert)) => false,
            Some(own) => asks(value, &harmless[own]),
            None => !(is_other_topic(key) || is_other_architectures(key) || is_text(value)),
        }
    };
    let unread = keys.map.iter().filter(|(key, _)| !looked_up.contains(*key));
    unread.filter(|(key, value)| is_doubtful(key, value)).map(|(key, _)| key.clone()).collect()
}

/// A tool that renames an architecture may leave the old keys behind, and nothing reads them.
fn is_other_architectures(key: &str) -> bool {
    key.split_once('.').is_some_and(|(group, _)| families::of_architecture(group).is_known())
}

fn is_text(value: &Value) -> bool {
    value.is_string() || value.as_array().is_some_and(|items| items.iter().all(Value::is_string))
}
