//! What the process takes beside its weights and buffers. These are estimates, set just above what is measured.

use tare_formats::Spec;
use tare_models::{FeedForward, Shape};

use crate::settings::Settings;

/// The program's code and heap, before any model.
const PROCESS_BYTES: u64 = 22_000_000;
/// The tokenizer's tables at the peak of building them, for each token and for each merge.
const TOKEN_BYTES: u64 = 170;
const MERGE_BYTES: u64 = 120;
/// Encoding the longest run of text that is not cut. A larger tokenizer has more than this to spare once it is built.
const ENCODING_BYTES: u64 = 8_000_000;
/// A worker's stack and allocator arena, as far as it touches them.
const THREAD_BYTES: u64 = 100_000;
/// The engine's record of one matrix; a mixture of experts has tens of thousands.
const MATRIX_BYTES: u64 = 512;
/// A second model's table of tensors and its program.
const GUESSER_BYTES: u64 = 2_000_000;

pub(crate) fn bytes(spec: &Spec, shape: &Shape, settings: &Settings) -> u64 {
    let (tokens, merges) = spec.likely_tokenizer_size();
    let tokenizer_bytes = if tokens == 0 { 0 } else { ENCODING_BYTES.max(TOKEN_BYTES * tokens + MERGE_BYTES * merges) };
    PROCESS_BYTES + tokenizer_bytes + THREAD_BYTES * settings.threads as u64 + record_bytes(shape)
}

/// It has no tokenizer, and borrows the model's threads where that has any.
pub(crate) fn guesser_bytes(shape: &Shape, settings: &Settings) -> u64 {
    GUESSER_BYTES + THREAD_BYTES * settings.threads as u64 + record_bytes(shape)
}

fn record_bytes(shape: &Shape) -> u64 {
    let matrices = shape.layers.iter().map(|layer| match layer.feed_forward {
        FeedForward::Dense { .. } => 16,
        FeedForward::Routed { experts, .. } => 16 + 3 * experts as u64,
    });
    MATRIX_BYTES * matrices.sum::<u64>()
}
