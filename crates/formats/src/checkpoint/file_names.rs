//! The files of a checkpoint, other than its weights.

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const SPLIT_TOKENIZER: [&str; 2] = ["vocab.json", "merges.txt"];
pub(crate) const SIDECARS: [&str; 6] = [
    CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];
