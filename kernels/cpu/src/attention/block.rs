//! Attention for a block of queries, which is bound by arithmetic.
//!
//! A vector's lanes are queries, so the softmax needs no sums across lanes, and each tile of the cache is decoded
//! once for the whole block.
//!
//! Where the processor multiplies 16-bit integers faster than f32, both products run on *pairs* of them. Queries and
//! keys are scaled to a length of 2¹⁵, and weights and values to a peak of 2¹³, so no sum can overflow and the
//! rounding is about that of f16. An f32 cache always takes the f32 path.

use super::rows::{Rows, Stored, decode_row, with_stored};
use super::{MASKED, NO_SCORE, Segment, TOKENS, cut, start};
use crate::elementwise::butterflies;
use crate::parts::Tile;
use crate::prefetch::{self, Streams};
use crate::simd::{MAX_LANES, Scalar, Simd};
use crate::{Isa, aligned};
use std::ops::Range;
use tare_quant::{BlockType, RowFormat, rotation_size};

/// Queries that share a pass over the cache.
pub const BLOCK_QUERIES: usize = 64;
/// Rows in a tile of accumulators.
const SIDE_BY_SIDE: usize = 4;
const LENGTH_STEPS: f32 = 32_700.0;
const PEAK_STEPS: f32 = 8_191.0;

/// One number for each query.
type Across = [f32; BLOCK_QUERIES];

pub(super) fn scratch_words(head_dim: usize) -> usize {
    let channels = head_dim.next_multiple_of(SIDE_BY_SIDE);
    (3 * channels + TOKENS) * BLOCK_QUERIES + (TOKENS + 1) * channels
}

/// Replaces queries by their causal attention outputs. Row `r` of `tile` holds the query heads of one KV head for
/// the token at `position + r`.
pub fn attend_block(
    isa: Isa,
    tile: &mut Tile<f32>,
    head_dim: usize,
    position: usize,
    segments: &[Segment],
    sinks: &[f32],
    scratch: &mut [f32],
) {
    let (group, channels) = (tile.columns().len() / head_dim, head_dim.next_multiple_of(SIDE_BY_SIDE));
    let (across, rest) = aligned(scratch).split_at_mut((3 * channels + TOKENS) * BLOCK_QUERIES);
    let (given, across) = across.as_chunks_mut::<BLOCK_QUERIES>().0.split_at_mut(channels);
    let (queries, across) = across.split_at_mut(channels);
    let (sums, scores) = across.split_at_mut(channels);
    let (decoded, mean) = rest[..TOKENS * channels + head_dim].split_at_mut(TOKENS * channels);
    decoded.fill(0.0);

    let all = tile.rows().len() * group;
    for first in (0..all).step_by(BLOCK_QUERIES) {
        let count = BLOCK_QUERIES.min(all - first);
        let place = |lane: usize| ((first + lane) / group, (first + lane) % group * head_dim);
        given.as_flattened_mut().fill(0.0);
        sums.as_flattened_mut().fill(0.0);
        for (lane, (row, at)) in (0..count).map(place).enumerate() {
            for (across, value) in given.iter_mut().zip(&tile.row(row)[at..at + head_dim]) {
                across[lane] = *value;
            }
        }
        let mut pass = Pass {
            head_dim,
            count,
            seers: position + place(0).0..position + place(count - 1).0 + 1,
            later: std::array::from_fn(|lane| (place(lane.min(count - 1)).0 - place(0).0) as f32),
            tops: std::array::from_fn(|lane| start(sinks, (first + lane) % group).0),
            totals: std::array::from_fn(|lane| start(sinks, (first + lane) % group).1),
            shrink: [1.0; BLOCK_QUERIES],
            gain: [1.0; BLOCK_QUERIES],
            query_steps: [1.0; BLOCK_QUERIES],
            key_steps: [1.0; TOKENS],
            value_step: 1.0,
            queries,
            sums,
            scores,
            decoded,
            mean,
        };
        for segment in segments {
            // A tile's values share one step. The last is taken whole, so that no query's rounding depends on where its
            // block ends.
            let seen_rows = pass.seers.end.saturating_sub(segment.positions.start);
            for stretch in segment.stretches(0..segment.positions.start + seen_rows.next_multiple_of(TOKENS)) {
                pass.queries.copy_from_slice(given);
                with_simd!(isa, |s| pass.select(s.without_bf16(), segment, stretch));
            }
        }
        for (lane, (row, at)) in (0..count).map(place).enumerate() {
            let inverse = 1.0 / pass.totals[lane];
            for (out, across) in tile.row(row)[at..at + head_dim].iter_mut().zip(&*pass.sums) {
                *out = across[lane] * inverse;
            }
        }
    }
}

struct Pass<'a> {
    head_dim: usize,
    /// Lanes that hold a query.
    count: usize,
    /// The queries' positions, and how much later than the first each lane's is.
    seers: Range<usize>,
    later: Across,
    tops: Across,
    totals: Across,
    /// What the sums so far, and the current tile's, are to be multiplied by.
    shrink: Across,
    gain: Across,
    /// What one integer step is worth, in pairs.
    query_steps: Across,
    key_steps: [f32; TOKENS],
    value_step: f32,
    /// `[channel][query]`. In pairs, a word holds channels half a head apart.
    queries: &'a mut [Across],
    sums: &'a mut [Across],
    /// `[token][query]`. In pairs, a word of weights holds tokens half a tile apart.
    scores: &'a mut [Across],
    /// `[token][channel]`: a tile's keys, paired as the queries are; then its values, paired as the weights are.
    decoded: &'a mut [f32],
    mean: &'a mut [f32],
}

/// Two vectors, multiplied by `scale` and rounded, as the halves of one.
#[inline(always)]
fn pair<S: Simd>(s: S, low: S::F, high: S::F, scale: S::F) -> S::F {
    let (low, high) = (s.round(s.mul(low, scale)), s.round(s.mul(high, scale)));
    s.float_from_bits(s.or(s.masked(low, 0xffff), s.shl(high, 16)))
}

/// Pairs the front half of `values` with the back half, in place.
#[inline(always)]
fn pair_halves<S: Simd>(s: S, values: &mut [f32], scale: S::F) {
    let (front, back) = values.split_at_mut(values.len() / 2);
    for (front, back) in front.chunks_exact_mut(S::LANES).zip(back.chunks_exact(S::LANES)) {
        s.store(pair(s, s.load(front), s.load(back), scale), front);
    }
}

/// The step that gives a vector with these summed squares its fixed length. A NaN stays one.
#[inline(always)]
fn length_step(squares: f32) -> f32 {
    squares.sqrt() * (1.0 / LENGTH_STEPS) + 1e-30
}

impl Pass<'_> {
    fn select<S: Simd>(&mut self, s: S, segment: &Segment, stretch: Range<usize>) {
        let exact =
            [&segment.keys, &segment.values].iter().any(|rows| rows.format == RowFormat::Blocks(BlockType::F32));
        match (S::TILE_VECTORS, S::FAST_I16 && !exact && self.head_dim.is_multiple_of(32)) {
            (4, true) if S::FAST_I16 => self.run::<S, 4, true>(s, segment, stretch),
            (4, _) => self.run::<_, 4, false>(s.for_floats(), segment, stretch),
            (_, true) if S::FAST_I16 => self.run::<S, 2, true>(s, segment, stretch),
            (_, _) => self.run::<_, 2, false>(s.for_floats(), segment, stretch),
        }
    }

    fn run<S: Simd, const V: usize, const PAIRS: bool>(&mut self, s: S, segment: &Segment, stretch: Range<usize>) {
        let Segment { keys, values, positions } = segment;
        for (across, divisor) in self.queries.iter_mut().zip(keys.divisors) {
            across.iter_mut().for_each(|value| *value *= divisor);
        }
        keys.flip(stretch.start, self.queries.as_flattened_mut(), BLOCK_QUERIES);
        turn(s, keys, self.queries);
        values.flip(stretch.start, self.sums.as_flattened_mut(), BLOCK_QUERIES);
        turn(s, values, self.sums);
        if PAIRS {
            compiled!(s, self.pair_queries(s));
        }
        for rows in cut(stretch.clone(), TOKENS) {
            self.decode(s.for_floats(), keys, &rows);
            compiled!(s, self.score::<S, V, PAIRS>(s, rows.len()));
            self.decode(s.for_floats(), values, &rows);
            compiled!(s, self.weigh::<S, PAIRS>(s, positions.start + rows.start..positions.start + rows.end));
            compiled!(s, self.add::<S, V, PAIRS>(s, rows.len()));
        }
        turn(s, values, self.sums);
        values.flip(stretch.start, self.sums.as_flattened_mut(), BLOCK_QUERIES);
    }

    #[inline(always)]
    fn pair_queries<S: Simd>(&mut self, s: S) {
        let mut squares = [0.0; BLOCK_QUERIES];
        for across in &*self.queries {
            squares.iter_mut().zip(across).for_each(|(square, value)| *square += value * value);
        }
        self.query_steps = squares.map(length_step);
        let (front, back) = self.queries.split_at_mut(self.head_dim / 2);
        for lane in (0..BLOCK_QUERIES).step_by(S::LANES) {
            let scale = s.div(s.splat(1.0), s.load(&self.query_steps[lane..]));
            for (front, back) in front.iter_mut().zip(&*back) {
                s.store(pair(s, s.load(&front[lane..]), s.load(&back[lane..]), scale), &mut front[lane..]);
            }
        }
    }

    fn decode<S: Simd>(&mut self, s: S, rows: &Rows, range: &Range<usize>) {
        with_stored!(rows.format, |R| match self.head_dim % 32 {
            0 => compiled!(s, self.decode_units::<S, R, 32>(s, rows, range)),
            _ => compiled!(Scalar, self.decode_units::<Scalar, R, 1>(Scalar, rows, range)),
        });
    }

    /// Rows past the end of `range` become zeros.
    #[inline(always)]
    fn decode_units<S: Simd, R: Stored, const UNIT: usize>(&mut self, s: S, rows: &Rows, range: &Range<usize>) {
        let (stride, channels) = (R::FORMAT.bytes(self.head_dim), self.queries.len());
        let mean = if R::PREFIX > 0 { rows.mean(s, range.start, self.mean) } else { None };
        let (filled, rest) = self.decoded.split_at_mut(range.len() * channels);
        let stored = &rows.bytes[rows.paging.place(range.start) * stride..];
        for (row, out) in stored.chunks_exact(stride).zip(filled.chunks_exact_mut(channels)) {
            Streams { first: row.as_ptr(), stride }.lines(TOKENS, 0, stride).for_each(prefetch::near);
            decode_row::<S, R, UNIT>(s, row, &mut out[..self.head_dim]);
            for (out, mean) in out.chunks_exact_mut(S::LANES).zip(mean.unwrap_or(&[]).chunks_exact(S::LANES)) {
                s.store(s.add(s.load(out), s.load(mean)), out);
            }
        }
        rest.fill(0.0);
    }

    /// The first lane of each run of `width` that holds a query.
    #[inline(always)]
    fn runs(&self, width: usize) -> impl Iterator<Item = usize> + use<> {
        (0..(BLOCK_QUERIES / width).min(self.count.div_ceil(width))).map(move |run| run * width)
    }

    #[inline(always)]
    fn pair_keys<S: Simd>(&mut self, s: S) {
        let mut squares = [s.zero(); TOKENS + MAX_LANES];
        for (key, squares) in self.decoded.chunks_exact(self.head_dim).zip(&mut squares) {
            for values in key.chunks_exact(S::LANES) {
                *squares = s.mul_add(s.load(values), s.load(values), *squares);
            }
        }
        let mut sums = [0.0; TOKENS];
        for at in (0..TOKENS).step_by(S::LANES) {
            s.store(s.sums(squares[at..].first_chunk().expect("padded")), &mut sums[at..]);
        }
        for (sum, step) in sums.iter_mut().zip(&mut self.key_steps) {
            *step = length_step(*sum);
            *sum = 1.0 / *step;
        }
        for (key, scale) in self.decoded.chunks_exact_mut(self.head_dim).zip(sums) {
            pair_halves(s, key, s.splat(scale));
        }
    }

    #[inline(always)]
    fn score<S: Simd, const V: usize, const PAIRS: bool>(&mut self, s: S, tokens: usize) {
        let channels = self.queries.len();
        let words = if PAIRS { channels / 2 } else { channels };
        if PAIRS {
            self.pair_keys(s);
        }
        let queries = &self.queries[..words];
        for lane in self.runs(V * S::LANES) {
            for token in (0..tokens).step_by(SIDE_BY_SIDE) {
                let mut keys = [&*self.decoded; SIDE_BY_SIDE];
                for r in 0..SIDE_BY_SIDE {
                    keys[r] = &self.decoded[(token + r) * channels..][..words];
                }
                let mut totals = [[s.splat_i(0); V]; SIDE_BY_SIDE];
                for word in 0..words {
                    let mut column = [0.0; SIDE_BY_SIDE];
                    for r in 0..SIDE_BY_SIDE {
                        column[r] = keys[r][word];
                    }
                    add_outer::<S, V, PAIRS>(s, &mut totals, &column, &queries[word][lane..]);
                }
                for r in 0..SIDE_BY_SIDE {
                    for v in 0..V {
                        let at = lane + v * S::LANES;
                        let step = s.mul(s.load(&self.query_steps[at..]), s.splat(self.key_steps[token + r]));
                        let score =
                            if PAIRS { s.mul(s.to_float(totals[r][v]), step) } else { s.float_from_bits(totals[r][v]) };
                        s.store(score, &mut self.scores[token + r][at..]);
                    }
                }
            }
        }
    }

    /// Masks what each query may not see, and turns scores into weights. A tile's weights are taken against its own
    /// top score, so that pairs keep their precision when an earlier token outweighs them all.
    #[inline(always)]
    fn weigh<S: Simd, const PAIRS: bool>(&mut self, s: S, positions: Range<usize>) {
        if PAIRS {
            self.pair_values(s);
        }
        self.scores[positions.len()..].as_flattened_mut().fill(MASKED);
        for lane in self.runs(S::LANES) {
            let later = s.load(&self.later[lane..]);
            for position in positions.start.max(self.seers.start + 1)..positions.end {
                let scores = &mut self.scores[position - positions.start][lane..];
                let early = s.max(s.zero(), s.sub(s.splat((position - self.seers.start) as f32), later));
                s.store(s.mul_add(early, s.splat(MASKED), s.load(scores)), scores);
            }
            let (front, back) = self.scores[..TOKENS].split_at_mut(TOKENS / 2);
            let mut own_top = s.splat(NO_SCORE);
            for (front, back) in front.iter().zip(&*back) {
                own_top = s.max(own_top, s.max(s.load(&front[lane..]), s.load(&back[lane..])));
            }
            let mut total = s.zero();
            for (front, back) in front.iter_mut().zip(back) {
                let low = s.exp2(s.sub(s.load(&front[lane..]), own_top));
                let high = s.exp2(s.sub(s.load(&back[lane..]), own_top));
                total = s.add(total, s.add(low, high));
                if PAIRS {
                    s.store(pair(s, low, high, s.splat(PEAK_STEPS)), &mut front[lane..]);
                } else {
                    s.store(low, &mut front[lane..]);
                    s.store(high, &mut back[lane..]);
                }
            }
            let before = s.load(&self.tops[lane..]);
            let top = s.max(before, own_top);
            let (shrink, gain) = (s.exp2(s.sub(before, top)), s.exp2(s.sub(own_top, top)));
            s.store(s.mul_add(s.load(&self.totals[lane..]), shrink, s.mul(total, gain)), &mut self.totals[lane..]);
            s.store(top, &mut self.tops[lane..]);
            s.store(shrink, &mut self.shrink[lane..]);
            s.store(
                s.mul(gain, s.splat(if PAIRS { self.value_step / PEAK_STEPS } else { 1.0 })),
                &mut self.gain[lane..],
            );
        }
    }

    #[inline(always)]
    fn pair_values<S: Simd>(&mut self, s: S) {
        let mut peaks = [s.zero(); 4];
        for values in self.decoded.chunks_exact(4 * S::LANES) {
            for v in 0..4 {
                peaks[v] = s.max(peaks[v], s.abs(s.load(&values[v * S::LANES..])));
            }
        }
        self.value_step = s.largest(s.max(s.max(peaks[0], peaks[1]), s.max(peaks[2], peaks[3]))) / PEAK_STEPS + 1e-20;
        pair_halves(s, self.decoded, s.splat(1.0 / self.value_step));
    }

    #[inline(always)]
    fn add<S: Simd, const V: usize, const PAIRS: bool>(&mut self, s: S, tokens: usize) {
        let (channels, words) = (self.sums.len(), if PAIRS { tokens.min(TOKENS / 2) } else { tokens });
        for lane in self.runs(V * S::LANES) {
            for (step, sums) in self.sums.as_chunks_mut::<SIDE_BY_SIDE>().0.iter_mut().enumerate() {
                let mut totals = [[s.splat_i(0); V]; SIDE_BY_SIDE];
                for (weights, values) in self.scores[..words].iter().zip(self.decoded.chunks_exact(channels)) {
                    add_outer::<S, V, PAIRS>(s, &mut totals, &values.as_chunks().0[step], &weights[lane..]);
                }
                for v in 0..V {
                    let at = lane + v * S::LANES;
                    let (shrink, gain) = (s.load(&self.shrink[at..]), s.load(&self.gain[at..]));
                    for r in 0..SIDE_BY_SIDE {
                        let total = if PAIRS { s.to_float(totals[r][v]) } else { s.float_from_bits(totals[r][v]) };
                        s.store(s.mul_add(total, gain, s.mul(s.load(&sums[r][at..]), shrink)), &mut sums[r][at..]);
                    }
                }
            }
        }
    }
}

/// Rotates each lane of `[channel][query]` into the basis of `rows`, or back out of it.
fn turn<S: Simd>(s: S, rows: &Rows, across: &mut [Across]) {
    if rows.rotated {
        let (size, values) = (rotation_size(across.len()), across.as_flattened_mut());
        let scale = 1.0 / (size as f32).sqrt();
        compiled!(s, {
            butterflies(s, values, BLOCK_QUERIES, size * BLOCK_QUERIES);
            values.iter_mut().for_each(|value| *value *= scale);
        });
    }
}

/// Adds the outer product of a column and `V` vectors. Without pairs, the totals are the bits of floats.
#[inline(always)]
fn add_outer<S: Simd, const V: usize, const PAIRS: bool>(
    s: S,
    totals: &mut [[S::I; V]; SIDE_BY_SIDE],
    column: &[f32; SIDE_BY_SIDE],
    across: &[f32],
) {
    for v in 0..V {
        let vector = s.load(&across[v * S::LANES..]);
        for r in 0..SIDE_BY_SIDE {
            let (total, factor) = (totals[r][v], s.splat(column[r]));
            totals[r][v] = match PAIRS {
                true => s.dot_i16(total, s.bits(vector), s.bits(factor)),
                false => s.bits(s.mul_add(vector, factor, s.float_from_bits(total))),
            };
        }
    }
}
