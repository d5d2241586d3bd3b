//! Storing feeds' keys and values, and attending over their caches.

use std::ops::Range;

use arrayvec::ArrayVec;
use tare_cpu::attention::{self, BLOCK_QUERIES, Chosen, FEWEST_IN_A_BLOCK, MAX_SPLITS, Seen, TILE_TOKENS};
use tare_cpu::parts::{Bands, Grid};
use tare_cpu::thread_pool::Workers;
use tare_models::{Heads, IndexHeads};
use tare_quant::tiers::Pairs;
use tare_state::{Aside, Layer, LayerReader, Projected};

use crate::backend::{Feed, Keep};

/// Some rows of a pass. Attention's results replace the queries.
pub(super) struct Fresh<'a> {
    pub queries: &'a mut [f32],
    pub keys: &'a [f32],
    pub values: &'a [f32],
    pub pairs: Pairs,
    pub keep: Keep,
    /// One for each query head, or none.
    pub sinks: &'a [f32],
    /// Each token's row of groups, where an index chooses them.
    pub chosen: Option<(&'a [f32], IndexHeads)>,
}

impl Fresh<'_> {
    /// The first of `rows` is at `position` in its sequence.
    fn projected(&self, heads: Heads, rows: Range<usize>, position: usize) -> Projected<'_> {
        let within = |width: usize| rows.start * width..rows.end * width;
        Projected {
            position,
            queries: &self.queries[within(heads.query_width())],
            keys: &self.keys[within(heads.key_width())],
            values: &self.values[within(heads.value_width())],
            pairs: self.pairs,
        }
    }
}

/// The queries of one layer, as the kernels share them out.
#[derive(Clone, Copy)]
struct Queries<'a> {
    heads: Heads,
    sinks: &'a [f32],
}

impl<'a> Queries<'a> {
    fn sinks_of(self, kv_head: usize) -> &'a [f32] {
        self.sinks.chunks(self.heads.group()).nth(kv_head).unwrap_or_default()
    }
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

/// How many of the first feeds make a *wave*: each has one token, and the parts of all their caches fit the partials.
pub(super) fn feeds_in_wave(feeds: &[Feed], cache: usize) -> usize {
    let mut parts = 0;
    for (count, Feed { sequence, tokens }) in feeds.iter().enumerate() {
        parts += parts_of(sequence.layers()[cache].last_row_seen(sequence.tokens().len()) + 1);
        if tokens.len() > 1 || parts > MAX_SPLITS {
            return count;
        }
    }
    feeds.len()
}

/// Attends for a wave's tokens in one job, so that short sequences still give every thread a part. None has an index.
pub(super) fn wave(
    workers: &mut Workers,
    heads: Heads,
    feeds: &mut [Feed],
    cache: usize,
    fresh: Fresh,
    partials: &mut [f32],
) {
    for (row, Feed { sequence, .. }) in feeds.iter_mut().enumerate() {
        let projected = fresh.projected(heads, row..row + 1, sequence.tokens().len());
        sequence.layer_mut(cache).append(workers, projected);
    }
    // The sequences of a pool share its tensors, so none is read until all are written.
    let tokens = ArrayVec::<_, MAX_SPLITS>::from_iter(feeds.iter().map(|Feed { sequence, .. }| {
        let layer = &sequence.layers()[cache];
        Single { cache: layer.read(), length: layer.last_row_seen(sequence.tokens().len()) + 1, chosen: None }
    }));
    singles(workers, Queries { heads, sinks: fresh.sinks }, &tokens, fresh.queries, partials);
}

/// Attends for consecutive tokens of one sequence, the first of them at `start`.
pub(super) fn feed(
    workers: &mut Workers,
    heads: Heads,
    cache: &mut Layer,
    start: usize,
    fresh: Fresh,
    partials: &mut [f32],
) {
    let width = heads.query_width();
    let rows = fresh.queries.len() / width;
    let layer = Queries { heads, sinks: fresh.sinks };
    let mut done = 0;
    while done < rows {
        let position = start + done;
        // Tokens that see all go apart from those that choose.
        let choosing = fresh.chosen.filter(|(_, index)| !index.sees_all(position));
        let seeing_all =
            fresh.chosen.filter(|_| choosing.is_none()).map(|(_, index)| index.first_choosing() - position);
        let mut end = seeing_all.map_or(rows, |count| rows.min(done + count));
        // Of the rows up to `end`, how many are wanted, and how many of the first of those attend together.
        let share_out = |end: usize| {
            let last = usize::from(end == rows);
            let (wanted, alone) = match fresh.keep {
                Keep::All => (end - done, 0),
                Keep::Last => (last, last),
                Keep::AllAndLast => (end - done, last),
                Keep::Verify => (end - done, end - done),
            };
            let fills_a_block = wanted - alone > 1 && (wanted - alone) * heads.group() >= FEWEST_IN_A_BLOCK;
            (wanted, if fills_a_block && choosing.is_none() { wanted - alone } else { 0 })
        };
        let mut aside = None;
        if let Some(run) = cache.run_in_full_ring(position) {
            end = end.min(done + run);
            match share_out(end) {
                (_, 1..) => aside = Some(cache.set_aside(position, bytemuck::cast_slice_mut(partials))),
                (2.., 0) => end = done + 1,
                _ => {}
            }
        }
        let stored = cache.append(workers, fresh.projected(heads, done..end, position));
        let (wanted, together) = share_out(done + stored);
        done += stored;
        let queries = &mut fresh.queries[(done - wanted) * width..done * width];
        let (in_blocks, singly) = queries.split_at_mut(together * width);
        let first_wanted = position + stored - wanted;
        if together > 0 {
            blocks(workers, layer, &cache.read(), aside, first_wanted, in_blocks);
        }
        for (position, queries) in (first_wanted + together..).zip(singly.chunks_exact_mut(width)) {
            let last_seen = cache.last_row_seen(position);
            let length = last_seen + 1;
            let chosen = choosing.map(|(all, IndexHeads { groups, group_tokens, .. })| Chosen {
                groups: &all[(last_seen - start) * groups..][..groups],
                group_tokens,
                length,
            });
            singles(workers, layer, &[Single { cache: cache.read(), length, chosen }], queries, partials);
        }
    }
}

/// The first token is at `position`. `aside` has what they overwrote, if the cache is a full ring.
fn blocks(
    workers: &mut Workers,
    layer: Queries,
    cache: &LayerReader,
    aside: Option<Aside>,
    position: usize,
    queries: &mut [f32],
) {
    let heads = layer.heads;
    let isa = workers.isa;
    let width = heads.query_width();
    let tokens = queries.len() / width;
    let end = position + tokens;
    // Queries that share a pass over the cache decode it only once, but each thread needs a few parts.
    let for_each_thread = tokens * heads.queries / (4 * workers.thread_pool.members());
    let part_queries =
        for_each_thread.next_multiple_of(BLOCK_QUERIES).clamp(BLOCK_QUERIES, attention::sharing_queries(heads.key_dim));
    let bands = Bands::Every((part_queries / heads.group()).max(1));
    workers.for_each(Grid::new(queries, width, width / heads.kv, bands).by_column(), |mut tile, scratch| {
        let segments = match &aside {
            Some(aside) => aside.segments(cache, tile.column, end),
            None => cache.segments(tile.column, end),
        };
        let seen = Seen {
            segments: &segments,
            position: position + tile.rows().start,
            window: aside.as_ref().map(Aside::window),
            sinks: layer.sinks_of(tile.column),
        };
        attention::attend_blocks(isa, &mut tile, heads.key_dim, seen, scratch);
    });
}

/// A token that attends by itself, to the first `length` rows of a cache or to those of them that are chosen.
struct Single<'a> {
    cache: LayerReader<'a>,
    length: usize,
    chosen: Option<Chosen<'a>>,
}

impl Single<'_> {
    fn rows_seen(&self) -> usize {
        self.chosen.map_or(self.length, Chosen::tokens)
    }
}

/// The parts into which a head's rows are split.
fn parts_of(rows: usize) -> usize {
    rows.div_ceil(attention::split_tokens(rows))
}

/// Splits each head's rows among the threads, and merges the parts. `queries` has a row for each token.
fn singles(workers: &mut Workers, layer: Queries, tokens: &[Single], queries: &mut [f32], partials: &mut [f32]) {
    let isa = workers.isa;
    let heads = layer.heads;
    let head_dim = heads.key_dim;
    let group_width = heads.group() * head_dim;
    let part_words = attention::partial_words(heads.group(), head_dim);
    // A head's partials have each token's parts in turn.
    let mut starts = [0; MAX_SPLITS + 1];
    for (index, token) in tokens.iter().enumerate() {
        starts[index + 1] = starts[index] + parts_of(token.rows_seen());
    }
    let parts = starts[tokens.len()];
    let head_words = parts * part_words;
    let partials = &mut partials[..heads.kv * head_words];
    workers.for_each(Grid::new(partials, head_words, part_words, Bands::Every(1)), |mut tile, scratch| {
        let index = starts[1..tokens.len()].partition_point(|&start| start <= tile.column);
        let token = &tokens[index];
        let queries = &queries[(index * heads.kv + tile.band) * group_width..][..group_width];
        let segments = token.cache.segments(tile.band, token.length);
        let part_rows = attention::split_tokens(token.rows_seen());
        let first_row = (tile.column - starts[index]) * part_rows;
        let part = first_row..token.rows_seen().min(first_row + part_rows);
        match token.chosen {
            None => attention::attend_single(isa, queries, head_dim, &segments, part, tile.row(0), scratch),
            Some(it) => attention::attend_chosen(isa, queries, head_dim, &segments, (it, part), tile.row(0), scratch),
        }
    });
    // Merging a few parts takes about as long as a barrier.
    let partials = &*partials;
    workers.alone_if_few(parts, Grid::rows(queries, group_width, 1), |mut out, _| {
        let index = out.band / heads.kv;
        let head = out.band % heads.kv;
        let own = &partials[head * head_words..][starts[index] * part_words..starts[index + 1] * part_words];
        attention::merge(isa, own, head_dim, layer.sinks_of(head), out.row(0));
    });
}
