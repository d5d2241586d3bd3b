//! What a model carries for text, and the one way that text files are read.

use std::fmt::Display;
use std::fs::File;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::location::read_limited;
use crate::spec::{Format, Spec};
use crate::{checkpoint, gguf, limits};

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

impl Spec {
    /// Reads the tokenizer, the chat template and the sampling defaults. `None` where the model has no tokenizer,
    /// or is not on this machine.
    pub fn text(&self) -> Result<Option<TextAssets>> {
        match self.files.first().map(|file| &file.location).filter(|location| location.local().is_ok()) {
            Some(first) if self.format == Format::Gguf => gguf::text_assets(first),
            Some(_) => checkpoint::text_assets(Path::new(&self.origin)),
            None => Ok(None),
        }
    }
}

pub(crate) fn distinct_ids(ids: Vec<usize>) -> Vec<u32> {
    let mut seen = std::collections::HashSet::new();
    ids.into_iter().filter(|&id| seen.insert(id)).map(|id| id as u32).collect()
}

/// Reads a UTF-8 file, without its byte order mark.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    let name = path.as_ref().display();
    let file = File::open(&path).map_err(|cause| Error::io(&name, cause))?;
    decode_text(read_limited(file, &name, limits::TEXT_BYTES)?, name)
}

/// The same for bytes from elsewhere, such as a pipe; `name` is for the error.
pub fn decode_text(bytes: Vec<u8>, name: impl Display) -> Result<String> {
    // Latin letters in UTF-16 are valid UTF-8, with a NUL beside each.
    if bytes.iter().filter(|&&byte| byte == 0).count() > 1 + bytes.len() / 4 {
        return Err(Error::invalid(name, "the text is full of NUL bytes, so it is probably UTF-16; save it as UTF-8"));
    }
    let mut text = String::from_utf8(bytes).map_err(|cause| {
        let valid = &cause.as_bytes()[..cause.utf8_error().valid_up_to()];
        let line = 1 + valid.iter().filter(|&&byte| byte == b'\n').count();
        Error::invalid(name, format!("line {line} is not UTF-8 text; save the file as UTF-8"))
    })?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}
