//! Storing one feed's keys and values, and attending over its cache.

use std::ops::Range;

use tare_cpu::attention::{self, BLOCK_QUERIES, FEWEST_IN_A_BLOCK, TILE_TOKENS};
use tare_cpu::parts::{Bands, Grid};
use tare_cpu::team::Workers;
use tare_models::Heads;
use tare_quant::tiers::Pairs;
use tare_state::{Layer, LayerReader, Projected};

use crate::backend::Keep;

/// One feed's rows, the first of them at `position`. Attention's results replace the queries.
pub(super) struct Fresh<'a> {
    pub position: usize,
    pub queries: &'a mut [f32],
    pub keys: &'a [f32],
    pub values: &'a [f32],
    pub pairs: Pairs,
    pub keep: Keep,
}

/// Where a pass of several chunks is cut for attention, whose rounding depends on that.
#[derive(Clone, Copy)]
pub(super) struct Chunks {
    pub tokens: usize,
    /// At multiples of that from the sequence's start, as a scheduler cuts, and not from the feed's.
    pub from_start: bool,
}

impl Chunks {
    pub const WHOLE: Self = Self { tokens: usize::MAX, from_start: false };

    /// The positions in each chunk of a feed.
    pub fn of(self, position: usize, count: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let end = position + count;
        let from = move |start: usize| {
            let tokens = self.tokens - if self.from_start { start % self.tokens } else { 0 };
            (start < end).then(|| start..start + tokens.min(end - start))
        };
        std::iter::successors(from(position), move |last| from(last.end))
    }
}

/// The most of its first `shared` tokens that a prompt of `length` can keep from another, and still be attended to as in a
/// fresh run: whole tiles, with enough left over to fill a block.
pub fn exact_prefix(shared: usize, length: usize) -> usize {
    shared.min(length.saturating_sub(FEWEST_IN_A_BLOCK)) / TILE_TOKENS * TILE_TOKENS
}

pub(super) fn feed(workers: &mut Workers, heads: Heads, cache: &mut Layer, fresh: Fresh, partials: &mut [f32]) {
    let width = heads.query_width();
    let rows = fresh.queries.len() / width;
    let mut done = 0;
    while done < rows {
        let position = fresh.position + done;
        let queries = &mut fresh.queries[done * width..];
        let keys = &fresh.keys[done * heads.key_width()..];
        let values = &fresh.values[done * heads.value_width()..];
        let stored = cache.append(workers, Projected { position, queries, keys, values, pairs: fresh.pairs });
        done += stored;
        // The rows that are wanted, and of those the last ones that attend alone.
        let last = usize::from(done == rows);
        let (wanted, alone) = match fresh.keep {
            Keep::All => (stored, 0),
            Keep::Last => (last, last),
            Keep::AllAndLast => (stored, last),
            Keep::Trial => (stored, stored),
        };
        let together = Some(wanted - alone).filter(|&rows| rows > 1 && rows * heads.group() >= FEWEST_IN_A_BLOCK);
        let queries = &mut queries[(stored - wanted) * width..stored * width];
        let (in_blocks, singly) = queries.split_at_mut(together.unwrap_or(0) * width);
        let last_seen = cache.last_row_seen(position + stored - wanted);
        if together.is_some() {
            blocks(workers, heads, &cache.read(), last_seen, in_blocks);
        }
        for (last_seen, queries) in (last_seen + together.unwrap_or(0)..).zip(singly.chunks_exact_mut(width)) {
            single(workers, heads, &cache.read(), last_seen + 1, queries, partials);
        }
    }
}

/// The first token sees the cache up to row `last_seen`, and each other one a row more.
fn blocks(workers: &mut Workers, heads: Heads, cache: &LayerReader, last_seen: usize, queries: &mut [f32]) {
    let isa = workers.isa;
    let width = heads.query_width();
    let length = last_seen + queries.len() / width;
    let bands = Bands::Every((BLOCK_QUERIES / heads.group()).max(1));
    workers.for_each(Grid::new(queries, width, width / heads.kv, bands).by_column(), |mut tile, scratch| {
        let segments = cache.segments(tile.column, length);
        let position = last_seen + tile.rows().start;
        attention::attend_block(isa, &mut tile, heads.key_dim, position, &segments, scratch);
    });
}

/// Splits each head's first `length` rows among the threads, and merges the parts.
fn single(
    workers: &mut Workers,
    heads: Heads,
    cache: &LayerReader,
    length: usize,
    queries: &mut [f32],
    partials: &mut [f32],
) {
    let isa = workers.isa;
    let head_dim = heads.key_dim;
    let group_width = heads.group() * head_dim;
    let part_tokens = attention::split_tokens(length);
    let part_words = attention::partial_words(heads.group(), head_dim);
    let head_words = length.div_ceil(part_tokens) * part_words;
    let partials = &mut partials[..heads.kv * head_words];
    workers.for_each(Grid::new(partials, head_words, part_words, Bands::Every(1)), |mut tile, scratch| {
        let queries = &queries[tile.band * group_width..][..group_width];
        let segments = cache.segments(tile.band, length);
        let part = tile.column * part_tokens..length.min((tile.column + 1) * part_tokens);
        attention::attend_single(isa, queries, head_dim, &segments, part, tile.row(0), scratch);
    });
    for (out, partials) in queries.chunks_exact_mut(group_width).zip(partials.chunks_exact(head_words)) {
        attention::merge(isa, partials, head_dim, out);
    }
}
