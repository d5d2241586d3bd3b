//! One file or folder for each API. None reads or writes another's JSON.

pub mod completions;
pub mod embeddings;
pub mod infill;
pub mod markdown;
pub mod messages;
pub mod ollama;
pub mod rerank;
pub mod responses;
pub mod status;
pub mod tokens;
