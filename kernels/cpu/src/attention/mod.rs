//! Attention over stored keys and values, for all the query heads of one KV head in one pass.
//!
//! Softmax is online, so scratch does not grow with the cache. Scores are in base 2: queries arrive multiplied
//! by [`query_scale`].

mod block;
mod rows;
mod single;

pub use block::{BLOCK_QUERIES, attend_block};
pub use rows::{Rows, encode_row};
pub use single::{attend_single, merge, partial_words};

use std::ops::Range;

/// The most parts that one token's pass over a head is split into.
pub const MAX_SPLITS: usize = 32;

/// Tokens in each part of a cache of `length`. It depends on nothing else, so neither does the result.
pub fn split_tokens(length: usize) -> usize {
    length.div_ceil(MAX_SPLITS).next_multiple_of(256)
}

pub fn query_scale(head_dim: usize) -> f32 {
    std::f32::consts::LOG2_E / (head_dim as f32).sqrt()
}

/// Words of scratch that either kernel needs, for `group` query heads a KV head.
pub fn scratch_words(group: usize, head_dim: usize) -> usize {
    block::scratch_words(head_dim).max(single::scratch_words(group)) + crate::ALIGNMENT_WORDS
}

/// The keys and values of consecutive positions.
#[derive(Clone)]
pub struct Segment<'a> {
    pub keys: Rows<'a>,
    pub values: Rows<'a>,
    pub positions: Range<usize>,
    /// A query sees a key here when it is this many positions later.
    pub ages: Range<usize>,
}

impl Segment<'_> {
    /// The positions that some query at `queries` sees.
    fn seen_by(&self, queries: Range<usize>) -> Range<usize> {
        let start = (queries.start + 1).saturating_sub(self.ages.end).max(self.positions.start);
        start..queries.end.saturating_sub(self.ages.start).min(self.positions.end)
    }
}

/// Where a running maximum starts: under any real score, and far above a masked one.
const NO_SCORE: f32 = -1e20;
const MASKED: f32 = -1e30;
