//! A model's architecture, for every family that tare can count, whether or not it can run it.

use crate::decoder::{FeedForward, Rope};
use crate::error::{Error, Result};
use crate::limits;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Qwen3,
    Qwen3Moe,
    Qwen2,
    Llama,
    Mistral,
    Mixtral,
    Gemma3,
    GptOss,
    DeepSeek,
    /// Qwen3-Next and Qwen3.5: linear attention with a few full layers.
    QwenHybrid,
    Bert,
    /// The usual keys are there, but not every rule behind them is known: figures are estimates.
    Unknown,
}

impl Family {
    /// The family of a config's `model_type`.
    pub(crate) fn of_model_type(name: &str) -> Self {
        match name.trim_end_matches("_text") {
            "qwen3" => Self::Qwen3,
            "qwen3_moe" => Self::Qwen3Moe,
            "qwen2" => Self::Qwen2,
            "llama" => Self::Llama,
            "mistral" => Self::Mistral,
            "mixtral" => Self::Mixtral,
            "gemma3" => Self::Gemma3,
            "gpt_oss" => Self::GptOss,
            "deepseek_v2" | "deepseek_v3" | "kimi_k2" => Self::DeepSeek,
            "qwen3_next" | "qwen3_5" | "qwen3_5_moe" => Self::QwenHybrid,
            "bert" | "roberta" | "xlm-roberta" => Self::Bert,
            _ => Self::Unknown,
        }
    }

    /// The family of a GGUF's `general.architecture`.
    pub(crate) fn of_gguf(name: &str) -> Self {
        match name {
            "qwen3" => Self::Qwen3,
            "qwen3moe" => Self::Qwen3Moe,
            "qwen2" => Self::Qwen2,
            "llama" => Self::Llama,
            "gemma3" => Self::Gemma3,
            "gpt-oss" | "gptoss" => Self::GptOss,
            "deepseek2" => Self::DeepSeek,
            "qwen3next" | "qwen35" | "qwen35moe" => Self::QwenHybrid,
            "bert" | "nomic-bert" | "nomic-bert-moe" | "jina-bert-v2" => Self::Bert,
            _ => Self::Unknown,
        }
    }

    pub const fn runs(self) -> bool {
        matches!(self, Self::Qwen3 | Self::Qwen3Moe | Self::Qwen2 | Self::Llama)
    }
}

/// How a layer mixes tokens, which decides what it caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mixer {
    /// Caches a key and a value for each KV head, for the last `window` tokens or for all.
    Attention { heads: usize, kv_heads: usize, key_dim: usize, value_dim: usize, window: Option<usize> },
    /// DeepSeek's: caches one `kv_rank + rope_dim` vector a token for all heads.
    Latent { heads: usize, query_rank: usize, kv_rank: usize, rope_dim: usize, plain_dim: usize, value_dim: usize },
    /// Gated DeltaNet: a state of fixed size.
    Linear { key_heads: usize, value_heads: usize, key_dim: usize, value_dim: usize, kernel: usize },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layer {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
    /// The width of the experts that every token takes beside its routed ones; 0 for none.
    pub shared_width: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Blueprint {
    pub family: Family,
    pub hidden: usize,
    /// 0 where a GGUF does not say.
    pub vocab: usize,
    /// The window that the model supports, RoPE scaling included, where the file gives it.
    pub window_tokens: Option<usize>,
    pub tied: bool,
    /// An embedding model reads a text in one pass and keeps no cache.
    pub embeds: bool,
    pub head_norms: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub feed_forward_bias: bool,
    pub layers: Vec<Layer>,
    /// Parameters outside the decoder: an image encoder with its projector.
    pub vision_parameters: u64,
    /// Rows of an encoder's position and token-type tables.
    pub position_rows: usize,
    pub norm_eps: Option<f32>,
    pub rope: Option<Rope>,
    /// Why the decoder would compute this model wrongly, though it can be counted.
    pub obstacles: Vec<String>,
}

/// The size of a head where the file gives none.
pub(crate) fn derived_head_dim(file: &str, hidden: usize, heads: usize) -> Result<usize> {
    if heads > 0 && hidden.is_multiple_of(heads) && hidden / heads <= limits::HEAD_DIM {
        return Ok(hidden / heads);
    }
    Err(Error::invalid(file, format!("no head size is given, and hidden size {hidden} ÷ {heads} heads is not one")))
}

/// YaRN's scale on attention, as transformers derives it.
pub(crate) fn yarn_scale(factor: f64, weight: f64) -> f64 {
    if factor <= 1.0 { 1.0 } else { 0.1 * weight * factor.ln() + 1.0 }
}

pub(crate) fn routed(file: &str, width: usize, experts: usize, active: usize, normalize: bool) -> Result<FeedForward> {
    if active > experts {
        return Err(Error::invalid(file, format!("a token is to take {active} experts, but a layer has {experts}")));
    }
    Ok(FeedForward::Routed { width, experts, active, normalize })
}
