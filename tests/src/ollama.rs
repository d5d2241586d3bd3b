//! The fixtures as Ollama publishes such models, and its store.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::fixtures;
use crate::gguf::Gguf;

/// A hybrid's fixture. Only `kv_heads`, which has 0 for a recurrent layer, tells the kinds of its layers.
pub fn hybrid(model: &str, architecture: &str, kv_heads: &[u32]) -> Gguf {
    let key = |name: &str| format!("{architecture}.{name}");
    let mut gguf = Gguf::read(&fixtures().join(model).join("model.gguf"))
        .renamed("ssm_dt.bias", "ssm_dt")
        .without(&key("attention.recurrent_layers"))
        .without(&key("full_attention_interval"))
        .without(&key("nextn_predict_layers"))
        .number(&key("block_count"), kv_heads.len() as u32)
        .numbers(&key("attention.head_count_kv"), kv_heads)
        .number("general.parameter_count", 1);
    if architecture == "qwen3next" {
        return gguf.flag(&key("norm_top_k_prob"), true);
    }
    // The prediction layer keeps the checkpoint's names, and the image encoder is in the same file.
    for (name, ..) in &mut gguf.tensors {
        *name = name.replace(&format!("blk.{}.", kv_heads.len()), "mtp.layers.0.");
        *name = name.replace("layers.0.nextn.eh_proj", "fc").replace("layers.0.nextn.shared_head_norm", "norm");
        *name = name.replace("layers.0.nextn.enorm", "pre_fc_norm_embedding");
        *name = name.replace("layers.0.nextn.hnorm", "pre_fc_norm_hidden");
    }
    for name in ["mrope_sections", "rope.mrope_section", "rope.dimension_sections"] {
        gguf = gguf.numbers(&key(name), &[11, 11, 10]);
    }
    for name in ["image_token_id", "vision_start_token_id", "vision_end_token_id", "vision.block_count"] {
        gguf = gguf.number(&key(name), 27);
    }
    gguf.flag(&key("rope.mrope_interleaved"), true)
        .flag(&key("ssm.v_head_reordered"), true)
        .floats("v.blk.26.attn_q.weight", &[8, 8])
        .floats("v.merger.linear_fc1.weight", &[8, 8])
        .floats("v.patch_embed.weight", &[24, 2, 4, 4])
}

/// A GGUF of gpt-oss in llama.cpp's names.
pub fn gpt_oss(path: &Path) -> Gguf {
    let mut gguf = Gguf::read(path)
        .of_architecture("gpt-oss", "gptoss")
        .renamed("attn_output", "attn_out")
        .renamed("attn_sinks.weight", "attn_sinks")
        .renamed("post_attention_norm", "ffn_norm")
        .number("general.file_type", 4)
        .without("gptoss.expert_feed_forward_length")
        .without("tokenizer.chat_template")
        .text("tokenizer.ggml.pre", "default");
    for name in ["type", "yarn_truncate", "yarn_beta_fast", "yarn_beta_slow"] {
        gguf = gguf.without(&format!("gptoss.rope.scaling.{name}"));
    }
    gguf
}

/// Adds `name:latest` to a store. Each of the other `layers` is a kind, such as `params`, and its content.
pub fn store(folder: &Path, name: &str, model: &Gguf, layers: &[(&str, &str)]) {
    let manifests = folder.join("manifests/registry.ollama.ai/library").join(name);
    fs::create_dir_all(&manifests).unwrap();
    fs::create_dir_all(folder.join("blobs")).unwrap();
    let model = model.bytes();
    let blobs = layers.iter().map(|&(kind, text)| (kind, text.as_bytes())).chain([("model", &model[..])]);
    let listed = Vec::from_iter(blobs.map(|(kind, bytes)| {
        fs::write(folder.join(format!("blobs/sha256-{name}{kind}")), bytes).unwrap();
        json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{name}{kind}")})
    }));
    fs::write(manifests.join("latest"), json!({"layers": listed}).to_string()).unwrap();
}
