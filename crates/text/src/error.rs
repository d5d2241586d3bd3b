use std::path::PathBuf;

use crate::template::fuel::TEMPLATE_FUEL;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Format(#[from] tare_formats::Error),
    #[error("the model has no tokenizer: it needs tokenizer.json, vocab.json with merges.txt, or a GGUF's own")]
    NoTokenizer,
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("the tokenizer is damaged: {0}")]
    Vocabulary(String),
    #[error("the tokenizer is `{0}`, and only byte-level BPE is supported")]
    UnsupportedTokenizer(String),
    #[error("{key} is {found}, which names no known rule for splitting text (known: {known})")]
    UnknownSplitting { key: &'static str, found: String, known: String },
    #[error("the tokenizer splits text by a rule that a GGUF has no name for")]
    UnnamedSplitting,
    #[error("cannot tokenize the text: {0}")]
    Encode(String),
    #[error("the model has no chat template; give it a raw prompt")]
    NoTemplate,
    #[error("the chat template failed: {0}")]
    Template(String),
    #[error("the chat template did not finish within {TEMPLATE_FUEL} steps, and 8 more for each pair of messages")]
    TemplateFuel,
    #[error("{0}")]
    Blind(String),
    #[error("not a chat request: {0}")]
    Chat(String),
}
