//! Judges the keys of a config that its family's reader does not read.
//!
//! A checkpoint is the model that transformers makes of it. A key that transformers passes over therefore changes nothing,
//! unless the model is meant for other code.

use serde_json::{Value, json};
use tare_files::{Fields, printable};

use crate::spec::unapplied::{asking, asks};

/// What is read of a RoPE section; `finetuned`, which YaRN's authors wrote and nothing reads; and two for images alone.
#[rustfmt::skip]
const ROPE_KEYS: [&str; 17] = [
    "rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings", "partial_rotary_factor",
    "low_freq_factor", "high_freq_factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim",
    "truncate", "finetuned", "mrope_section", "mrope_interleaved",
];

/// Keys that other engines and trainers obey in these very architectures, each with its harmless values.
fn for_other_engines() -> Value {
    json!({
        "logit_scale": [1], "no_rope_layers": [1], "rope_interleaved": [false], "rope_traditional": [false],
        "use_bidirectional_attention": [false], "scoring_func": ["softmax"],
    })
}

/// Keys that belong to other architectures, in the same form.
fn for_other_families() -> Value {
    json!({
        "attention_multiplier": [], "attn_logit_softcapping": [0], "clip_qkv": [], "embedding_multiplier": [1],
        "final_logit_softcapping": [0], "logits_scaling": [1], "query_pre_attn_scalar": [], "residual_multiplier": [1],
        "rotary_pct": [1], "routed_scaling_factor": [1], "scale_depth": [], "scale_emb": [1],
        "use_dynamic_ntk": [false], "use_logn_attn": [false],
    })
}

/// The keys that may change the result. `stock_class` is transformers' own for the family. Warns of the keys that look as
/// if they would, and do not.
pub(super) fn doubtful_keys(config: Fields, stock_class: &str) -> Vec<String> {
    let mut doubtful = asking(config, &for_other_engines());
    let mut stray = asking(config, &for_other_families());
    for name in ["rope_scaling", "rope_parameters"] {
        let section = config.get(name).and_then(Value::as_object).into_iter().flatten();
        let unknown = section.filter(|(key, value)| !ROPE_KEYS.contains(&key.as_str()) && asks(value, &json!([1])));
        stray.extend(unknown.map(|(key, _)| format!("{name}.{key}")));
    }
    match config.get("auto_map").and_then(|classes| classes["AutoModelForCausalLM"].as_str()) {
        // Many repositories carry a copy of transformers' code, under its name.
        Some(class) if class.rsplit('.').next() == Some(stock_class) => doubtful.extend(stray),
        Some(_) => doubtful.push("auto_map".into()),
        None => {
            for key in stray {
                let file = printable(config.file);
                log::warn!("{file}: `{:.80}` has no effect on this architecture, as in transformers", printable(&key));
            }
        }
    }
    doubtful
}
