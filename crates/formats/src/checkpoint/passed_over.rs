//! Warns of the keys in a checkpoint's settings that change the result in some other engine, and not here.

use serde_json::{Value, json};
use tare_files::{Fields, printable};

/// What is read of a RoPE section; `finetuned`, which YaRN's authors wrote and nothing reads; and two for images alone.
#[rustfmt::skip]
const ROPE_KEYS: [&str; 17] = [
    "rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings", "partial_rotary_factor",
    "low_freq_factor", "high_freq_factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim",
    "truncate", "finetuned", "mrope_section", "mrope_interleaved",
];

pub(super) fn in_config(config: Fields) {
    for name in ["rope_scaling", "rope_parameters"] {
        let section = config.get(name).and_then(Value::as_object).into_iter().flatten();
        for (key, _) in section.filter(|(key, value)| !value.is_null() && !ROPE_KEYS.contains(&key.as_str())) {
            let cure = if key == "attn_factor" { "; `attention_factor` sets YaRN's scale on attention" } else { "" };
            warn(config, &format!("{name}.{key}"), &format!(", as in transformers{cure}"));
        }
    }
    // Each with the value that asks for nothing.
    let other_families = json!({
        "attention_multiplier": null, "attn_logit_softcapping": 0, "clip_qkv": null, "embedding_multiplier": 1,
        "final_logit_softcapping": 0, "logit_scale": 1, "logits_scaling": 1, "no_rope_layers": [],
        "query_pre_attn_scalar": null, "residual_multiplier": 1, "rope_interleaved": false, "rope_traditional": false,
        "rotary_pct": 1, "scale_depth": null, "scale_emb": 1, "use_dynamic_ntk": false, "use_logn_attn": false,
    });
    for key in given(config, &other_families) {
        warn(config, key, ", as in transformers");
    }
    if config.get("auto_map").is_some_and(|classes| !classes["AutoModelForCausalLM"].is_null()) {
        warn(config, "auto_map", ": the model runs as its `model_type`, not as the repository's own code");
    }
}

pub(super) fn in_generation_config(settings: Fields) {
    let neutral = json!({
        "bad_words_ids": [], "begin_suppress_tokens": [], "epsilon_cutoff": 0, "eta_cutoff": 0, "frequency_penalty": 0,
        "min_length": 0, "min_new_tokens": 0, "no_repeat_ngram_size": 0, "num_beams": 1, "penalty_alpha": 0,
        "presence_penalty": 0, "sequence_bias": [], "stop_strings": [], "suppress_tokens": [], "top_h": null,
        "typical_p": 1,
    });
    for key in given(settings, &neutral) {
        warn(settings, key, "");
    }
}

/// The keys of `neutral` to which `keys` gives another value.
fn given<'a>(keys: Fields<'a>, neutral: &'a Value) -> impl Iterator<Item = &'a str> {
    let differs = |value: &Value, neutral: &Value| match value.as_f64() {
        Some(number) => Some(number) != neutral.as_f64(),
        None => value != neutral,
    };
    let pairs = neutral.as_object().into_iter().flatten();
    pairs
        .filter(move |(key, neutral)| keys.get(key).is_some_and(|it| differs(it, neutral)))
        .map(|(key, _)| key.as_str())
}

fn warn(keys: Fields, key: &str, detail: &str) {
    log::warn!("{}: `{:.80}` is not applied{detail}", printable(keys.file), printable(key));
}
