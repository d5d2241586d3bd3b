//! DeepSeek V2 and V3, and Kimi K2, which are only counted. Their attention caches one latent vector a token.

use tare_files::Result;
use tare_files::limits::{HEAD_DIM, HEADS, HIDDEN};

use crate::counted;
use crate::family::Family;
use crate::headers::{Config, GgufHeader};
use crate::names::{ATTENTION_NORM, Name, OUTPUT, QUERY};
use crate::shape::{FeedForward, Heads, Layer, Mixer, Shape, layer};
use crate::state::Memory;
use crate::writer::Writer;

const QUERY_DOWN: Name = Name("attn_q_a.weight", "self_attn.q_a_proj.weight");
const QUERY_DOWN_NORM: Name = Name("attn_q_a_norm.weight", "self_attn.q_a_layernorm.weight");
const QUERY_UP: Name = Name("attn_q_b.weight", "self_attn.q_b_proj.weight");
const LATENT: Name = Name("attn_kv_a_mqa.weight", "self_attn.kv_a_proj_with_mqa.weight");
const LATENT_NORM: Name = Name("attn_kv_a_norm.weight", "self_attn.kv_a_layernorm.weight");
const LATENT_UP: Name = Name("attn_kv_b.weight", "self_attn.kv_b_proj.weight");
const SHARED: [Name; 3] = [
    Name("ffn_gate_shexp.weight", "mlp.shared_experts.gate_proj.weight"),
    Name("ffn_up_shexp.weight", "mlp.shared_experts.up_proj.weight"),
    Name("ffn_down_shexp.weight", "mlp.shared_experts.down_proj.weight"),
];

pub static FAMILY: Family = Family {
    model_types: &["deepseek_v2", "deepseek_v3", "kimi_k2"],
    class: None,
    architectures: &["deepseek2"],
    defaults: &[],
    from_config,
    from_gguf,
    write,
    write_predictor: None,
    export: None,
};

fn write(p: &Writer) {
    let hidden = p.shape.hidden;
    counted::embedding(p);
    for (p, layer) in p.layers() {
        if let Mixer::Latent { heads, query_rank, kv_rank, rope_dim, plain_dim, value_dim } = layer.mixer {
            let query_width = heads * (plain_dim + rope_dim);
            p.weight(ATTENTION_NORM, &[hidden]);
            if query_rank == 0 {
                p.weight(QUERY, &[query_width, hidden]);
            } else {
                p.weight(QUERY_DOWN, &[query_rank, hidden]);
                p.weight(QUERY_DOWN_NORM, &[query_rank]);
                p.weight(QUERY_UP, &[query_width, query_rank]);
            }
            p.weight(LATENT, &[kv_rank + rope_dim, hidden]);
            p.weight(LATENT_NORM, &[kv_rank]);
            p.weight(LATENT_UP, &[heads * (plain_dim + value_dim), kv_rank]);
            p.keep(Memory::of(layer.mixer));
            p.weight(OUTPUT, &[hidden, heads * value_dim]);
        } else {
            let heads = p.heads(layer);
            counted::projections(&p, heads);
            counted::attention(&p, heads);
        }
        counted::feed_forward(&p, layer.feed_forward);
        if layer.shared_width > 0 {
            counted::gated(&p, SHARED, layer.shared_width);
        }
    }
    counted::ending(p);
}

fn from_config(config: &Config) -> Result<Shape> {
    let shape = config.shape(|index| {
        let mixer = latent_in_config(config)?.map_or_else(|| config.attention(None), Ok)?;
        let feed_forward = config.experts_or_dense(index)?;
        let shared_width = match feed_forward {
            FeedForward::Routed { width, .. } => width * config.keys.count("n_shared_experts", 64)?.unwrap_or(0),
            FeedForward::Dense { .. } => 0,
        };
        Ok(Layer { mixer, feed_forward, shared_width })
    })?;
    Ok(Shape { biases: config.attention_biases(false)?, ..shape })
}

pub(super) fn latent_in_config(config: &Config) -> Result<Option<Mixer>> {
    let keys = config.keys;
    let Some(kv_rank) = keys.size("kv_lora_rank", HEAD_DIM)? else { return Ok(None) };
    Ok(Some(Mixer::Latent {
        heads: keys.required("num_attention_heads", HEADS)?,
        query_rank: keys.count("q_lora_rank", HIDDEN)?.unwrap_or(0),
        kv_rank,
        rope_dim: keys.required("qk_rope_head_dim", HEAD_DIM)?,
        plain_dim: keys.required("qk_nope_head_dim", HEAD_DIM)?,
        value_dim: keys.required("v_head_dim", HEAD_DIM)?,
    }))
}

fn from_gguf(gguf: &GgufHeader) -> Result<Shape> {
    gguf.shape(|index| {
        let feed_forward = gguf.feed_forward(index, false)?;
        Ok(layer(latent_in_gguf(gguf, gguf.attention(index, None)?)?, feed_forward))
    })
}

/// `attention`, as a latent one if the file says so.
pub(super) fn latent_in_gguf(gguf: &GgufHeader, attention: Mixer) -> Result<Mixer> {
    let keys = gguf.keys;
    let Mixer::Attention(Heads { queries: heads, key_dim, value_dim, .. }) = attention else { return Ok(attention) };
    let Some(kv_rank) = keys.size("attention.kv_lora_rank", HEAD_DIM)? else { return Ok(attention) };
    let rope_dim = keys.required("rope.dimension_count", HEAD_DIM)?;
    Ok(Mixer::Latent {
        heads,
        query_rank: keys.count("attention.q_lora_rank", HIDDEN)?.unwrap_or(0),
        kv_rank,
        rope_dim,
        plain_dim: keys.size("attention.key_length_mla", HEAD_DIM)?.unwrap_or(key_dim).saturating_sub(rope_dim),
        value_dim: keys.size("attention.value_length_mla", HEAD_DIM)?.unwrap_or(value_dim),
    })
}
