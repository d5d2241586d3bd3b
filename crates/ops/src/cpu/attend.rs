//! Storing one feed's keys and values, and attending over its cache.

use super::Sizes;
use crate::Keep;
use candle_core::Result;
use tare_cpu::attention::{self, BLOCK_QUERIES};
use tare_cpu::parts::{Bands, Grid};
use tare_cpu::team::Workers;
use tare_kv::{Layer, LayerReader, Projected};

/// One feed's rows, the first of them at `position`. Attention's results replace the queries.
pub(super) struct Fresh<'a> {
    pub position: usize,
    pub queries: &'a mut [f32],
    pub keys: &'a [f32],
    pub values: &'a [f32],
    pub keep: Keep,
}

/// Fewer queries than this leave most of a block's lanes idle, and go a token at a time.
const FEWEST_IN_A_BLOCK: usize = BLOCK_QUERIES / 8;

pub(super) fn feed(
    workers: &mut Workers,
    sizes: Sizes,
    cache: &mut Layer,
    fresh: Fresh,
    partials: &mut [f32],
) -> Result<()> {
    let [width, kv_width, _] = sizes.widths();
    let (rows, mut done) = (fresh.queries.len() / width, 0);
    while done < rows {
        let (position, queries) = (fresh.position + done, &mut fresh.queries[done * width..]);
        let (keys, values) = (&fresh.keys[done * kv_width..], &fresh.values[done * kv_width..]);
        let stored =
            cache.append(workers, Projected { position, queries, keys, values, interleaved: sizes.interleaved })?;
        done += stored;
        let skipped = match fresh.keep {
            Keep::All => 0,
            Keep::Last => stored - usize::from(done == rows),
        };
        let (queries, position) = (&mut queries[skipped * width..stored * width], position + skipped);
        if stored - skipped > 1 && (stored - skipped) * sizes.group() >= FEWEST_IN_A_BLOCK {
            blocks(workers, sizes, &cache.read(), position, queries);
        } else {
            for (position, queries) in (position..).zip(queries.chunks_exact_mut(width)) {
                single(workers, sizes, &cache.read(), position + 1, queries, partials);
            }
        }
    }
    Ok(())
}

fn blocks(workers: &mut Workers, sizes: Sizes, cache: &LayerReader, position: usize, queries: &mut [f32]) {
    let (isa, width) = (workers.isa, sizes.widths()[0]);
    let (length, bands) = (position + queries.len() / width, Bands::Every((BLOCK_QUERIES / sizes.group()).max(1)));
    workers.for_each(Grid::new(queries, width, width / sizes.kv_heads, bands).by_column(), |mut tile, scratch| {
        let (position, segments) = (position + tile.rows().start, cache.segments(tile.column, length));
        attention::attend_block(isa, &mut tile, sizes.head_dim, position, &segments, scratch);
    });
}

/// Splits each head's first `length` tokens among the threads, and merges the parts.
fn single(
    workers: &mut Workers,
    sizes: Sizes,
    cache: &LayerReader,
    length: usize,
    queries: &mut [f32],
    partials: &mut [f32],
) {
    let (isa, head_dim, width) = (workers.isa, sizes.head_dim, queries.len() / sizes.kv_heads);
    let (words, split) = (attention::partial_words(sizes.group(), head_dim), attention::split_tokens(length));
    let head_words = length.div_ceil(split) * words;
    let partials = &mut partials[..sizes.kv_heads * head_words];
    workers.for_each(Grid::new(partials, head_words, words, Bands::Every(1)), |mut tile, scratch| {
        let (queries, segments) = (&queries[tile.band * width..][..width], cache.segments(tile.band, length));
        let part = tile.column * split..length.min((tile.column + 1) * split);
        attention::attend_single(isa, queries, head_dim, &segments, part, tile.row(0), scratch);
    });
    for (out, partials) in queries.chunks_exact_mut(width).zip(partials.chunks_exact(head_words)) {
        attention::merge(isa, partials, head_dim, out);
    }
}
