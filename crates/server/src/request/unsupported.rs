//! The fields of OpenAI, llama.cpp, vLLM and Ollama that tare knows and does not act on.

use serde_json::json;

use crate::refusal::{Refusal, Result};
use crate::request::fields::Fields;

/// Labels for a provider's records, and settings of samplers that stay off unless a field below turns them on.
#[rustfmt::skip]
const ASKING_NOTHING: [&str; 17] = [
    "user", "safety_identifier", "prompt_cache_key", "metadata", "mirostat_tau", "mirostat_eta", "dynatemp_exponent",
    "xtc_threshold", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "adaptive_decay",
    "length_penalty", "early_stopping", "truncation_side", "guided_decoding_backend",
];

/// Refuses a field that would change the reply, unless it has a value that leaves it off.
pub fn check(fields: &mut Fields) -> Result<()> {
    let off = json!({
        "audio": [], "modalities": [["text"], []], "web_search_options": [], "functions": [[]],
        "function_call": ["none", "auto"], "images": [[]], "image_data": [[]], "lora": [[]],

        "grammar": [""], "mirostat": [0], "typical_p": [1], "xtc_probability": [0], "dry_multiplier": [0],
        "dynatemp_range": [0], "min_keep": [0, 1], "post_sampling_probs": [false],

        "guided_grammar": [""], "structural_tag": [], "use_beam_search": [false], "allowed_token_ids": [],
        "bad_words": [[]], "logits_processors": [[]], "prompt_logprobs": [], "logprob_token_ids": [[]],
        "prompt_embeds": [], "chat_template": [""], "truncate_prompt_tokens": [], "return_token_ids": [false],
        "return_tokens_as_token_ids": [false],
    });
    for (key, values) in off.as_object().into_iter().flatten() {
        fields.only(key, values.as_array().map_or(&[], Vec::as_slice))?;
    }
    for key in ["top_n_sigma", "adaptive_target"] {
        if fields.number(key)?.is_some_and(|value| value > 0.0) {
            return Err(Refusal::unsupported(key, ", except as -1"));
        }
    }
    for key in ASKING_NOTHING {
        fields.value(key);
    }
    Ok(())
}
