//! What a file may claim. Each limit is far above any published model's figure, and together they keep every
//! product of a model's dimensions inside a `u64`.

/// A GGUF's metadata and tensor table, or a safetensors header.
pub const HEADER_BYTES: u64 = 100 << 20;
/// A config, an index or a manifest.
pub const JSON_BYTES: u64 = 64 << 20;
/// A prompt, a template or any other text file.
pub const TEXT_BYTES: u64 = 1 << 30;
/// One string of GGUF metadata.
pub const STRING_BYTES: u64 = 32 << 20;
/// A metadata key or a tensor's name.
pub const NAME_BYTES: u64 = 1024;
pub const METADATA_ENTRIES: u64 = 1 << 16;
pub const ARRAY_ITEMS: u64 = 1 << 24;
pub const ARRAY_DEPTH: u64 = 8;
pub const TENSORS: u64 = 1 << 20;
pub const TENSOR_DIMENSIONS: u64 = 8;
pub const SHARDS: u64 = 4096;
/// The values of all tensors together, and their bytes.
pub const MODEL_SIZE: u64 = 1 << 56;

pub const LAYERS: usize = 1 << 10;
pub const HIDDEN: usize = 1 << 17;
pub const WIDTH: usize = 1 << 19;
pub const EXPERTS: usize = 1 << 13;
pub const HEADS: usize = 1 << 12;
pub const HEAD_DIM: usize = 1 << 13;
pub const VOCAB: usize = 1 << 24;
pub const TOKENS: usize = 1 << 30;
