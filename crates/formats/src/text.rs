//! What a model carries for text.

use std::path::PathBuf;

use crate::sampling::SamplingDefaults;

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
    /// Texts that end a reply whose request names none.
    pub stop: Vec<String>,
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

pub(crate) fn distinct_ids(ids: Vec<usize>) -> Vec<u32> {
    let mut seen = std::collections::HashSet::new();
    ids.into_iter().filter(|&id| seen.insert(id)).map(|id| id as u32).collect()
}
