//! A GGUF's `tokenizer.*` and `general.sampling.*` keys.

use tare_files::gguf::header::{self, Vocabulary};
use tare_files::limits::VOCAB;
use tare_files::{Fields, Location, Opener, Result};

use crate::text::{SamplingDefaults, TextAssets, TokenizerSource};

/// A GGUF often names one end token where the model uses several, so llama.cpp also knows these by their text.
const END_TEXTS: [&str; 6] = ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"];
const CONTROL: i32 = 3;

pub(crate) fn text_assets(location: &Location) -> Result<Option<TextAssets>> {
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
    let (bos, eos) = (id("bos_token_id")?, id("eos_token_id")?);
    let mut ends: Vec<usize> = [eos, id("eot_token_id")?, id("eom_token_id")?].into_iter().flatten().collect();
    ends.extend(keys.counts("eos_token_ids", VOCAB)?.unwrap_or_default());
    let is_control = |id: usize| kinds.get(id).is_none_or(|&kind| kind == CONTROL);
    ends.extend((0..tokens.len()).filter(|&id| is_control(id) && END_TEXTS.contains(&tokens[id].as_str())));
    let pre = keys.text("pre")?;
    let sampling = Fields { prefix: "general.sampling.", ..fields };
    Ok(Some(TextAssets {
        chat_template: fields.text("tokenizer.chat_template")?.map(String::from),
        bos_token: bos.map(|id| tokens[id].clone()),
        eos_token: eos.map(|id| tokens[id].clone()),
        add_bos: keys
            .flag("add_bos_token")?
            .unwrap_or(model == "llama" || matches!(pre, Some("llama3" | "llama-v3" | "llama-bpe"))),
        end_tokens: crate::text::distinct_ids(ends),
        sampling: SamplingDefaults::read(sampling, "temp", "penalty_repeat")?,
        tokenizer: TokenizerSource::Gguf { model: model.into(), pre: pre.map(String::from), tokens, kinds, merges },
    }))
}
