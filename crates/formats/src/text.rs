//! What a model carries for text.

use std::path::PathBuf;

use tare_files::{Error, Fields, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct TextAssets {
    pub tokenizer: TokenizerSource,
    pub chat_template: Option<String>,
    pub bos_token: Option<String>,
    pub eos_token: Option<String>,
    /// A raw prompt starts with the BOS token.
    pub add_bos: bool,
    /// Ids that end a reply. A checkpoint may name one more by its text alone, in `eos_token`.
    pub end_tokens: Vec<u32>,
    pub sampling: SamplingDefaults,
}

#[derive(Clone, Debug, PartialEq)]
pub enum TokenizerSource {
    Json(PathBuf),
    VocabAndMerges {
        vocab: PathBuf,
        merges: PathBuf,
        config: PathBuf,
    },
    /// `kinds` is as long as `tokens`, or empty.
    Gguf {
        model: String,
        pre: Option<String>,
        tokens: Vec<String>,
        kinds: Vec<i32>,
        merges: Vec<String>,
    },
}

/// The settings that the model's authors recommend.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub top_k: Option<usize>,
    pub do_sample: Option<bool>,
}

impl SamplingDefaults {
    /// The two formats differ in two key names.
    pub(crate) fn read(keys: Fields, temperature: &str, penalty: &str) -> Result<Self> {
        let number = |key| Ok::<_, Error>(keys.number(key)?.map(|value| value as f32));
        Ok(Self {
            temperature: number(temperature)?,
            top_p: number("top_p")?,
            min_p: number("min_p")?,
            repetition_penalty: number(penalty)?,
            // Both 0 and -1 are written for "off".
            top_k: keys.number("top_k")?.map(|top_k| top_k.max(0.0) as usize),
            do_sample: keys.flag("do_sample")?,
        })
    }
}

pub(crate) fn distinct_ids(ids: Vec<usize>) -> Vec<u32> {
    let mut seen = std::collections::HashSet::new();
    ids.into_iter().filter(|&id| seen.insert(id)).map(|id| id as u32).collect()
}
