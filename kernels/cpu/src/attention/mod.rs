//! Attention over stored keys and values, for all the query heads of one KV head in one pass.
//!
//! Softmax is online, so scratch does not grow with the cache. Scores are in base 2: queries arrive multiplied
//! by [`query_scale`]. Rotated rows are never rotated back: the queries and the running sums are turned instead.
//!
//! A *sink* is a learned score, one for each query head, that joins the softmax and has no value. It comes unscaled. Where
//! there are none, their slice is empty.

mod block;
mod indexed;
mod rows;
mod shaping;
mod single;
mod store;

pub use block::{BLOCK_QUERIES, PANEL_TOKENS, Seen, attend_blocks, sharing_queries};
pub use indexed::{Chosen, attend_chosen, choose_groups, score_groups};
pub use rows::Rows;
pub use single::{attend_single, merge, partial_words};
pub use store::{TieredHead, encode_row};

use std::ops::Range;

use tare_quant::tiers::STRETCH_TOKENS;

/// A prompt that is cut at a multiple of this many tokens is attended to as it would be whole.
pub const TILE_TOKENS: usize = TOKENS;
/// Fewer queries than this leave most of a block's lanes idle, and go a token at a time.
pub const FEWEST_IN_A_BLOCK: usize = BLOCK_QUERIES / 8;

/// The most parts that one token's pass over a head is split into.
pub const MAX_SPLITS: usize = 32;

/// Tokens in each part of a cache of `length`. It depends on nothing else, so neither does the result.
pub fn split_tokens(length: usize) -> usize {
    length.div_ceil(MAX_SPLITS).next_multiple_of(128)
}

/// The least head size of this or more that takes the fastest kernels. Zeros added to a head change none of its results.
pub fn padded_head(head_dim: usize) -> usize {
    head_dim.next_multiple_of(32)
}

pub fn query_scale(head_dim: usize) -> f32 {
    std::f32::consts::LOG2_E / (head_dim as f32).sqrt()
}

/// Words of scratch that any kernel here needs, for `group` query heads a KV head.
pub fn scratch_words(group: usize, head_dim: usize) -> usize {
    let alone = single::scratch_words(group, head_dim) + indexed::scratch_words(head_dim);
    let needs = [block::scratch_words(head_dim), alone, store::scratch_words(head_dim)];
    needs.into_iter().fold(0, usize::max) + crate::ALIGNMENT_WORDS
}

/// The keys and values of consecutive positions.
#[derive(Clone)]
pub struct Segment<'a> {
    pub keys: Rows<'a>,
    pub values: Rows<'a>,
    pub positions: Range<usize>,
}

/// Tokens in a *tile*, which are decoded together. A tile never straddles two blocks' means.
const TOKENS: usize = 32;

impl Segment<'_> {
    /// The rows that hold `positions`, in runs that are each stored in one basis.
    fn stretches(&self, positions: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let row = |position: usize| position.clamp(self.positions.start, self.positions.end) - self.positions.start;
        let is_flipped = self.keys.is_flipped || self.values.is_flipped;
        cut(row(positions.start)..row(positions.end), if is_flipped { STRETCH_TOKENS } else { usize::MAX })
    }
}

/// `rows`, cut at each multiple of `size`.
fn cut(Range { start, end }: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let parts =
        (start / size..end.div_ceil(size)).map(move |part| (part * size).max(start)..end.min((part + 1) * size));
    parts.filter(|part| !part.is_empty())
}

/// Where a running maximum starts: under any real score, and far above a masked one.
const NO_SCORE: f32 = -1e20;
const MASKED: f32 = -1e30;

/// The top score and the total weight that a query starts from.
fn start(sinks: &[f32], query: usize) -> (f32, f32) {
    sinks.get(query).map_or((NO_SCORE, 0.0), |sink| (sink * std::f32::consts::LOG2_E, 1.0))
}
