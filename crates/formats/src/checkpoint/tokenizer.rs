//! The tokenizer, template and generation files beside a checkpoint's config.

use std::path::Path;

use serde_json::{Map, Value, json};
use tare_files::limits::VOCAB;
use tare_files::{Fields, Location, Opener, Result, optional, read_text};

use super::file_names::CONFIG;
use crate::sampling::{SamplingDefaults, stop_strings};
use crate::text::{TextAssets, TokenizerSource, distinct_ids};

/// A JSON file that may be absent, in which case it has no keys.
struct Sidecar {
    file: String,
    map: Map<String, Value>,
}

impl Sidecar {
    fn read(beside: &Path, name: &str) -> Result<Self> {
        let location = Location::Path(beside.with_file_name(name));
        let map = optional(Opener::default().open(&location))?.map(|stream| stream.json()).transpose()?;
        Ok(Self { file: location.to_string(), map: map.unwrap_or_default() })
    }

    fn keys(&self) -> Fields<'_> {
        Fields::new(&self.file, &self.map)
    }

    /// A special token is its text, or an object with the text in `content`.
    fn token(&self, key: &str) -> Option<String> {
        let value = self.map.get(key)?;
        value.as_str().or(value["content"].as_str()).map(String::from)
    }
}

pub(crate) fn tokenizer_files(beside: &Path) -> Option<TokenizerSource> {
    let [json, vocab, merges, config] =
        ["tokenizer.json", "vocab.json", "merges.txt", "tokenizer_config.json"].map(|name| beside.with_file_name(name));
    if json.exists() {
        return Some(TokenizerSource::Json(json));
    }
    (vocab.exists() && merges.exists()).then_some(TokenizerSource::VocabAndMerges { vocab, merges, config })
}

pub(crate) fn text_assets(beside: &Path) -> Result<Option<TextAssets>> {
    let Some(tokenizer) = tokenizer_files(beside) else { return Ok(None) };
    let settings = Sidecar::read(beside, "tokenizer_config.json")?;
    let special = Sidecar::read(beside, "special_tokens_map.json")?;
    let generation = Sidecar::read(beside, "generation_config.json")?;
    let model = Sidecar::read(beside, CONFIG)?;
    let configs = Vec::from_iter([Some(model.keys()), model.keys().section("text_config")?].into_iter().flatten());
    let chosen = Vec::from_iter(configs.iter().map(|config| without_filled_in_defaults(config.map)));
    let mut places = vec![generation.keys()];
    places.extend(chosen.iter().map(|map| Fields::new(&model.file, map)));
    let token = |key| settings.token(key).or_else(|| special.token(key));
    let bos_token = token("bos_token");
    let eos_token = token("eos_token");

    let mut ends = Vec::new();
    for keys in &places {
        ends.extend(keys.counts("eos_token_id", VOCAB)?.unwrap_or_default());
    }
    let added = settings.keys().section("added_tokens_decoder")?.into_iter().flat_map(|added| added.map);
    let is_end = |token: &Value| {
        token["content"].as_str().is_some_and(|text| Some(text) == eos_token.as_deref() || text == "<|endoftext|>")
    };
    ends.extend(
        added.filter(|(_, token)| is_end(token)).filter_map(|(id, _)| id.parse::<u32>().ok().map(|id| id as usize)),
    );

    let chat_template = match optional(read_text(beside.with_file_name("chat_template.jinja")))? {
        Some(template) => Some(template),
        None => match template(settings.keys())? {
            None => template(Sidecar::read(beside, "chat_template.json")?.keys())?,
            found => found,
        },
    };
    Ok(Some(TextAssets {
        tokenizer,
        chat_template,
        // Llama 3 says so only in its tokenizer's post-processor.
        add_bos: settings.keys().flag("add_bos_token")?.unwrap_or(bos_token.as_deref() == Some("<|begin_of_text|>")),
        bos_token,
        eos_token,
        end_tokens: distinct_ids(ends),
        sampling: SamplingDefaults::read(&places)?,
        stop: stop_strings(&places)?,
    }))
}

/// transformers 4 saved some configs with every default of its own filled in, and those are nobody's choice. They would
/// make a thinking model greedy. Such a config is known by its `num_beam_groups`.
fn without_filled_in_defaults(config: &Map<String, Value>) -> Map<String, Value> {
    let mut config = config.clone();
    if config.contains_key("num_beam_groups") {
        let defaults = json!({
            "do_sample": false, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0,
        });
        config.retain(|key, value| defaults.get(key) != Some(value));
    }
    config
}

/// One template, or the default of a list of named ones.
fn template(keys: Fields) -> Result<Option<String>> {
    let text = match keys.get("chat_template") {
        Some(Value::Array(named)) => {
            named.iter().find(|entry| entry["name"] == "default").and_then(|entry| entry["template"].as_str())
        }
        _ => keys.text("chat_template")?,
    };
    Ok(text.map(String::from))
}
