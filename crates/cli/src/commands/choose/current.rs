//! The models that `choose` goes through when it is given none. Their sizes are here, so that it needs no network.

use anyhow::{Context, Result};
use serde_json::json;
use tare_formats::Spec;

/// All have Qwen3.5's architecture.
struct Sizes {
    name: &'static str,
    layers: usize,
    hidden: usize,
    /// Of the feed-forward, or of one expert.
    width: usize,
    heads: usize,
    kv_heads: usize,
    value_heads: usize,
    is_tied: bool,
    is_moe: bool,
}

#[rustfmt::skip]
const MODELS: [Sizes; 6] = [
    Sizes { name: "Qwen3.5-0.8B", layers: 24, hidden: 1024, width: 3584, heads: 8, kv_heads: 2, value_heads: 16, is_tied: true, is_moe: false },
    Sizes { name: "Qwen3.5-4B", layers: 32, hidden: 2560, width: 9216, heads: 16, kv_heads: 4, value_heads: 32, is_tied: true, is_moe: false },
    Sizes { name: "Qwen3.5-9B", layers: 32, hidden: 4096, width: 12_288, heads: 16, kv_heads: 4, value_heads: 32, is_tied: false, is_moe: false },
    Sizes { name: "Qwen3.8-27B", layers: 64, hidden: 5120, width: 17_408, heads: 24, kv_heads: 4, value_heads: 48, is_tied: false, is_moe: false },
    Sizes { name: "Qwen3.6-35B-A3B", layers: 40, hidden: 2048, width: 512, heads: 16, kv_heads: 2, value_heads: 32, is_tied: false, is_moe: true },
    Sizes { name: "Qwen3.5-122B-A10B", layers: 48, hidden: 3072, width: 1024, heads: 32, kv_heads: 2, value_heads: 64, is_tied: false, is_moe: true },
];

/// Each without its image encoder, and with a repository of its GGUFs.
pub(super) fn models() -> Result<Vec<(Spec, String)>> {
    MODELS.iter().map(|model| Ok((model.spec()?, format!("unsloth/{}-GGUF", model.name)))).collect()
}

/// Both sizes of gpt-oss, which are published in one type, each with the repository of that file.
pub(super) fn gpt_oss() -> Result<Vec<(Spec, String)>> {
    let model = |(name, layers, experts): (&str, usize, usize)| {
        let layer_types = ["sliding_attention", "full_attention"].repeat(layers / 2);
        let config = json!({
            "model_type": "gpt_oss", "num_hidden_layers": layers, "num_local_experts": experts, "num_experts_per_tok": 4,
            "layer_types": layer_types, "sliding_window": 128,
            "hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8,
            "head_dim": 64, "attention_bias": true, "vocab_size": 201_088, "max_position_embeddings": 131_072,
            "rope_theta": 150_000, "rms_norm_eps": 1e-5, "tie_word_embeddings": false,
            "rope_scaling": {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false},
        });
        let spec = Spec::of_config(name, config.as_object().context("it is written above")?)?;
        Ok((spec, format!("ggml-org/{name}-GGUF")))
    };
    [("gpt-oss-20b", 24, 32), ("gpt-oss-120b", 36, 128)].into_iter().map(model).collect()
}

impl Sizes {
    fn spec(&self) -> Result<Spec> {
        let mut config = json!({
            "model_type": "qwen3_5_text", "num_hidden_layers": self.layers, "hidden_size": self.hidden,
            "intermediate_size": self.width, "num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads,
            "linear_num_value_heads": self.value_heads, "tie_word_embeddings": self.is_tied, "head_dim": 256,
            "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
            "linear_conv_kernel_dim": 4, "vocab_size": 248_320, "max_position_embeddings": 262_144, "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
        });
        if self.is_moe {
            config["model_type"] = "qwen3_5_moe_text".into();
            config["num_experts"] = 256.into();
            config["num_experts_per_tok"] = 8.into();
            config["moe_intermediate_size"] = self.width.into();
            config["shared_expert_intermediate_size"] = self.width.into();
        }
        Ok(Spec::of_config(self.name, config.as_object().context("it is written above")?)?)
    }
}
