//! Attention for many queries, which is bound by arithmetic.
//!
//! A *block* is up to 64 queries, one to a lane, so the softmax needs no sums across lanes. A *panel* is up to 128 tokens of the
//! cache, decoded once for several blocks.
//!
//! Where the processor multiplies 16-bit integers faster than f32, both products run on *pairs* of them, and the rounding is
//! about that of f16. An f32 cache always takes the f32 path. Each query, key and value has a scale of its own, so a query's
//! result depends on no other query, and on no token that it does not see.

mod pairs;
mod panel;
mod queries;

pub use panel::PANEL_TOKENS;
pub use queries::BLOCK_QUERIES;

use super::{Segment, cut, start};
use crate::parts::Tile;
use crate::simd::{Lanes, MAX_LANES, Simd};
use crate::{Isa, aligned};
use panel::Panel;
use queries::{Across, Block};
use std::ops::Range;
use tare_quant::{BlockType, RowFormat};

const MOST_BLOCKS: usize = 4;

/// How many queries share a pass over the cache: as many as keep their sums in the second-level cache.
pub fn sharing_queries(head_dim: usize) -> usize {
    BLOCK_QUERIES * (512 / head_dim.max(1)).clamp(1, MOST_BLOCKS)
}

/// A head's channels, padded to whole vectors.
fn channels(head_dim: usize) -> usize {
    head_dim.next_multiple_of(MAX_LANES)
}

pub(super) fn scratch_words(head_dim: usize) -> usize {
    let channels = channels(head_dim);
    let blocks = sharing_queries(head_dim) / BLOCK_QUERIES;
    PANEL_TOKENS * BLOCK_QUERIES + Panel::words(channels) + blocks * Block::words(channels)
}

/// What a run of tokens attends to.
#[derive(Clone, Copy)]
pub struct Seen<'a> {
    pub segments: &'a [Segment<'a>],
    /// The first token's. Each token sees the positions up to its own.
    pub position: usize,
    /// The most positions that a token sees.
    pub window: Option<usize>,
    pub sinks: &'a [f32],
}

/// Replaces queries by their attention outputs. Each row of `tile` holds one token's query heads of one KV head.
pub fn attend_blocks(isa: Isa, tile: &mut Tile<f32>, head_dim: usize, seen: Seen, scratch: &mut [f32]) {
    let group = tile.columns().len() / head_dim;
    let channels = channels(head_dim);
    let (scores, rest) = aligned(scratch).split_at_mut(PANEL_TOKENS * BLOCK_QUERIES);
    let scores = scores.as_chunks_mut().0;
    let (for_panel, for_blocks) = rest.split_at_mut(Panel::words(channels));

    for sharing in cut(0..tile.rows().len() * group, sharing_queries(head_dim)) {
        let runs = || cut(sharing.clone(), BLOCK_QUERIES);
        let mut blocks = [const { None }; MOST_BLOCKS];
        for ((queries, room), block) in runs().zip(for_blocks.chunks_mut(Block::words(channels))).zip(&mut blocks) {
            let lane = |query: usize| (seen.position + query / group, start(seen.sinks, query % group));
            let block = block.insert(Block::new(head_dim, queries.clone().map(lane), seen.window, room));
            let rows = &mut for_panel[..BLOCK_QUERIES * channels];
            rows.fill(0.0);
            for (query, row) in queries.zip(rows.chunks_exact_mut(channels)) {
                row[..head_dim].copy_from_slice(&tile.row(query / group)[query % group * head_dim..][..head_dim]);
            }
            transpose(isa, rows, channels, block.given.as_flattened_mut());
        }

        let end = seen.position + (sharing.end - 1) / group + 1;
        let mut pass = Pass { blocks: &mut blocks, panel: Panel::new(head_dim, channels, for_panel), scores };
        for segment in seen.segments {
            for stretch in segment.stretches(0..end) {
                with_simd!(isa, |s| pass.select(s.without_bf16(), segment, stretch));
            }
        }

        for (queries, block) in runs().zip(blocks.iter().flatten()) {
            let rows = &mut for_panel[..BLOCK_QUERIES * channels];
            transpose(isa, block.sums.as_flattened(), BLOCK_QUERIES, rows);
            for ((query, sums), total) in queries.zip(rows.chunks_exact(channels)).zip(block.totals) {
                let inverse = 1.0 / total;
                let out = &mut tile.row(query / group)[query % group * head_dim..][..head_dim];
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum * inverse);
            }
        }
    }
}

/// Both sides of the matrix are whole vectors. A row of `from` is `width` long.
fn transpose(isa: Isa, from: &[f32], width: usize, to: &mut [f32]) {
    #[inline(always)]
    fn by_vectors<S: Simd>(s: S, from: &[f32], width: usize, to: &mut [f32]) {
        let height = from.len() / width;
        for row in (0..height).step_by(S::LANES) {
            let rows = Lanes::new(s, bytemuck::cast_slice(&from[row * width..]), 4 * width, 4 * width);
            for first in (0..width).step_by(8) {
                for (column, vector) in (first..).zip(rows.words8(4 * first)) {
                    s.store(s.float_from_bits(vector), &mut to[column * height + row..]);
                }
            }
        }
    }
    vectorized!(isa, |s| by_vectors(s, from, width, to));
}

/// Some blocks' way through the cache.
struct Pass<'a, 'b> {
    blocks: &'b mut [Option<Block<'a>>],
    panel: Panel<'b>,
    scores: &'b mut [Across],
}

impl Pass<'_, '_> {
    fn select<S: Simd>(&mut self, s: S, segment: &Segment, stretch: Range<usize>) {
        let is_exact =
            [&segment.keys, &segment.values].iter().any(|rows| rows.format == RowFormat::Blocks(BlockType::F32));
        match (S::TILE_VECTORS, !is_exact && self.panel.head_dim.is_multiple_of(32)) {
            (4, true) if S::FAST_I16 => self.run::<S, 4, true>(s, segment, stretch),
            (4, _) => self.run::<_, 4, false>(s.for_floats(), segment, stretch),
            (_, true) if S::FAST_I16 => self.run::<S, 2, true>(s, segment, stretch),
            (_, _) => self.run::<_, 2, false>(s.for_floats(), segment, stretch),
        }
    }

    fn run<S: Simd, const V: usize, const PAIRS: bool>(&mut self, s: S, segment: &Segment, stretch: Range<usize>) {
        for block in self.blocks.iter_mut().flatten() {
            block.enter::<_, PAIRS>(s.for_floats(), segment, stretch.start);
        }
        for rows in cut(stretch.clone(), PANEL_TOKENS) {
            let positions = segment.positions.start + rows.start..segment.positions.start + rows.end;
            if self.blocks.iter().flatten().all(|block| block.tokens_seen(&positions) == 0) {
                continue;
            }
            self.panel.fill::<_, PAIRS>(s.for_floats(), segment, rows);
            for block in self.blocks.iter_mut().flatten() {
                block.attend::<S, V, PAIRS>(s, &self.panel, &positions, self.scores);
            }
        }
        for block in self.blocks.iter_mut().flatten() {
            block.leave(s.for_floats(), segment, stretch.start);
        }
    }
}
