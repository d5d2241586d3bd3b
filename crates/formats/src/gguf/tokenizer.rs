//! A GGUF's `tokenizer.*` and `general.sampling.*` keys.

use serde_json::{Value, json};
use tare_files::gguf::header::{self, Vocabulary};
use tare_files::limits::VOCAB;
use tare_files::{Error, Fields, Location, Opener, Result};

use crate::sampling::{SamplingDefaults, stop_strings};
use crate::source::ollama::Layers;
use crate::spec::unapplied;
use crate::text::{TextAssets, TokenizerSource};

/// A GGUF often names one end token where the model uses several, so llama.cpp also knows these by their text.
const END_TEXTS: [&str; 6] = ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"];
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
/// Where Llama 3's vocabulary has `<|eot_id|>`.
const LLAMA_3_END: usize = 128_009;

/// The settings in `ollama`, which its store keeps beside the file, come before the file's own.
pub(crate) fn text_assets(location: &Location, ollama: Option<&Layers>) -> Result<Option<TextAssets>> {
    let mut vocabulary = Vocabulary::default();
    let metadata = header::parse(&mut Opener::default().open(location)?, Some(&mut vocabulary))?.metadata;
    let Vocabulary { tokens, kinds, merges } = vocabulary;
    let file = location.to_string();
    let fields = Fields::new(&file, &metadata);
    let keys = Fields { prefix: "tokenizer.ggml.", ..fields };
    let Some(model) = keys.text("model")?.filter(|_| !tokens.is_empty()) else { return Ok(None) };
    if !kinds.is_empty() && kinds.len() != tokens.len() {
        return Err(keys.wrong("token_type", &format!("as long as the {} tokens", tokens.len())));
    }
    // Writers mark "none" with -1 or with its unsigned twin.
    let id = |key: &str| match keys.number(key)? {
        Some(id) if id < 0.0 || id == f64::from(u32::MAX) => Ok(None),
        _ => keys.count(key, tokens.len() - 1),
    };
    let bos = id("bos_token_id")?;
    let eos = id("eos_token_id")?;
    let mut ends: Vec<usize> = [eos, id("eot_token_id")?, id("eom_token_id")?].into_iter().flatten().collect();
    ends.extend(keys.counts("eos_token_ids", VOCAB)?.unwrap_or_default());
    let is_control = |id: usize| kinds.get(id).is_none_or(|&kind| kind == CONTROL);
    ends.extend((0..tokens.len()).filter(|&id| is_control(id) && END_TEXTS.contains(&tokens[id].as_str())));
    let pre = match keys.text("pre")? {
        unnamed @ (None | Some("default")) => {
            usual_splitting(fields.text("general.architecture")?, &tokens).or(unnamed)
        }
        named => named,
    };
    let lacking = json!({"normalizer.lowercase": [false], "normalizer.strip_accents": [false], "suppress_tokens": []});
    if let Some(cause) = unapplied::refusal(&unapplied::asking(keys, &lacking)) {
        return Err(Error::unsupported(location, cause));
    }

    let mut places = Vec::from_iter(ollama.map(Layers::parameters));
    places.push(Fields { prefix: "general.sampling.", ..fields });
    let seed = places.iter().find_map(|keys| keys.get("seed")).and_then(Value::as_u64);
    let mut stop = stop_strings(&places)?;
    if ollama.is_some() {
        // Ollama's stops list the markers of its own template, which is not run. Some also occur inside a sound reply.
        let added = tokens.iter().zip(&kinds).filter(|(_, kind)| [CONTROL, USER_DEFINED].contains(kind));
        let markers = Vec::from_iter(added.map(|(token, _)| token.as_str()).filter(|token| token.starts_with('<')));
        stop.retain(|text| !markers.iter().any(|marker| text.contains(marker)));
    }
    Ok(Some(TextAssets {
        chat_template: fields.text("tokenizer.chat_template")?.map(String::from),
        bos_token: bos.map(|id| tokens[id].clone()),
        eos_token: eos.map(|id| tokens[id].clone()),
        add_bos: keys
            .flag("add_bos_token")?
            .unwrap_or(model == "llama" || matches!(pre, Some("llama3" | "llama-v3" | "llama-bpe"))),
        end_tokens: crate::text::distinct_ids(ends),
        sampling: SamplingDefaults { seed, ..SamplingDefaults::read(&places)? },
        stop,
        tokenizer: TokenizerSource::Gguf { model: model.into(), pre: pre.map(String::from), tokens, kinds, merges },
    }))
}

/// The splitting rule of a file that names none, as Ollama's converter writes any rule that it does not know.
fn usual_splitting(architecture: Option<&str>, tokens: &[String]) -> Option<&'static str> {
    match architecture? {
        "gptoss" | "gpt-oss" => Some("gpt-4o"),
        "qwen2" => Some("qwen2"),
        "qwen35" | "qwen35moe" => Some("qwen35"),
        "llama" if tokens.get(LLAMA_3_END)? == "<|eot_id|>" => Some("llama-bpe"),
        _ => None,
    }
}
