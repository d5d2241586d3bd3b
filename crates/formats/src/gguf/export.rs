//! The metadata of a GGUF that tare writes, in the keys that llama.cpp reads.

use std::fs::File;
use std::io::Read;

use tare_files::gguf::Writer;
use tare_files::gguf::header::{self, KINDS, MERGES, TOKENS};
use tare_files::{Error, Location, Opener, Result, Role};
use tare_models::{Description, Export, FeedForward, Key, Pooling, RopeScaling, Weight, names, yarn_scale};
use tare_quant::BlockType;

use super::file_type::FILE_TYPES;
use crate::mix::Mix;
use crate::spec::Spec;
use crate::text::{TextAssets, TokenizerSource};

/// Keys that describe a file rather than its model.
const NOT_CARRIED: [&str; 5] =
    ["general.file_type", "general.quantization_version", "general.alignment", "split.", "quantize."];

/// A tensor of the new file.
pub(crate) struct Target {
    pub tensor: Weight,
    pub kind: BlockType,
}

impl Target {
    pub fn bytes(&self) -> u64 {
        self.kind.bytes(self.tensor.values() as usize) as u64
    }
}

/// How a checkpoint that runs is written, unless llama.cpp would refuse it or run it as some other model.
pub(crate) fn rule(spec: &Spec, model: &Description) -> Result<Export> {
    let own = model.family.export.map_or(Err("this architecture"), |export| export(&model.shape));
    let export = own.and_then(|export| beyond_llama_cpp(model, &export).map_or(Ok(export), Err));
    export.map_err(|feature| Error::unsupported(&spec.origin, format!("llama.cpp has no way to load {feature}")))
}

/// A checkpoint's metadata is made from its shape and from `text`. Without `checkpoint`, a GGUF's is passed on.
pub(crate) fn header(
    spec: &Spec,
    checkpoint: Option<&Export>,
    mix: Mix,
    text: Option<&TextAssets>,
    importance_file: Option<&str>,
    tensors: &[Target],
) -> Result<Vec<u8>> {
    let mut writer = Writer::default();
    match checkpoint {
        None => from_gguf(spec, &mut writer)?,
        Some(export) => {
            put_shape(export, &mut writer);
            writer.put("general.name", spec.name.rsplit('/').next().unwrap_or_default());
            put_text(text, export.shape.vocab, &mut writer);
        }
    }
    let file_type = FILE_TYPES.iter().position(|&name| name == mix.to_string()).expect("every mix is llama.cpp's");
    writer.put("general.file_type", &(file_type as u32));
    writer.put("general.quantization_version", &2u32);
    if let Some(name) = importance_file {
        writer.put("quantize.imatrix.file", name);
    }
    for target in tensors {
        writer.list(&target.tensor.name, &target.tensor.shape, target.kind, target.bytes());
    }
    Ok(writer.finish())
}

/// A GGUF's own keys. One of Ollama's gains what its store keeps beside it, and what llama.cpp needs to load it.
fn from_gguf(spec: &Spec, writer: &mut Writer) -> Result<()> {
    let model = spec.runnable()?;
    let prefix = format!("{}.", spec.architecture);
    let mut rewritten = Vec::new();
    let is_ollamas = spec.tensors.iter().any(|tensor| names::usual_name(&spec.architecture, &tensor.name).is_some());
    // The prediction layer is left out, and llama.cpp refuses a file whose `block_count` still includes it.
    let loses_a_block = spec.tensors.iter().any(|tensor| tensor.role == Role::Prediction) && !model.shape.embeds;
    // The rows are copied as they are, so the new keys have to describe the same layout.
    if (is_ollamas || loses_a_block)
        && let Some(export) = rule(spec, &model).ok().filter(|export| export.shape == model.shape)
    {
        put_shape(&export, writer);
        rewritten.extend(["general.architecture", "general.parameter_count", &prefix]);
    }
    if (is_ollamas || spec.ollama.is_some())
        && let Some(text) = spec.text()?
    {
        put_usage(&text, model.shape.vocab, writer);
        rewritten.extend(["tokenizer.ggml.pre", "tokenizer.chat_template", "general.sampling."]);
    }
    carry_over(&spec.files[0].location, &rewritten, writer)
}

/// Copies the keys of `source`, but those that `rewritten` lists. An entry that ends in a dot stands for a group.
fn carry_over(source: &Location, rewritten: &[&str], writer: &mut Writer) -> Result<()> {
    let header = header::parse(&mut Opener::default().open(source)?, None)?;
    let mut bytes = vec![0; header.bytes as usize];
    let read = File::open(source.local()?).and_then(|mut file| file.read_exact(&mut bytes));
    read.map_err(|cause| Error::io(source, cause))?;
    for (key, span) in header.metadata.keys().zip(header.spans) {
        let names_key = |entry: &&str| key == entry || entry.ends_with('.') && key.starts_with(entry);
        if !NOT_CARRIED.iter().chain(rewritten).any(names_key) {
            writer.put_encoded(&bytes[span]);
        }
    }
    Ok(())
}

fn beyond_llama_cpp(model: &Description, export: &Export) -> Option<&'static str> {
    let states = |wanted| export.keys.iter().any(|(key, _)| *key == wanted);
    if !states("attention.sliding_window") && model.caches().any(|(_, heads)| heads.window.is_some()) {
        return Some("a sliding window in this architecture");
    }
    match export.shape.rope.as_ref()?.scaling {
        RopeScaling::Yarn { factor, beta_fast, beta_slow, attention_factor, truncate, .. } => {
            let is_usual = (beta_fast, beta_slow) == (32.0, 1.0)
                && (truncate || states("rope.scaling.yarn_truncate"))
                && (attention_factor - yarn_scale(factor, 1.0)).abs() < 1e-6;
            (!is_usual).then_some("YaRN with settings beyond its factor")
        }
        RopeScaling::Llama3 { .. } if export.architecture != "llama" => Some("Llama 3's RoPE in another architecture"),
        _ => None,
    }
}

fn put_shape(Export { architecture, shape, keys, .. }: &Export, writer: &mut Writer) {
    let (Some(heads), Some(rope), Some(window_tokens), Some(norm_eps)) =
        (shape.first_heads(), &shape.rope, shape.window_tokens, shape.norm_eps)
    else {
        unreachable!("a model that can be exported has all of these");
    };
    writer.put("general.architecture", *architecture);
    let mut counts = vec![
        ("block_count", shape.layers.len()),
        ("context_length", window_tokens),
        ("embedding_length", shape.hidden),
        ("vocab_size", shape.vocab),
        ("attention.head_count", heads.queries),
        ("attention.head_count_kv", heads.kv),
        ("attention.key_length", heads.key_dim),
        ("attention.value_length", heads.value_dim),
        ("rope.dimension_count", shape.turned_channels.unwrap_or(heads.key_dim)),
    ];
    if shape.pooling == Some(Pooling::Embedding) {
        // llama.cpp's number for the last token.
        counts.push(("pooling_type", 3));
    }
    match shape.layers[0].feed_forward {
        FeedForward::Dense { width } => counts.push(("feed_forward_length", width)),
        FeedForward::Routed { width, experts, active, .. } => counts.extend([
            ("expert_feed_forward_length", width),
            ("expert_count", experts),
            ("expert_used_count", active),
        ]),
    }
    let mut floats = vec![("rope.freq_base", rope.theta as f32), ("attention.layer_norm_rms_epsilon", norm_eps)];
    let scaling = match rope.scaling {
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
    for (key, value) in keys {
        let key = &format!("{architecture}.{key}");
        match value {
            Key::Count(count) => writer.put(key, &(*count as u32)),
            Key::Counts(counts) => writer.put(key, &Vec::from_iter(counts.iter().map(|&count| count as i32))),
            Key::Wide(numbers) => writer.put(key, numbers),
            Key::Flag(flag) => writer.put(key, flag),
            Key::Flags(flags) => writer.put(key, flags),
        }
    }
}

fn put_text(text: Option<&TextAssets>, vocab: usize, writer: &mut Writer) {
    let Some(text @ TextAssets { tokenizer: TokenizerSource::Gguf { model, tokens, kinds, merges, .. }, .. }) = text
    else {
        return writer.put("tokenizer.ggml.model", "none");
    };
    writer.put("tokenizer.ggml.model", model);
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
    put_usage(text, vocab, writer);
}

/// How the model is used: its splitting rule, its template and its sampling settings.
fn put_usage(text: &TextAssets, vocab: usize, writer: &mut Writer) {
    if let TokenizerSource::Gguf { pre: Some(pre), .. } = &text.tokenizer {
        writer.put("tokenizer.ggml.pre", pre);
    }
    text.chat_template.iter().for_each(|template| writer.put("tokenizer.chat_template", template));

    let sampling = text.sampling;
    let temperature = if sampling.do_sample == Some(false) { Some(0.0) } else { sampling.temperature };
    let floats = [
        ("temp", temperature),
        ("top_p", sampling.top_p),
        ("min_p", sampling.min_p),
        ("penalty_repeat", sampling.repetition_penalty),
        ("penalty_present", sampling.presence_penalty),
        ("penalty_freq", sampling.frequency_penalty),
    ];
    for (key, value) in floats {
        value.iter().for_each(|value| writer.put(&format!("general.sampling.{key}"), value));
    }
    sampling.top_k.iter().for_each(|&top_k| writer.put("general.sampling.top_k", &(top_k.min(vocab) as i32)));
    // llama.cpp reads none of these.
    if sampling.do_sample == Some(true) && temperature.is_none() {
        writer.put("general.sampling.do_sample", &true);
    }
    sampling.seed.iter().for_each(|seed| writer.put("general.sampling.seed", seed));
    if !text.stop.is_empty() {
        writer.put("general.sampling.stop", &text.stop);
    }
}
