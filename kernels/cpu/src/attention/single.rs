//! One token's attention, which is bound by memory: rows are decoded in registers as they stream past.
//!
//! A *partial* is the result over part of a cache: each query's weighted sum of values, then each one's top
//! score, then each one's total weight.

use super::rows::{Rows, Stored, with_stored};
use super::{MASKED, NO_SCORE, Segment, TOKENS, cut, start};
use crate::elementwise::hadamard_with;
use crate::prefetch::{self, NEAR_BYTES, Streams};
use crate::simd::{MAX_LANES, Scalar, Simd};
use crate::{Isa, aligned};
use std::ops::Range;
use tare_quant::RowFormat;

/// Keys that are scored side by side, and vectors of values that are summed side by side.
const R: usize = 4;
const W: usize = 4;

type Scores = [f32; TOKENS];

pub fn partial_words(group: usize, head_dim: usize) -> usize {
    group * (head_dim + 2)
}

pub(super) fn scratch_words(group: usize, head_dim: usize) -> usize {
    group * (TOKENS + 2 * head_dim) + head_dim
}

/// Writes the partial of one token's queries over the positions `part`, all of which it sees.
pub fn attend_single(
    isa: Isa,
    queries: &[f32],
    head_dim: usize,
    segments: &[Segment],
    part: Range<usize>,
    partial: &mut [f32],
    scratch: &mut [f32],
) {
    let mut pass = Pass::new(queries, head_dim, partial, scratch);
    segments.iter().for_each(|segment| pass.attend(isa, segment, part.clone()));
    pass.finish();
}

/// Combines the partials of one KV head into its queries' outputs.
pub fn merge(isa: Isa, partials: &[f32], head_dim: usize, sinks: &[f32], out: &mut [f32]) {
    let (width, group) = (out.len(), out.len() / head_dim);
    let partials = partials.chunks_exact(partial_words(group, head_dim));
    vectorized!(isa, |_s| {
        for (query, out) in out.chunks_exact_mut(head_dim).enumerate() {
            let (sink, sink_weight) = start(sinks, query);
            let top = partials.clone().fold(sink, |top, partial| top.max(partial[width + query]));
            let mut total = sink_weight * (sink - top).exp2();
            out.fill(0.0);
            for partial in partials.clone() {
                let weight = (partial[width + query] - top).exp2();
                total += weight * partial[width + group + query];
                for (out, sum) in out.iter_mut().zip(&partial[query * head_dim..]) {
                    *out += weight * sum;
                }
            }
            let inverse = 1.0 / total;
            for out in out {
                *out *= inverse;
            }
        }
    });
}

/// A partial in the making.
pub(super) struct Pass<'a> {
    given: &'a [f32],
    out: &'a mut [f32],
    /// In the basis of the current segment's keys; `sums` are in that of its values.
    queries: &'a mut [f32],
    head_dim: usize,
    sums: &'a mut [f32],
    tops: &'a mut [f32],
    totals: &'a mut [f32],
    scores: &'a mut [Scores],
    mean: &'a mut [f32],
}

/// The rows of one tile, and whatever follows them.
#[derive(Clone, Copy)]
struct Tile<'a> {
    bytes: &'a [u8],
    stride: usize,
    count: usize,
}

impl<'a> Tile<'a> {
    fn new(rows: &Rows<'a>, head_dim: usize, range: &Range<usize>) -> Self {
        let stride = rows.format.bytes(head_dim);
        Self { bytes: &rows.bytes[rows.paging.place(range.start) * stride..], stride, count: range.len() }
    }

    /// Fetches the `turn`th `bytes` of the tile after next, whose quarters are streams, and as much from just ahead.
    #[inline(always)]
    fn fetch(&self, turn: usize, bytes: usize) {
        let (start, tile_bytes) = (self.bytes.as_ptr(), TOKENS * self.stride);
        let far = Streams { first: start.wrapping_add(2 * tile_bytes), stride: tile_bytes / 4 };
        far.lines(turn % 4, turn / 4 * bytes, bytes).for_each(prefetch::far);
        let near = Streams { first: start.wrapping_add(NEAR_BYTES), stride: bytes };
        near.lines(turn, 0, bytes).for_each(prefetch::near);
    }
}

impl<'a> Pass<'a> {
    pub(super) fn new(given: &'a [f32], head_dim: usize, partial: &'a mut [f32], scratch: &'a mut [f32]) -> Self {
        let width = given.len();
        let group = width / head_dim;
        let (out, rest) = partial.split_at_mut(width);
        let (tops, totals) = rest.split_at_mut(group);
        let (scores, rest) = aligned(scratch).split_at_mut(group * TOKENS);
        let (queries, rest) = rest.split_at_mut(width);
        let (sums, mean) = rest[..width + head_dim].split_at_mut(width);
        sums.fill(0.0);
        tops.fill(NO_SCORE);
        totals.fill(0.0);
        Self { given, out, queries, head_dim, sums, tops, totals, scores: scores.as_chunks_mut().0, mean }
    }

    /// Takes in what the segment has of some positions.
    pub(super) fn attend(&mut self, isa: Isa, segment: &Segment, positions: Range<usize>) {
        for stretch in segment.stretches(positions) {
            self.queries.copy_from_slice(self.given);
            if self.head_dim.is_multiple_of(32) {
                with_simd!(isa, |s| self.run::<_, 32>(s.for_floats(), segment, stretch));
            } else {
                self.run::<_, 1>(Scalar, segment, stretch);
            }
        }
    }

    pub(super) fn finish(self) {
        self.out.copy_from_slice(self.sums);
    }

    fn run<S: Simd, const UNIT: usize>(&mut self, s: S, segment: &Segment, stretch: Range<usize>) {
        let Segment { keys, values, .. } = segment;
        compiled!(s, {
            for query in self.queries.chunks_exact_mut(self.head_dim).filter(|_| keys.rotated) {
                query.iter_mut().zip(keys.divisors).for_each(|(value, divisor)| *value *= divisor);
                keys.flip(stretch.start, query, 1);
                hadamard_with(s, query);
            }
        });
        self.flip_sums(values, stretch.start);
        self.turn_sums(s, values);
        for rows in cut(stretch.clone(), TOKENS) {
            let [key_tile, value_tile] = [keys, values].map(|side| Tile::new(side, self.head_dim, &rows));
            // Queries go four or two at a time, as registers allow; an odd one out is done twice over and kept once.
            let (group, most) = (self.scores.len(), S::TILE_VECTORS.max(2));
            for first in (0..group).step_by(most) {
                with_stored!(keys.format, |K| match const { S::TILE_VECTORS == 4 } && group - first > 2 {
                    true => compiled!(s, self.score::<S, K, UNIT, 4>(s, first, key_tile)),
                    false => compiled!(s, self.score::<S, K, UNIT, 2>(s, first, key_tile)),
                });
            }
            compiled!(s, self.weigh(s, segment, &rows));
            for first in (0..group).step_by(most) {
                with_stored!(values.format, |V| match const { S::TILE_VECTORS == 4 } && group - first > 2 {
                    true => compiled!(s, self.add::<S, V, UNIT, 4>(s, first, value_tile)),
                    false => compiled!(s, self.add::<S, V, UNIT, 2>(s, first, value_tile)),
                });
            }
        }
        self.turn_sums(s, values);
        self.flip_sums(values, stretch.start);
    }

    fn flip_sums(&mut self, values: &Rows, row: usize) {
        self.sums.chunks_exact_mut(self.head_dim).for_each(|sums| values.flip(row, sums, 1));
    }

    fn turn_sums<S: Simd>(&mut self, s: S, values: &Rows) {
        compiled!(s, {
            for sums in self.sums.chunks_exact_mut(self.head_dim).filter(|_| values.rotated) {
                hadamard_with(s, sums);
            }
        });
    }

    /// Scores a tile's keys for `Q` queries, `R` keys at a time, leaving out the rows' scales and mean.
    #[inline(always)]
    fn score<S: Simd, K: Stored, const UNIT: usize, const Q: usize>(&mut self, s: S, first: usize, keys: Tile) {
        let (units, unit_bytes, last) = (self.head_dim / UNIT, K::unit_bytes(UNIT), self.scores.len() - 1);
        let mut queries: [&[[f32; UNIT]]; Q] = [&[]; Q];
        unroll!(q < Q, {
            queries[q] = &self.queries[last.min(first + q) * self.head_dim..].as_chunks().0[..units];
        });
        let mut products = [[s.zero(); MAX_LANES]; Q];
        for start in (0..keys.count).step_by(S::LANES) {
            for lane in (0..S::LANES).step_by(R) {
                let mut rows = [keys.bytes; R];
                unroll!(r < R, {
                    // Lanes past the end repeat the last key, and are masked afterwards.
                    let at = (start + lane + r).min(keys.count - 1) * keys.stride + K::PREFIX;
                    rows[r] = &keys.bytes[at..][..units * unit_bytes];
                });
                let mut totals = [[s.zero(); R]; Q];
                for unit in 0..units {
                    keys.fetch((start + lane) / R * units + unit, R * (unit_bytes + K::PREFIX));
                    let mut stored = rows;
                    unroll!(r < R, {
                        stored[r] = &rows[r][unit * unit_bytes..][..unit_bytes];
                    });
                    for r in 0..R.min(S::LANES) {
                        for v in 0..UNIT / S::LANES {
                            let key = K::load(s, stored[r], v * S::LANES);
                            for q in 0..Q {
                                totals[q][r] = s.mul_add(key, s.load(&queries[q][unit][v * S::LANES..]), totals[q][r]);
                            }
                        }
                    }
                }
                for q in 0..Q {
                    products[q][lane..lane + R].copy_from_slice(&totals[q]);
                }
            }
            for q in 0..Q {
                s.store(s.sums(&products[q]), &mut self.scores[last.min(first + q)][start..]);
            }
        }
    }

    /// Multiplies each query's numbers by the rows' own scales, where the format has them.
    #[inline(always)]
    fn scale_by_rows<S: Simd>(&mut self, s: S, rows: &Rows, range: &Range<usize>) {
        if let RowFormat::Blocks(_) = rows.format {
            return;
        }
        let tile = Tile::new(rows, self.head_dim, range);
        let mut scales = [[0; 2]; TOKENS];
        for (scale, row) in scales[..tile.count].iter_mut().zip(tile.bytes.chunks_exact(tile.stride)) {
            *scale = [row[0], row[1]];
        }
        for at in (0..TOKENS).step_by(S::LANES) {
            let scale = s.load_f16(&scales.as_flattened()[2 * at..]);
            for scores in &mut *self.scores {
                s.store(s.mul(s.load(&scores[at..]), scale), &mut scores[at..]);
            }
        }
    }

    /// Turns scores into the weights of stored values, and rescales the sums so far when the top score rises.
    /// A block's mean moves all its scores alike, and enters the sums once, with the tile's total weight.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, s: S, segment: &Segment, rows: &Range<usize>) {
        self.scale_by_rows(s, &segment.keys, rows);
        if let Some(mean) = segment.keys.mean(s, rows.start, self.mean) {
            for (query, scores) in self.queries.chunks_exact(self.head_dim).zip(&mut *self.scores) {
                let mut products = s.zero();
                for (query, mean) in query.chunks_exact(S::LANES).zip(mean.chunks_exact(S::LANES)) {
                    products = s.mul_add(s.load(query), s.load(mean), products);
                }
                let shift = s.sum(products);
                scores.iter_mut().for_each(|score| *score += shift);
            }
        }
        let mean = segment.values.mean(s, rows.start, self.mean);
        for (query, (scores, sums)) in self.scores.iter_mut().zip(self.sums.chunks_exact_mut(self.head_dim)).enumerate()
        {
            scores[rows.len()..].fill(MASKED);
            let mut top = s.splat(self.tops[query]);
            for scores in scores.chunks_exact(S::LANES) {
                top = s.max(top, s.load(scores));
            }
            let top = s.largest(top);
            if top > self.tops[query] {
                let shrink = Scalar.exp2(self.tops[query] - top);
                sums.iter_mut().for_each(|sum| *sum *= shrink);
                self.totals[query] *= shrink;
                self.tops[query] = top;
            }
            let mut total = s.zero();
            for scores in scores.chunks_exact_mut(S::LANES) {
                let weight = s.exp2(s.sub(s.load(scores), s.splat(top)));
                s.store(weight, scores);
                total = s.add(total, weight);
            }
            let total = s.sum(total);
            self.totals[query] += total;
            for (sum, mean) in sums.iter_mut().zip(mean.unwrap_or(&[])) {
                *sum += total * mean;
            }
        }
        self.scale_by_rows(s, &segment.values, rows);
    }

    /// Adds a tile's weighted values to the sums of `Q` queries, `W` vectors of channels at a time. Those may span
    /// two units; an odd unit out is done twice over and kept once.
    #[inline(always)]
    fn add<S: Simd, V: Stored, const UNIT: usize, const Q: usize>(&mut self, s: S, first: usize, values: Tile) {
        let (units, unit_bytes, last) = (self.head_dim / UNIT, V::unit_bytes(UNIT), self.scores.len() - 1);
        let (in_unit, side_by_side) = (UNIT / S::LANES, W.div_ceil(UNIT / S::LANES));
        let mut weights = [&self.scores[first]; Q];
        for q in 0..Q {
            weights[q] = &self.scores[last.min(first + q)];
        }
        for start in (0..units).step_by(side_by_side) {
            for pass in 0..in_unit.div_ceil(W) {
                let place = |w: usize| (start + w / in_unit, (pass * W + w % in_unit) * S::LANES);
                let mut totals = [[s.zero(); W]; Q];
                for (token, row) in (0..values.count.min(TOKENS)).zip(values.bytes.chunks_exact(values.stride)) {
                    if pass == 0 {
                        values.fetch(start / side_by_side * TOKENS + token, side_by_side * (unit_bytes + V::PREFIX));
                    }
                    for w in 0..W {
                        let (unit, at) = place(w);
                        let value = V::load(s, &row[V::PREFIX + unit.min(units - 1) * unit_bytes..][..unit_bytes], at);
                        for q in 0..Q {
                            totals[q][w] = s.mul_add(value, s.splat(weights[q][token]), totals[q][w]);
                        }
                    }
                }
                for q in 0..Q {
                    for w in 0..W {
                        let (unit, at) = place(w);
                        if first + q <= last && unit < units {
                            let sums = &mut self.sums[(first + q) * self.head_dim + unit * UNIT + at..];
                            s.store(s.add(s.load(sums), totals[q][w]), sums);
                        }
                    }
                }
            }
        }
    }
}
