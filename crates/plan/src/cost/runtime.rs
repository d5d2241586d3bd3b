//! What the process takes beside its weights and buffers. These are estimates, set just above what is measured.

use tare_formats::Spec;
use tare_models::{FeedForward, Shape};

use crate::config::settings::Settings;

/// Beside the program: its libraries, its heap before any model, and the edges of a mapped file.
const PROCESS_BYTES: u64 = 4_500_000;
/// The tokenizer's patterns and its tables of Unicode.
const TOKENIZER_BYTES: u64 = 1_000_000;
/// A place in the tokenizer's two tables of tokens, and in its table of merges.
const TOKEN_PLACE_BYTES: u64 = 66;
const MERGE_PLACE_BYTES: u64 = 17;
/// A token's text in both tables, with the gaps that building them leaves.
const TOKEN_TEXT_BYTES: u64 = 80;
/// A vocabulary has at most so many tokens that no merge makes. Any more are padding, which is not kept.
const UNMADE_TOKENS: u64 = 4096;
/// What building the tables takes beside them, for each token and for each merge.
const BUILDING_BYTES: u64 = 70;
/// Encoding the longest run of text that is not cut: in a prompt, and in a chat's message.
const PROMPT_BYTES: u64 = 12_000_000;
const MESSAGE_BYTES: u64 = 2_500_000;
/// The copy of a row of logits from which log probabilities are taken, for each token.
const LOGIT_BYTES: u64 = 4;
/// A worker's stack and allocator arena, as far as it touches them.
pub(crate) const THREAD_BYTES: u64 = 100_000;
/// The engine's record of one matrix; a mixture of experts has tens of thousands.
const MATRIX_BYTES: u64 = 512;
/// A slot's records of one layer's cache, and the ends of its last pages.
const LAYER_BYTES: u64 = 8192;
/// A second model's table of tensors and its program.
const DRAFTER_BYTES: u64 = 2_000_000;
/// The tries that grammars are matched against, at the peak of building them, for each token.
const TRIE_BYTES: u64 = 320;
/// The most that compiling a grammar may hold at any moment.
pub const GRAMMAR_COMPILE_BYTES: usize = 32_000_000;
/// What a compiled grammar may keep while its reply is written. It grows as the reply reaches new parts of it.
pub const GRAMMAR_BYTES: usize = 12_000_000;

/// What it takes for one model to hold each slot's reply to a grammar. Beside that, one grammar at a time may be past its
/// share, up to [`GRAMMAR_COMPILE_BYTES`]: while it is compiled, or in the step that ends it.
pub fn grammars_bytes(vocab: usize, slots: usize) -> u64 {
    TRIE_BYTES * vocab as u64 + (GRAMMAR_BYTES as u64).saturating_mul(slots as u64)
}

pub(crate) fn bytes(spec: &Spec, shape: &Shape, settings: &Settings) -> u64 {
    // Rendering a message, encoding it and sampling the reply take turns.
    let passing_bytes = helper_bytes(settings).max(MESSAGE_BYTES).max(LOGIT_BYTES * shape.vocab as u64);
    let text_bytes = tokenizer_bytes(spec).map_or(0, |bytes| bytes + passing_bytes);
    let slot_bytes = LAYER_BYTES * shape.layers.len() as u64;
    let compiling_bytes = (GRAMMAR_COMPILE_BYTES - GRAMMAR_BYTES) as u64;
    let grammar_bytes =
        if settings.has_grammars { grammars_bytes(shape.vocab, settings.slots) + compiling_bytes } else { 0 };
    process_bytes(settings)
        + grammar_bytes
        + slot_bytes * settings.slots as u64
        + text_bytes
        + THREAD_BYTES * settings.threads as u64
        + record_bytes(shape)
}

/// The whole process's peak before the weights are loaded, as it builds the tokenizer or encodes the prompt.
pub(crate) fn starting_bytes(spec: &Spec, settings: &Settings) -> u64 {
    let (tokens, merges) = spec.likely_tokenizer_size();
    let passing_bytes = helper_bytes(settings).max(PROMPT_BYTES).max(BUILDING_BYTES * (tokens + merges));
    process_bytes(settings) + tokenizer_bytes(spec).map_or(0, |bytes| bytes + passing_bytes)
}

fn helper_bytes(settings: &Settings) -> u64 {
    settings.helper_bytes + settings.helper_bytes_per_token * settings.context_tokens as u64
}

/// A run uses about half of the program's code, but Linux may map any of the rest beside it.
pub(crate) fn process_bytes(settings: &Settings) -> u64 {
    settings.program_bytes + PROCESS_BYTES
}

/// Once it is built, where there is one.
fn tokenizer_bytes(spec: &Spec) -> Option<u64> {
    let (tokens, merges) = spec.likely_tokenizer_size();
    let kept = tokens.min(merges + UNMADE_TOKENS);
    // A hash table has a power of two of places, and fills seven in eight.
    let places = |entries: u64| (entries * 8 / 7).next_power_of_two();
    (tokens > 0).then(|| {
        TOKENIZER_BYTES
            + TOKEN_PLACE_BYTES * places(kept)
            + MERGE_PLACE_BYTES * places(merges)
            + TOKEN_TEXT_BYTES * kept
    })
}

/// It has no tokenizer, and borrows the model's threads where that has any.
pub(crate) fn drafter_bytes(shape: &Shape, settings: &Settings) -> u64 {
    DRAFTER_BYTES + THREAD_BYTES * settings.threads as u64 + record_bytes(shape)
}

fn record_bytes(shape: &Shape) -> u64 {
    let matrices = shape.layers.iter().map(|layer| match layer.feed_forward {
        FeedForward::Dense { .. } => 16,
        FeedForward::Routed { experts, .. } => 16 + 3 * experts as u64,
    });
    MATRIX_BYTES * matrices.sum::<u64>()
}
