//! The small models that are compared with the reference: each family, each type of weight and each type of cache.

use serde_json::{Value, json};
use tare_formats::Spec;
use tare_plan::{CacheType, CpuExperts, GpuScratch, Split};
use tare_quant::BlockType;

use crate::error::Result;

/// One token, a few, a batch and a long pass each have kernels of their own.
const PASSES: [usize; 4] = [1, 3, 11, 45];
/// Enough to go round a window twice, and for an index to choose.
const TOKENS: usize = 90;
/// Enough for a tiered cache to retire a block.
const CACHE_TOKENS: usize = 180;

pub struct Case {
    pub name: String,
    pub(super) spec: Spec,
    pub(super) weights: BlockType,
    pub(super) cache: CacheType,
    pub(super) split: Split,
    pub(super) tokens: usize,
    /// The tokens are read once in passes of each of these sizes.
    pub(super) passes: Vec<usize>,
}

impl Case {
    fn new(name: impl Into<String>, parts: &[&Value], weights: BlockType, cache: CacheType) -> Result<Self> {
        let name = name.into();
        let spec = spec_of(&name, parts)?.with_only(weights)?;
        Ok(Self { name, spec, weights, cache, split: Split::default(), tokens: TOKENS, passes: PASSES.into() })
    }

    /// The `model_type` of its config.
    pub fn architecture(&self) -> &str {
        &self.spec.architecture
    }
}

/// A model with no tokenizer. Later parts of its config replace the keys of earlier ones.
pub(super) fn spec_of(name: &str, parts: &[&Value]) -> Result<Spec> {
    let usual = json!({
        "model_type": "qwen3", "num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 160, "vocab_size": 160,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 4096,
        "rope_theta": 1e4, "rms_norm_eps": 1e-6, "tie_word_embeddings": false, "eos_token_id": 0,
    });
    let keys = [&usual].into_iter().chain(parts.iter().copied()).filter_map(Value::as_object).flatten();
    let mut spec = Spec::of_config(name, &keys.map(|(key, value)| (key.clone(), value.clone())).collect())?;
    spec.tokenizer_size = Some((0, 0));
    Ok(spec)
}

pub(super) fn all(has_gpu: bool) -> Result<Vec<Case>> {
    let mut cases = families()?;
    cases.extend(weight_types()?);
    cases.extend(cache_types()?);
    if has_gpu {
        cases.extend(for_a_gpu()?);
    }
    Ok(cases)
}

fn experts() -> Value {
    json!({"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": true})
}

/// Each in f32, and in the cache type that is the default.
fn families() -> Result<Vec<Case>> {
    let experts = &experts();
    let shared = &json!({"shared_expert_intermediate_size": 96});
    let recurrent = &json!({
        "full_attention_interval": 2, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    });
    let streams = &json!({
        "hc_count": 3, "hc_lowrank": 16, "indexer_n_heads": 8, "indexer_head_dim": 32, "indexer_budget": 48,
        "indexer_compress_ratio": 4, "output_gate_type": "sigmoid",
    });
    let ngrams = &json!({"ple_layer_ids": [1], "ngram_size": 3, "heads_per_ngram": 2, "ngram_vocab_size_base": 100});
    let window = &json!({"sliding_window": 24});
    let clamped = &json!({
        "head_dim": 64, "num_local_experts": 6, "num_experts_per_tok": 3, "swiglu_limit": 1.5,
        "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 128, "truncate": false},
    });
    let families: [(&str, &[&Value]); 14] = [
        ("qwen3", &[&json!({"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1})]),
        ("qwen3_moe", &[experts]),
        ("qwen3_vl", &[]),
        ("qwen3_vl_moe", &[experts]),
        ("qwen3_5", &[recurrent, &json!({"head_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 1})]),
        ("qwen3_5_moe", &[recurrent, experts, shared]),
        ("qwen3_next", &[recurrent, experts, shared]),
        ("qwen4_exp", &[recurrent, experts, shared, streams, ngrams]),
        ("qwen4_moe", &[recurrent, experts, shared, streams]),
        ("qwen4", &[recurrent, streams]),
        ("qwen2", &[&json!({"tie_word_embeddings": true})]),
        ("llama", &[]),
        ("mistral", &[window]),
        ("gpt_oss", &[window, clamped]),
    ];
    let mut cases = Vec::new();
    for (family, parts) in families {
        let model_type = json!({"model_type": family});
        for cache in [CacheType::F32, CacheType::F16] {
            let name = format!("{family} with an {} cache", cache.name());
            cases.push(Case::new(name, &[&[&model_type], parts].concat(), BlockType::F16, cache)?);
        }
    }
    Ok(cases)
}

/// A dense layer and one of experts. Every token takes both experts, so that rounding cannot change a choice.
fn weight_types() -> Result<Vec<Case>> {
    let config = json!({
        "model_type": "qwen3_moe", "hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "head_dim": 64,
        "num_key_value_heads": 1, "num_experts": 2, "num_experts_per_tok": 2, "mlp_only_layers": [0],
    });
    // FP8 has no form without its scales.
    let kinds = BlockType::ALL.iter().filter(|&&kind| kind.decoder().is_some() && kind != BlockType::F8_E4M3);
    let case =
        |&kind| Ok(Case { tokens: 22, ..Case::new(format!("{kind} weights"), &[&config], kind, CacheType::F32)? });
    kinds.map(case).collect()
}

fn cache_types() -> Result<Vec<Case>> {
    let config = json!({"num_hidden_layers": 1, "head_dim": 64});
    let kinds =
        CacheType::ALL.iter().chain(CacheType::SHAPED).filter(|kind| ![CacheType::F32, CacheType::F16].contains(kind));
    let case = |&kind: &CacheType| {
        Ok(Case {
            tokens: CACHE_TOKENS,
            ..Case::new(format!("cache type {}", kind.name()), &[&config], BlockType::F16, kind)?
        })
    };
    kinds.map(case).collect()
}

fn for_a_gpu() -> Result<Vec<Case>> {
    let routed =
        |name| Case::new(name, &[&json!({"model_type": "qwen3_moe"}), &experts()], BlockType::F16, CacheType::F16);
    let long = GpuScratch::BORROWING_TOKENS;
    let wide = json!({"num_hidden_layers": 1, "head_dim": 128, "num_attention_heads": 32});
    Ok(vec![
        Case { split: Split { gpu_layers: Some(1), ..Split::default() }, ..routed("one layer on the GPU")? },
        Case {
            split: Split { cpu_experts: CpuExperts::All, ..Split::default() },
            tokens: long + 20,
            passes: vec![3, long],
            ..routed("experts in main memory")?
        },
        // So many queries take the widest tiles of attention.
        Case {
            tokens: 1100,
            passes: vec![1100],
            ..Case::new("a long chunk", &[&wide], BlockType::F16, CacheType::F16)?
        },
    ])
}
