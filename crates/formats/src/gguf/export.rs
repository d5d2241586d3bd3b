//! The metadata of a GGUF that tare writes, in the keys that llama.cpp reads.

use std::fs::File;
use std::io::Read;

use super::header::{self, KINDS, MERGES, TOKENS};
use super::metadata::FILE_TYPES;
use super::writer::Writer;
use crate::blueprint::{Family, yarn_scale};
use crate::conversion::Target;
use crate::decoder::{DecoderShape, FeedForward, RopeScaling};
use crate::error::{Error, Result};
use crate::location::{Location, Opener};
use crate::mix::Mix;
use crate::spec::{Format, Spec};
use crate::text::{TextAssets, TokenizerSource};

/// Keys that describe a file rather than its model.
const NOT_CARRIED: [&str; 5] =
    ["general.file_type", "general.quantization_version", "general.alignment", "split.", "quantize."];

/// A GGUF passes its own metadata on. A checkpoint's is made from its shape and from `text`.
pub(crate) fn header_for(spec: &Spec, mix: Mix, text: Option<&TextAssets>, tensors: &[Target]) -> Result<Vec<u8>> {
    let mut writer = Writer::default();
    if spec.format == Format::Gguf {
        carry_over(&spec.files[0].location, &mut writer)?;
    } else {
        let (shape, family) = (spec.decoder()?, spec.blueprint.as_ref().map_or(Family::Unknown, |model| model.family));
        if let Some(feature) = beyond_llama_cpp(family, &shape) {
            return Err(Error::unsupported(&spec.origin, format!("llama.cpp has no way to load {feature}")));
        }
        put_shape(family, &shape, &mut writer);
        writer.put("general.name", spec.name.rsplit('/').next().unwrap_or_default());
        put_text(text, shape.vocab, &mut writer);
    }
    let file_type = FILE_TYPES.iter().position(|&name| name == mix.to_string()).expect("every mix is llama.cpp's");
    writer.put("general.file_type", &(file_type as u32));
    writer.put("general.quantization_version", &2u32);
    for target in tensors {
        writer.list(&target.tensor.name, &target.tensor.shape, target.kind, target.bytes());
    }
    Ok(writer.finish())
}

fn carry_over(source: &Location, writer: &mut Writer) -> Result<()> {
    let header = header::parse(&mut Opener::default().open(source)?, None)?;
    let mut bytes = vec![0; header.bytes as usize];
    let read = File::open(source.local()?).and_then(|mut file| file.read_exact(&mut bytes));
    read.map_err(|cause| Error::io(source, cause))?;
    for (key, span) in header.metadata.keys().zip(header.spans) {
        if !NOT_CARRIED.iter().any(|start| key.starts_with(start)) {
            writer.put_encoded(&bytes[span]);
        }
    }
    Ok(())
}

/// What llama.cpp would refuse, or would run as some other model.
fn beyond_llama_cpp(family: Family, shape: &DecoderShape) -> Option<&'static str> {
    let is_usual_yarn = |factor, beta_fast, beta_slow, attention_factor: f64, truncate| {
        (beta_fast, beta_slow, truncate) == (32.0, 1.0, true)
            && (attention_factor - yarn_scale(factor, 1.0)).abs() < 1e-6
    };
    match (family, &shape.rope.scaling) {
        _ if shape.layers.iter().any(|layer| matches!(layer, FeedForward::Routed { normalize: false, .. })) => {
            Some("experts with `norm_topk_prob` false")
        }
        (Family::Qwen3Moe, _) if shape.layers.iter().any(|layer| matches!(layer, FeedForward::Dense { .. })) => {
            Some("dense layers among sparse ones")
        }
        (Family::Qwen3 | Family::Qwen3Moe, _) if shape.qkv_bias || shape.output_bias => Some("Qwen3 with biases"),
        (Family::Qwen2, _) if shape.heads * shape.head_dim != shape.hidden => Some("Qwen2 with its own `head_dim`"),
        (_, &RopeScaling::Yarn { factor, beta_fast, beta_slow, attention_factor, truncate, .. })
            if !is_usual_yarn(factor, beta_fast, beta_slow, attention_factor, truncate) =>
        {
            Some("YaRN with settings beyond its factor")
        }
        (Family::Llama, _) => None,
        (_, RopeScaling::Llama3 { .. }) => Some("Llama 3's RoPE in another architecture"),
        _ => None,
    }
}

fn put_shape(family: Family, shape: &DecoderShape, writer: &mut Writer) {
    let architecture = match family {
        Family::Qwen3 => "qwen3",
        Family::Qwen3Moe => "qwen3moe",
        Family::Qwen2 => "qwen2",
        _ => "llama",
    };
    writer.put("general.architecture", architecture);
    let mut counts = vec![
        ("block_count", shape.layers.len()),
        ("context_length", shape.window_tokens),
        ("embedding_length", shape.hidden),
        ("vocab_size", shape.vocab),
        ("attention.head_count", shape.heads),
        ("attention.head_count_kv", shape.kv_heads),
        ("attention.key_length", shape.head_dim),
        ("attention.value_length", shape.head_dim),
        ("rope.dimension_count", shape.head_dim),
    ];
    match shape.layers[0] {
        FeedForward::Dense { width } => counts.push(("feed_forward_length", width)),
        FeedForward::Routed { width, experts, active, .. } => counts.extend([
            ("expert_feed_forward_length", width),
            ("expert_count", experts),
            ("expert_used_count", active),
        ]),
    }
    let mut floats =
        vec![("rope.freq_base", shape.rope.theta as f32), ("attention.layer_norm_rms_epsilon", shape.norm_eps)];
    let scaling = match shape.rope.scaling {
        RopeScaling::Linear { factor } => Some(("linear", factor)),
        RopeScaling::Yarn { factor, original_tokens, .. } => {
            counts.push(("rope.scaling.original_context_length", original_tokens));
            Some(("yarn", factor))
        }
        _ => None,
    };
    if let Some((kind, factor)) = scaling {
        writer.put(&format!("{architecture}.rope.scaling.type"), kind);
        floats.push(("rope.scaling.factor", factor as f32));
    }
    counts.into_iter().for_each(|(key, count)| writer.put(&format!("{architecture}.{key}"), &(count as u32)));
    floats.into_iter().for_each(|(key, float)| writer.put(&format!("{architecture}.{key}"), &float));
}

fn put_text(text: Option<&TextAssets>, vocab: usize, writer: &mut Writer) {
    let Some(text @ TextAssets { tokenizer: TokenizerSource::Gguf { model, pre, tokens, kinds, merges }, .. }) = text
    else {
        return writer.put("tokenizer.ggml.model", "none");
    };
    writer.put("tokenizer.ggml.model", model);
    pre.iter().for_each(|pre| writer.put("tokenizer.ggml.pre", pre));
    writer.put(TOKENS, tokens);
    writer.put(KINDS, kinds);
    writer.put(MERGES, merges);
    let id = |text: &Option<String>| Some(tokens.iter().position(|token| Some(token) == text.as_ref())? as u32);
    let end = id(&text.eos_token).or(text.end_tokens.first().copied());
    id(&text.bos_token).iter().for_each(|id| writer.put("tokenizer.ggml.bos_token_id", id));
    end.iter().for_each(|id| writer.put("tokenizer.ggml.eos_token_id", id));
    if text.end_tokens.len() > 1 {
        writer.put("tokenizer.ggml.eos_token_ids", &text.end_tokens);
    }
    writer.put("tokenizer.ggml.add_bos_token", &text.add_bos);
    text.chat_template.iter().for_each(|template| writer.put("tokenizer.chat_template", template));

    let sampling = text.sampling;
    let temperature = if sampling.do_sample == Some(false) { Some(0.0) } else { sampling.temperature };
    let penalty = sampling.repetition_penalty;
    for (key, value) in
        [("temp", temperature), ("top_p", sampling.top_p), ("min_p", sampling.min_p), ("penalty_repeat", penalty)]
    {
        value.iter().for_each(|value| writer.put(&format!("general.sampling.{key}"), value));
    }
    sampling.top_k.iter().for_each(|&top_k| writer.put("general.sampling.top_k", &(top_k.min(vocab) as i32)));
}
