//! Storing one feed's keys and values, and attending over its cache.

use super::{Sizes, Workers};
use crate::Keep;
use candle_core::Result;
use tare_cpu::attention::{self, BLOCK_QUERIES, Rows, Segment};
use tare_cpu::parts::{Bands, Grid};
use tare_kv::{Layer, Store, host};

/// One feed's rows, the first of them at `position`. Attention's results replace the queries.
pub(super) struct Fresh<'a> {
    pub position: usize,
    pub queries: &'a mut [f32],
    pub keys: &'a mut [f32],
    pub values: &'a mut [f32],
    pub keep: Keep,
}

/// Tokens of one head that a thread stores at a time.
const STORED_A_PART: usize = 32;

impl Workers<'_> {
    pub(super) fn attend(&mut self, sizes: Sizes, cache: &Layer, fresh: Fresh, partials: &mut [f32]) -> Result<()> {
        let (isa, head_dim, width) = (self.isa, sizes.head_dim, sizes.widths()[0]);
        let (group, length) = (sizes.heads / sizes.kv_heads, fresh.position + fresh.queries.len() / width);
        self.store(&cache.keys, fresh.position, fresh.keys)?;
        self.store(&cache.values, fresh.position, fresh.values)?;

        let stores = [&cache.keys, &cache.values];
        let bytes = stores.map(|store| host::read(&store.rows));
        let bytes = bytes.each_ref().map(|bytes| bytes.slice::<u8>());
        let segments = |head: usize| {
            let [keys, values] = [0, 1].map(|side| Rows {
                kind: stores[side].kind.block_type(),
                bytes: &bytes[side][head * stores[side].head_bytes()..],
                stride: stores[side].row_bytes(),
            });
            [Segment { keys, values, positions: 0..length, ages: 0..length }]
        };

        if length - fresh.position > 1 && fresh.keep == Keep::All {
            let bands = Bands::Every((BLOCK_QUERIES / group).max(1));
            self.for_each(Grid::new(fresh.queries, width, group * head_dim, bands).by_column(), |mut tile, scratch| {
                let (position, segments) = (fresh.position + tile.rows().start, segments(tile.column));
                attention::attend_block(isa, &mut tile, head_dim, position, &segments, scratch);
            });
            return Ok(());
        }

        let queries = &mut fresh.queries[(length - fresh.position - 1) * width..];
        let (words, split) = (attention::partial_words(group, head_dim), attention::split_tokens(length));
        let head_words = length.div_ceil(split) * words;
        let partials = &mut partials[..sizes.kv_heads * head_words];
        self.for_each(Grid::new(partials, head_words, words, Bands::Every(1)), |mut tile, scratch| {
            let (queries, segments) =
                (&queries[tile.band * group * head_dim..][..group * head_dim], segments(tile.band));
            let part = tile.column * split..(tile.column + 1) * split;
            attention::attend_single(isa, queries, head_dim, length - 1, &segments, part, tile.row(0), scratch);
        });
        for (out, partials) in queries.chunks_exact_mut(group * head_dim).zip(partials.chunks_exact(head_words)) {
            attention::merge(isa, partials, head_dim, out);
        }
        Ok(())
    }

    /// Encodes `fresh`, `[token][head][channel]`, into the rows from `position` on.
    fn store(&mut self, store: &Store, position: usize, fresh: &[f32]) -> Result<()> {
        let (isa, head_dim, row_bytes) = (self.isa, store.head_dim, store.row_bytes());
        let (kind, width) = (store.kind.block_type(), store.rows.dims()[1] * head_dim);
        let tokens = fresh.len() / width;
        host::write(&store.rows, |bytes: &mut [u8]| {
            let heads = Grid::new(bytes, store.head_bytes(), STORED_A_PART * row_bytes, Bands::Every(1));
            self.lightly(tokens, heads.within(position * row_bytes..(position + tokens) * row_bytes), |mut tile, _| {
                let fresh = fresh[tile.column * STORED_A_PART * width + tile.band * head_dim..].chunks(width);
                for (row, values) in tile.row(0).chunks_exact_mut(row_bytes).zip(fresh) {
                    attention::encode_row(isa, kind, &values[..head_dim], row);
                }
            });
            Ok(())
        })
    }
}
