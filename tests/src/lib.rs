//! The fixtures, as the end-to-end tests of the library and of the binary read them.

pub mod experts;
pub mod gguf;
pub mod hub;
pub mod ollama;
pub mod planted;
pub mod tolerance;
pub mod vision;

use std::fs;
use std::path::{Path, PathBuf};

/// Every model with transformers' logits beside it, in each format that it has. `blocks` is apart: its activations
/// are rounded to 8 bits.
pub const FLOAT_MODELS: [&str; 12] = [
    "dense",
    "dense/model.gguf",
    "moe",
    "moe-step",
    "moe-tied",
    "moe-tied/model.gguf",
    "yarn",
    "yarn/model.gguf",
    "qwen2",
    "qwen2/model.gguf",
    "llama",
    "llama/model.gguf",
];
pub const BLOCKS_MODEL: &str = "blocks/model.gguf";
/// Like those two, in rarer types.
pub const FP8_MODEL: &str = "fp8";
pub const RARE_BLOCKS_MODEL: &str = "rare-blocks/model.gguf";
/// Float models with a sliding window that their 41 tokens go past.
pub const WINDOWED_MODELS: [&str; 2] = ["mistral", "window"];
/// A float model whose feed-forward no fusion covers.
pub const BIASED_MODEL: &str = "biases";

/// Float models with Gated DeltaNet layers, and 150 tokens. Each GGUF is from llama.cpp's converter.
pub const HYBRID_MODELS: [&str; 7] = [
    "hybrid",
    "hybrid/model.gguf",
    "hybrid-moe",
    "hybrid-moe/model.gguf",
    "next",
    "next/model.gguf",
    "next-whole/model.gguf",
];
pub const HYBRID_FP8_MODEL: &str = "hybrid-fp8";
/// In f32, with 150 tokens: five times what their indexes choose, or more.
pub const QWEN4_MODELS: [&str; 4] = ["flash-next", "flash-next/model.gguf", "qwen4-moe", "qwen4"];
/// With 150 tokens and a window of 16. The first two have experts in MXFP4.
pub const GPT_OSS_MODELS: [&str; 3] = ["gpt-oss", "gpt-oss/model.gguf", "gpt-oss-bf16"];

pub fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("fixtures")
}

/// Published files that are not ours to keep. The tests that read them are in `tests/published`.
pub fn published(name: &str) -> Option<PathBuf> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/data").join(name);
    path.exists().then_some(path)
}

fn beside(model: &str, file: &str) -> PathBuf {
    fixtures().join(model.trim_end_matches("/model.gguf")).join(file)
}

pub fn tokens(model: &str) -> Vec<u32> {
    fs::read_to_string(beside(model, "tokens.txt")).unwrap().split_whitespace().map(|id| id.parse().unwrap()).collect()
}

/// What transformers computes from [`tokens`]: `[tokens, vocab]`.
pub fn expected_logits(model: &str) -> Vec<f32> {
    read_f32(&beside(model, "logits.f32"))
}

/// Transformers' greedy continuation of [`tokens`], of at most 24 tokens.
pub fn expected_reply(model: &str, repetition_penalty: f32) -> Vec<u32> {
    let replies: serde_json::Value = serde_json::from_slice(&fs::read(beside(model, "greedy.json")).unwrap()).unwrap();
    serde_json::from_value(replies[format!("{repetition_penalty:.1}")].clone()).unwrap()
}

pub fn read_f32(path: &Path) -> Vec<f32> {
    fs::read(path).unwrap().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

/// A copy of a fixture's folder that a test may damage.
pub fn copy_of(model: &str) -> tempfile::TempDir {
    let copy = tempfile::Builder::new().prefix("modèle copy ").tempdir().unwrap();
    for entry in fs::read_dir(fixtures().join(model)).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    copy
}

/// A checkpoint of any size, whose weights are all 0.
pub fn write_zero_checkpoint(folder: &Path, config: &serde_json::Value) {
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    let model = tare_formats::Spec::open(folder.join("config.json")).unwrap().description().unwrap();
    let mut end = 0;
    // Weights that share a tensor are its rows, one after the other. Each expert has its own.
    let tensors = model.weights.chunk_by(|one, next| one.in_checkpoint == next.in_checkpoint).flat_map(|parts| {
        let (name, mut shape) = (&parts[0].in_checkpoint, parts[0].shape.clone());
        shape[0] = parts.iter().map(|part| part.shape[0]).sum();
        let copies = if name.contains("{expert}") { shape.remove(0) } else { 1 };
        (0..copies).map(move |expert| (name.replace("{expert}", &expert.to_string()), shape.clone()))
    });
    let entries = tensors.map(|(name, shape)| {
        let offsets = [end, end + 2 * shape.iter().product::<u64>()];
        end = offsets[1];
        (name, serde_json::json!({"dtype": "F16", "shape": shape, "data_offsets": offsets}))
    });
    let header = entries.collect::<serde_json::Value>().to_string();
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; end as usize]].concat();
    fs::write(folder.join("model.safetensors"), file).unwrap();
}

/// Changes a JSON file in place.
pub fn edit_json(path: &Path, change: impl FnOnce(&mut serde_json::Value)) {
    let mut value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    change(&mut value);
    fs::write(path, value.to_string()).unwrap();
}

/// The largest difference; NaN if either side has one.
pub fn worst_error(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    found.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}

/// The root mean square of the difference, as a share of that of `expected`.
pub fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    let difference: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (difference / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}
