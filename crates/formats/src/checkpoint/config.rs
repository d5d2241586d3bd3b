//! A `config.json`, in the layout of transformers 4 or 5, read into a [`Blueprint`].

use serde_json::Value;
use tare_quant::BlockScales;

use super::{packing, rope, vision};
use crate::blueprint::{Blueprint, Family, Layer, Mixer, derived_head_dim, routed};
use crate::decoder::FeedForward;
use crate::error::{Result, printable};
use crate::fields::Fields;
use crate::limits::{EXPERTS, HEAD_DIM, HEADS, HIDDEN, LAYERS, TOKENS, VOCAB, WIDTH};

pub(super) fn model_type<'a>(config: Fields<'a>) -> Result<Option<&'a str>> {
    let class = config.list("architectures")?.and_then(|classes| classes.first()?.as_str());
    Ok(config.text("model_type")?.or(match class {
        Some("Qwen3ForCausalLM") => Some("qwen3"),
        Some("Qwen3MoeForCausalLM") => Some("qwen3_moe"),
        Some("Qwen2ForCausalLM") => Some("qwen2"),
        Some("LlamaForCausalLM") => Some("llama"),
        other => other,
    }))
}

/// The name of the method that packed the weights, in capitals.
pub(super) fn quantization(config: Fields) -> Result<Option<String>> {
    let Some(section) = packing::section(config)? else { return Ok(None) };
    let method = packing::method(config, section)?;
    Ok(Some(method.map_or("an unnamed method".into(), |method| printable(&method.to_uppercase()))))
}

/// `lacks_head` says that the weights are at hand and hold no head.
pub(super) fn blueprint(family: Family, outer: Fields, lacks_head: bool) -> Result<Blueprint> {
    let keys = outer.section("text_config")?.unwrap_or(outer);
    let mut filled = keys.map.clone();
    for &(key, value) in defaults(family) {
        filled.entry(key).or_insert(value.into());
    }
    let keys = Fields::new(keys.file, &filled);

    let hidden = keys.required("hidden_size", HIDDEN)?;
    let count = keys.required("num_hidden_layers", LAYERS)?;
    let layers = (0..count).map(|index| layer(family, keys, hidden, index)).collect::<Result<Vec<_>>>()?;
    let mut obstacles = Vec::new();
    if let Some(activation) = keys.text("hidden_act")?.filter(|name| !matches!(*name, "silu" | "swish")) {
        obstacles.push(format!("activation `{activation}` is not supported"));
    }
    if keys.flag("is_causal")? == Some(false) {
        obstacles.push("attention that looks ahead (`is_causal` false) is not supported".into());
    }
    if keys.get("dual_chunk_attention_config").is_some() {
        obstacles.push("dual chunk attention is not supported".into());
    }
    if let Some(packing) = packing::section(outer)?
        && quantization(outer)?.as_deref() == Some("FP8")
        && packing.counts("weight_block_size", 1 << 20)? != Some(vec![BlockScales::SIDE; 2])
    {
        obstacles.push("its FP8 `weight_block_size` is not Qwen's, [128, 128]; use the model's GGUF".into());
    }
    let declared = keys.size("max_position_embeddings", TOKENS)?;
    let rope = rope::read(keys, declared, &mut obstacles)?;
    let attention_bias = match family {
        Family::Mistral | Family::Mixtral | Family::Qwen2 => false,
        _ => keys.flag("attention_bias")?.unwrap_or(matches!(family, Family::GptOss | Family::Bert)),
    };
    let class = outer.list("architectures")?.and_then(|classes| classes.first()?.as_str()).unwrap_or_default();
    // A class without a head, such as `Qwen3Model`, yields hidden states.
    let embeds = family == Family::Bert
        || class.ends_with("Model") && !class.ends_with("LMHeadModel")
        || class.ends_with("Classification");
    let tied = outer.flag("tie_word_embeddings")?.or(keys.flag("tie_word_embeddings")?);
    Ok(Blueprint {
        family,
        hidden,
        vocab: keys.required("vocab_size", VOCAB)?,
        window_tokens: declared.map(|declared| rope.as_ref().map_or(declared, |rope| rope.window_tokens(declared))),
        tied: embeds || tied.unwrap_or(family == Family::Gemma3 || lacks_head),
        embeds,
        head_norms: matches!(family, Family::Qwen3 | Family::Qwen3Moe | Family::Gemma3 | Family::QwenHybrid),
        qkv_bias: attention_bias || family == Family::Qwen2,
        output_bias: attention_bias,
        feed_forward_bias: matches!(family, Family::GptOss | Family::Bert)
            || family == Family::Llama && keys.flag("mlp_bias")? == Some(true),
        layers,
        vision_parameters: vision::parameters(family, outer, hidden)?,
        position_rows: declared.unwrap_or(0) + keys.count("type_vocab_size", VOCAB)?.unwrap_or(2),
        norm_eps: Some(match keys.number("rms_norm_eps")? {
            Some(eps) if eps < 0.0 => return Err(keys.wrong("rms_norm_eps", "0 or more")),
            eps => eps.unwrap_or(1e-6) as f32,
        }),
        rope,
        obstacles,
    })
}

/// What transformers assumes for keys that published configs leave out.
fn defaults(family: Family) -> &'static [(&'static str, u64)] {
    match family {
        Family::Gemma3 => &[
            ("vocab_size", 262_208),
            ("num_attention_heads", 8),
            ("num_key_value_heads", 4),
            ("head_dim", 256),
            ("max_position_embeddings", 131_072),
            ("sliding_window", 4096),
            ("sliding_window_pattern", 6),
        ],
        Family::Mistral => &[("sliding_window", 4096)],
        Family::GptOss => &[("sliding_window", 128), ("sliding_window_pattern", 2)],
        Family::Qwen2 | Family::Qwen3 => &[("sliding_window", 4096), ("max_window_layers", 28)],
        Family::Qwen3Moe => &[("sliding_window", 4096)],
        Family::QwenHybrid => &[("full_attention_interval", 4)],
        _ => &[],
    }
}

fn layer(family: Family, keys: Fields, hidden: usize, index: usize) -> Result<Layer> {
    let mixer = mixer(family, keys, hidden, index)?;
    let experts = match family {
        Family::Qwen3 | Family::Qwen2 | Family::Llama | Family::Mistral | Family::Gemma3 | Family::Bert => None,
        _ => keys.count_of(&["num_experts", "num_local_experts", "n_routed_experts"], EXPERTS)?,
    };
    if experts.is_none() && matches!(family, Family::Qwen3Moe | Family::Mixtral | Family::GptOss) {
        return Err(keys.absent("num_experts"));
    }
    let is_routed = index >= keys.count("first_k_dense_replace", LAYERS)?.unwrap_or(0)
        && (index + 1).is_multiple_of(keys.size("decoder_sparse_step", LAYERS)?.unwrap_or(1))
        && !keys.counts("mlp_only_layers", LAYERS)?.unwrap_or_default().contains(&index);
    let Some(experts) = experts.filter(|&experts| experts > 0 && is_routed) else {
        let width = match family {
            Family::Unknown => keys.count("intermediate_size", WIDTH)?.unwrap_or(0),
            _ => keys.required("intermediate_size", WIDTH)?,
        };
        return Ok(Layer { mixer, feed_forward: FeedForward::Dense { width }, shared_width: 0 });
    };
    let own_key = family == Family::Qwen3Moe || keys.get("moe_intermediate_size").is_some();
    let width = keys.required(if own_key { "moe_intermediate_size" } else { "intermediate_size" }, WIDTH)?;
    let active = keys.required("num_experts_per_tok", EXPERTS)?;
    let shared_width = match family {
        Family::DeepSeek => width * keys.count("n_shared_experts", 64)?.unwrap_or(0),
        Family::QwenHybrid => keys.count("shared_expert_intermediate_size", WIDTH)?.unwrap_or(0),
        _ => 0,
    };
    let normalize = keys.flag("norm_topk_prob")?.unwrap_or(false);
    Ok(Layer { mixer, feed_forward: routed(keys.file, width, experts, active, normalize)?, shared_width })
}

fn mixer(family: Family, keys: Fields, hidden: usize, index: usize) -> Result<Mixer> {
    let listed = keys.list("layer_types")?.map(|kinds| {
        let known = |kind: &&str| matches!(*kind, "full_attention" | "sliding_attention" | "linear_attention");
        let wrong =
            || keys.wrong("layer_types", "full_attention, sliding_attention or linear_attention for each layer");
        kinds.get(index).and_then(Value::as_str).filter(known).ok_or_else(wrong)
    });
    let listed = listed.transpose()?;
    let off_beat = |key| Ok(keys.size(key, LAYERS)?.map(|period| !(index + 1).is_multiple_of(period))) as Result<_>;
    if listed.map(|kind| kind == "linear_attention").or(off_beat("full_attention_interval")?) == Some(true) {
        return Ok(Mixer::Linear {
            key_heads: keys.required("linear_num_key_heads", HEADS)?,
            value_heads: keys.required("linear_num_value_heads", HEADS)?,
            key_dim: keys.required("linear_key_head_dim", HEAD_DIM)?,
            value_dim: keys.required("linear_value_head_dim", HEAD_DIM)?,
            kernel: keys.required("linear_conv_kernel_dim", HEADS)?,
        });
    }
    let heads = keys.required("num_attention_heads", HEADS)?;
    if let Some(kv_rank) = keys.size("kv_lora_rank", HEAD_DIM)? {
        return Ok(Mixer::Latent {
            heads,
            query_rank: keys.count("q_lora_rank", HIDDEN)?.unwrap_or(0),
            kv_rank,
            rope_dim: keys.required("qk_rope_head_dim", HEAD_DIM)?,
            plain_dim: keys.required("qk_nope_head_dim", HEAD_DIM)?,
            value_dim: keys.required("v_head_dim", HEAD_DIM)?,
        });
    }
    let head_dim = match keys.size("head_dim", HEAD_DIM)? {
        Some(head_dim) => head_dim,
        None => derived_head_dim(keys.file, hidden, heads)?,
    };
    let is_qwen = matches!(family, Family::Qwen2 | Family::Qwen3 | Family::Qwen3Moe | Family::QwenHybrid);
    let slides = keys.flag("use_sliding_window")?.unwrap_or(!is_qwen && family != Family::Llama)
        && match (listed, family) {
            (Some(kind), _) => kind == "sliding_attention",
            (None, Family::Qwen2 | Family::Qwen3) => Some(index) >= keys.count("max_window_layers", LAYERS)?,
            // An unknown family's rule for which layers slide gets no discount.
            (None, _) => off_beat("sliding_window_pattern")?.unwrap_or(family != Family::Unknown),
        };
    Ok(Mixer::Attention {
        heads,
        kv_heads: keys.size("num_key_value_heads", HEADS)?.unwrap_or(heads),
        key_dim: head_dim,
        value_dim: head_dim,
        window: if slides { keys.size("sliding_window", TOKENS)? } else { None },
    })
}
