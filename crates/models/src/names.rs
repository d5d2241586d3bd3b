//! The tensor names that most families share. A family's own are in its file.

/// A tensor's name in a GGUF and in a checkpoint. Inside a layer, each follows the layer's prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name(pub &'static str, pub &'static str);

/// Only a GGUF has it.
pub const RANK_HEAD: &str = "cls.output.weight";
pub const EMBEDDING: Name = Name("token_embd.weight", "model.embed_tokens.weight");
pub const FINAL_NORM: Name = Name("output_norm.weight", "model.norm.weight");
pub const HEAD: Name = Name("output.weight", "lm_head.weight");
pub const ROPE_DIVISORS: Name = Name("rope_freqs.weight", "rope_freqs.weight");

pub const ATTENTION_NORM: Name = Name("attn_norm.weight", "input_layernorm.weight");
pub const QUERY: Name = Name("attn_q.weight", "self_attn.q_proj.weight");
pub const KEY: Name = Name("attn_k.weight", "self_attn.k_proj.weight");
pub const VALUE: Name = Name("attn_v.weight", "self_attn.v_proj.weight");
pub const OUTPUT: Name = Name("attn_output.weight", "self_attn.o_proj.weight");
pub const QUERY_NORM: Name = Name("attn_q_norm.weight", "self_attn.q_norm.weight");
pub const KEY_NORM: Name = Name("attn_k_norm.weight", "self_attn.k_norm.weight");

/// The queries, keys and values together.
pub const QKV: Name = Name("attn_qkv.weight", "linear_attn.in_proj_qkv.weight");
pub const CONVOLUTION: Name = Name("ssm_conv1d.weight", "linear_attn.conv1d.weight");
pub const STEP_BIAS: Name = Name("ssm_dt.bias", "linear_attn.dt_bias");
pub const DECAY: Name = Name("ssm_a", "linear_attn.A_log");

pub const FEED_FORWARD_NORM: Name = Name("ffn_norm.weight", "post_attention_layernorm.weight");
/// The same norm, as newer architectures' GGUFs call it.
pub const POST_ATTENTION_NORM: Name = Name("post_attention_norm.weight", "post_attention_layernorm.weight");
pub const GATE: Name = Name("ffn_gate.weight", "mlp.gate_proj.weight");
pub const UP: Name = Name("ffn_up.weight", "mlp.up_proj.weight");
pub const DOWN: Name = Name("ffn_down.weight", "mlp.down_proj.weight");
pub const ROUTER: Name = Name("ffn_gate_inp.weight", "mlp.gate.weight");
pub const EXPERT_GATE: Name = Name("ffn_gate_exps.weight", "mlp.experts.{expert}.gate_proj.weight");
pub const EXPERT_UP: Name = Name("ffn_up_exps.weight", "mlp.experts.{expert}.up_proj.weight");
pub const EXPERT_DOWN: Name = Name("ffn_down_exps.weight", "mlp.experts.{expert}.down_proj.weight");
/// Only a checkpoint has these, each with all of a layer's experts.
pub const ALL_GATES_AND_UPS: Name = Name("", "mlp.experts.gate_up_proj");
pub const ALL_DOWNS: Name = Name("", "mlp.experts.down_proj");
/// The gate, up and down of the expert that every token takes.
pub const SHARED: [Name; 3] = [
    Name("ffn_gate_shexp.weight", "mlp.shared_expert.gate_proj.weight"),
    Name("ffn_up_shexp.weight", "mlp.shared_expert.up_proj.weight"),
    Name("ffn_down_shexp.weight", "mlp.shared_expert.down_proj.weight"),
];

/// Only a checkpoint has these, after its layer's prefix. A GGUF has keys for them.
pub const HASH_MULTIPLIERS: Name = Name("", "ple.ple_embedding.layer_multipliers");
pub const HASH_OFFSETS: Name = Name("", "ple.ple_embedding.ngram_heads_offsets");
pub const HASH_SIZES: Name = Name("", "ple.ple_embedding.ngram_heads_vocab_sizes");
/// A GGUF has only one, which is in no layer.
pub const NGRAM_TABLE: Name = Name("per_layer_token_embd.weight", "ple.ple_embedding.ngram_embedding.weight");
pub const INDEX_QUERY: Name = Name("indexer.q_proj.weight", "self_attn.indexer.index_qk_proj.weight");
pub const INDEX_KEY: Name = Name("indexer.k_proj.weight", INDEX_QUERY.1);

/// Tensors that Ollama's converter has named in its own way: in which architectures, how it ends the name, and how
/// llama.cpp's does.
const OLLAMA_NAMES: [(&[&str], &str, &str); 5] = [
    (&["qwen35", "qwen35moe", "qwen3next"], ".ssm_dt", ".ssm_dt.bias"),
    (&["gptoss", "gpt-oss"], ".attn_out.weight", ".attn_output.weight"),
    (&["gptoss", "gpt-oss"], ".attn_out.bias", ".attn_output.bias"),
    (&["gptoss", "gpt-oss"], ".attn_sinks", ".attn_sinks.weight"),
    (&["gptoss", "gpt-oss"], ".ffn_norm.weight", ".post_attention_norm.weight"),
];

/// llama.cpp's name for a tensor that has one of Ollama's.
pub fn usual_name(architecture: &str, name: &str) -> Option<String> {
    let mut endings = OLLAMA_NAMES.iter().filter(|(architectures, ..)| architectures.contains(&architecture));
    endings.find_map(|(_, ollamas, usual)| Some(format!("{}{usual}", name.strip_suffix(ollamas)?)))
}

impl Name {
    pub fn in_gguf(self, layer: Option<usize>) -> String {
        layer.map_or(self.0.into(), |layer| format!("blk.{layer}.{}", self.0))
    }

    pub fn in_checkpoint(self, layer: Option<usize>) -> String {
        layer.map_or(self.1.into(), |layer| format!("model.layers.{layer}.{}", self.1))
    }
}

/// The name of a weight's bias, in either format.
pub fn bias_of(weight: &str) -> String {
    format!("{}.bias", weight.trim_end_matches(".weight"))
}
