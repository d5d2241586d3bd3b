//! One token's attention, which is bound by memory: rows are decoded in registers as they stream past.
//!
//! A *partial* is the result over part of a cache: each query's weighted sum of values, then each one's top
//! score, then each one's total weight.

use super::rows::{Rows, Stored, with_stored};
use super::{MASKED, NO_SCORE, Segment};
use crate::simd::{MAX_LANES, Scalar, Simd, prefetch};
use crate::{Isa, aligned};
use std::ops::Range;

/// Tokens scored before their values are added up.
const TOKENS: usize = 32;
type Scores = [f32; TOKENS];

pub fn partial_words(group: usize, head_dim: usize) -> usize {
    group * (head_dim + 2)
}

pub(super) fn scratch_words(group: usize) -> usize {
    group * TOKENS
}

/// Writes the partial of the queries at `position` over the positions `part`.
#[allow(clippy::too_many_arguments)]
pub fn attend_single(
    isa: Isa,
    queries: &[f32],
    head_dim: usize,
    position: usize,
    segments: &[Segment],
    part: Range<usize>,
    partial: &mut [f32],
    scratch: &mut [f32],
) {
    let group = queries.len() / head_dim;
    let (sums, rest) = partial.split_at_mut(queries.len());
    let (tops, totals) = rest.split_at_mut(group);
    sums.fill(0.0);
    tops.fill(NO_SCORE);
    totals.fill(0.0);
    let scores = &mut aligned(scratch).as_chunks_mut().0[..group];
    let mut pass = Pass { queries, head_dim, sums, tops, totals, scores };
    for segment in segments {
        let seen = segment.seen_by(position..position + 1);
        let end = seen.end.min(part.end);
        for start in (seen.start.max(part.start)..end).step_by(TOKENS) {
            let (row, count) = (start - segment.positions.start, TOKENS.min(end - start));
            let (keys, values) = (segment.keys.skip(row), segment.values.skip(row));
            if head_dim.is_multiple_of(32) {
                with_simd!(isa, |s| pass.run::<_, 32>(s, keys, values, count));
            } else {
                pass.run::<_, 1>(Scalar, keys, values, count);
            }
        }
    }
}

/// Combines the partials of one KV head into its queries' outputs.
pub fn merge(isa: Isa, partials: &[f32], head_dim: usize, out: &mut [f32]) {
    let (width, group) = (out.len(), out.len() / head_dim);
    let partials = partials.chunks_exact(partial_words(group, head_dim));
    vectorized!(isa, |_s| {
        for (query, out) in out.chunks_exact_mut(head_dim).enumerate() {
            let top = partials.clone().fold(NO_SCORE, |top, partial| top.max(partial[width + query]));
            let mut total = 0.0;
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

struct Pass<'a> {
    queries: &'a [f32],
    head_dim: usize,
    sums: &'a mut [f32],
    tops: &'a mut [f32],
    totals: &'a mut [f32],
    scores: &'a mut [Scores],
}

/// Calls `$self.$method` for the queries four, two or one at a time, with a fitting number of rows side by side.
macro_rules! for_queries {
    ($self:ident.$method:ident::<$stored:ty, $unit:ident>($s:ident, $($argument:expr),*), $rows:expr) => {{
        let mut first = 0;
        while first < $self.scores.len() {
            first += match $self.scores.len() - first {
                1 => compiled!($s, $self.$method::<S, $stored, $unit, 1, { $rows[0] }>($s, first, $($argument),*)),
                2 | 3 => compiled!($s, $self.$method::<S, $stored, $unit, 2, { $rows[1] }>($s, first, $($argument),*)),
                _ => compiled!($s, $self.$method::<S, $stored, $unit, 4, { $rows[2] }>($s, first, $($argument),*)),
            };
        }
    }};
}

impl Pass<'_> {
    fn run<S: Simd, const UNIT: usize>(&mut self, s: S, keys: Rows, values: Rows, count: usize) {
        with_stored!(keys.kind, |K| for_queries!(self.score::<K, UNIT>(s, keys, count), [4, 4, 2]));
        compiled!(s, self.weigh(s, count));
        with_stored!(values.kind, |V| for_queries!(self.add::<V, UNIT>(s, values, count), [4, 2, 1]));
    }

    /// Scores `count` keys for `Q` queries, `R` keys at a time. Returns `Q`.
    #[inline(always)]
    fn score<S: Simd, K: Stored, const UNIT: usize, const Q: usize, const R: usize>(
        &mut self,
        s: S,
        first: usize,
        keys: Rows,
        count: usize,
    ) -> usize {
        let (units, unit_bytes) = (self.head_dim / UNIT, K::KIND.bytes(UNIT));
        let mut queries: [&[[f32; UNIT]]; Q] = [&[]; Q];
        for q in 0..Q {
            queries[q] = &self.queries[(first + q) * self.head_dim..].as_chunks().0[..units];
        }
        let mut products = [[s.zero(); MAX_LANES]; Q];
        for start in (0..count).step_by(S::LANES) {
            for lane in (0..S::LANES).step_by(R) {
                let mut rows = [keys.bytes; R];
                for r in 0..R {
                    // Lanes past the end repeat the last key, and are masked afterwards.
                    rows[r] = &keys.bytes[(start + lane + r).min(count - 1) * keys.stride..][..units * unit_bytes];
                }
                let mut totals = [[s.zero(); R]; Q];
                let ahead = rows[0].as_ptr().wrapping_add(TOKENS * keys.stride);
                for unit in 0..units {
                    fetch(ahead, unit, R * unit_bytes);
                    for r in 0..R.min(S::LANES) {
                        let stored = &rows[r][unit * unit_bytes..][..unit_bytes];
                        for v in 0..UNIT / S::LANES {
                            let key = K::load(s, stored, v * S::LANES);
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
                s.store(s.sums(&products[q]), &mut self.scores[first + q][start..]);
            }
        }
        Q
    }

    /// Turns scores into weights, and rescales what has been summed when the top score rises.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, s: S, count: usize) {
        for (query, scores) in self.scores.iter_mut().enumerate() {
            scores[count..].fill(MASKED);
            let mut top = s.splat(self.tops[query]);
            for scores in scores.chunks_exact(S::LANES) {
                top = s.max(top, s.load(scores));
            }
            let top = s.largest(top);
            if top > self.tops[query] {
                let shrink = Scalar.exp2(self.tops[query] - top);
                for sum in &mut self.sums[query * self.head_dim..][..self.head_dim] {
                    *sum *= shrink;
                }
                self.totals[query] *= shrink;
                self.tops[query] = top;
            }
            let mut total = s.zero();
            for scores in scores.chunks_exact_mut(S::LANES) {
                let weight = s.exp2(s.sub(s.load(scores), s.splat(top)));
                s.store(weight, scores);
                total = s.add(total, weight);
            }
            self.totals[query] += s.sum(total);
        }
    }

    /// Adds `count` weighted values to the sums of `Q` queries, two vectors of channels at a time.
    /// `R` rows go to separate accumulators so that additions need not wait for each other. Returns `Q`.
    #[inline(always)]
    fn add<S: Simd, V: Stored, const UNIT: usize, const Q: usize, const R: usize>(
        &mut self,
        s: S,
        first: usize,
        values: Rows,
        count: usize,
    ) -> usize {
        let (unit_bytes, vectors) = (V::KIND.bytes(UNIT), (UNIT / S::LANES).min(2));
        let weights = &self.scores[first..][..Q];
        let mut ahead = values.bytes.as_ptr().wrapping_add(TOKENS * values.stride);
        for unit in 0..self.head_dim / UNIT {
            for pair in 0..UNIT / S::LANES / vectors {
                let mut totals = [[[s.zero(); 2]; R]; Q];
                for step in 0..count.min(TOKENS).div_ceil(R) {
                    if pair == 0 {
                        fetch(ahead, step, R * unit_bytes);
                    }
                    for r in 0..R {
                        // Rows past the end repeat the last one, with a weight of zero.
                        let token = step * R + r;
                        let at = token.min(count - 1) * values.stride + unit * unit_bytes;
                        let stored = &values.bytes[at..at + unit_bytes];
                        for v in 0..vectors {
                            let value = V::load(s, stored, (pair * vectors + v) * S::LANES);
                            for q in 0..Q {
                                totals[q][r][v] = s.mul_add(value, s.splat(weights[q][token]), totals[q][r][v]);
                            }
                        }
                    }
                }
                for q in 0..Q {
                    for v in 0..vectors {
                        let at = (first + q) * self.head_dim + unit * UNIT + (pair * vectors + v) * S::LANES;
                        let mut sum = s.load(&self.sums[at..]);
                        for r in 0..R {
                            sum = s.add(sum, totals[q][r][v]);
                        }
                        s.store(sum, &mut self.sums[at..]);
                    }
                }
            }
            ahead = ahead.wrapping_add(TOKENS * unit_bytes);
        }
        Q
    }
}

/// Fetches the `index`th run of `bytes` after `start`.
#[inline(always)]
fn fetch(start: *const u8, index: usize, bytes: usize) {
    for line in 0..bytes.div_ceil(64) {
        prefetch(start.wrapping_add(index * bytes + 64 * line));
    }
}
