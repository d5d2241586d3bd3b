//! The files of a checkpoint, other than its weights.

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const SPLIT_TOKENIZER: [&str; 2] = ["vocab.json", "merges.txt"];
/// Lists the weights that were rotated, and that give nonsense unless their inputs are rotated too.
pub(crate) const HADAMARD_MANIFEST: &str = "hadamard_packing.json";
pub(crate) const IMAGE_PROCESSOR: &str = "preprocessor_config.json";
pub(crate) const PROCESSOR: &str = "processor_config.json";
pub(crate) const SIDECARS: [&str; 9] = [
    CONFIG,
    HADAMARD_MANIFEST,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    IMAGE_PROCESSOR,
    PROCESSOR,
];
