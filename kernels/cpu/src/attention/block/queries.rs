//! A block of queries, with the softmax that it has made of the panels so far.

use super::pairs::{TOTAL_STEPS, VALUE_STEPS, WEIGHT_STEPS, length_step, pair};
use super::panel::Panel;
use crate::attention::rows::Rows;
use crate::attention::{MASKED, NO_SCORE, Segment};
use crate::elementwise::butterflies;
use crate::simd::Simd;
use std::ops::Range;
use tare_quant::rotation_size;

pub const BLOCK_QUERIES: usize = 64;
/// Rows in a tile of accumulators.
const SIDE_BY_SIDE: usize = 4;

/// One number for each query.
pub(super) type Across = [f32; BLOCK_QUERIES];

pub(super) struct Block<'a> {
    head_dim: usize,
    /// Lanes that hold a query.
    count: usize,
    /// The queries' positions, and how much later than the first each lane's is.
    positions: Range<usize>,
    later: Across,
    window: usize,
    tops: Across,
    pub totals: Across,
    /// What the sums so far, and the current panel's, are to be multiplied by.
    shrink: Across,
    gain: Across,
    /// What one integer step is worth, in pairs.
    query_steps: Across,
    /// `[channel][query]`.
    pub given: &'a mut [Across],
    /// In the basis of the current keys. In pairs, a word holds channels half a head apart.
    queries: &'a mut [Across],
    /// In the basis of the current values.
    pub sums: &'a mut [Across],
}

impl<'a> Block<'a> {
    pub fn words(channels: usize) -> usize {
        3 * channels * BLOCK_QUERIES
    }

    /// `lanes` gives each query's position, in order, with the top score and the total weight that it starts from.
    pub fn new(
        head_dim: usize,
        lanes: impl Iterator<Item = (usize, (f32, f32))>,
        window: Option<usize>,
        room: &'a mut [f32],
    ) -> Self {
        let all = room.as_chunks_mut().0;
        let (given, rest) = all.split_at_mut(all.len() / 3);
        let (queries, sums) = rest.split_at_mut(given.len());
        sums.as_flattened_mut().fill(0.0);
        let unused = [0.0; BLOCK_QUERIES];
        let mut block = Self {
            head_dim,
            count: 0,
            positions: 0..0,
            later: unused,
            window: window.unwrap_or(usize::MAX),
            tops: unused,
            totals: unused,
            shrink: unused,
            gain: unused,
            query_steps: unused,
            given,
            queries,
            sums,
        };
        for (lane, (position, (top, total))) in lanes.enumerate() {
            block.count += 1;
            block.positions = if lane == 0 { position } else { block.positions.start }..position + 1;
            block.later[lane] = (position - block.positions.start) as f32;
            block.tops[lane] = top;
            block.totals[lane] = total;
        }
        block
    }

    /// Turns the queries and the sums into the bases of a segment's stretch from `row` on.
    pub fn enter<S: Simd, const PAIRS: bool>(&mut self, s: S, Segment { keys, values, .. }: &Segment, row: usize) {
        self.queries.copy_from_slice(self.given);
        for (across, divisor) in self.queries.iter_mut().zip(keys.divisors) {
            across.iter_mut().for_each(|value| *value *= divisor);
        }
        keys.flip(row, self.queries.as_flattened_mut(), BLOCK_QUERIES);
        turn(s, keys, self.queries);
        values.flip(row, self.sums.as_flattened_mut(), BLOCK_QUERIES);
        turn(s, values, self.sums);
        if PAIRS {
            compiled!(s, self.pair_queries(s));
        }
    }

    /// Turns the sums back.
    pub fn leave<S: Simd>(&mut self, s: S, Segment { values, .. }: &Segment, row: usize) {
        turn(s, values, self.sums);
        values.flip(row, self.sums.as_flattened_mut(), BLOCK_QUERIES);
    }

    /// How many of these positions come up to the last that any query sees.
    pub fn tokens_seen(&self, positions: &Range<usize>) -> usize {
        let is_too_old = positions.end.saturating_add(self.window) <= self.positions.start + 1;
        if is_too_old { 0 } else { positions.end.min(self.positions.end).saturating_sub(positions.start) }
    }

    /// Takes in a panel. `scores` is `[token][query]`.
    pub fn attend<S: Simd, const V: usize, const PAIRS: bool>(
        &mut self,
        s: S,
        panel: &Panel,
        positions: &Range<usize>,
        scores: &mut [Across],
    ) {
        let seen = self.tokens_seen(positions);
        if seen == 0 {
            return;
        }
        let scores = &mut scores[..seen.next_multiple_of(SIDE_BY_SIDE)];
        compiled!(s, self.score::<S, V, PAIRS>(s, panel, scores));
        let floats = s.for_floats();
        compiled!(floats, {
            self.mask(floats, positions.start, &mut scores[..seen]);
            scores[seen..].as_flattened_mut().fill(MASKED);
            self.weigh::<_, V, PAIRS>(floats, panel, scores);
        });
        let weights = if PAIRS { &scores[..scores.len() / 2] } else { scores };
        compiled!(s, self.add::<S, V, PAIRS>(s, panel, weights));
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
                s.store(pair(s, [s.load(&front[lane..]), s.load(&back[lane..])], [scale; 2]), &mut front[lane..]);
            }
        }
    }

    /// The first lane of each run of `width` that holds a query.
    #[inline(always)]
    fn runs(&self, width: usize) -> impl Iterator<Item = usize> + use<> {
        (0..(BLOCK_QUERIES / width).min(self.count.div_ceil(width))).map(move |run| run * width)
    }

    #[inline(always)]
    fn score<S: Simd, const V: usize, const PAIRS: bool>(&self, s: S, panel: &Panel, scores: &mut [Across]) {
        let words = if PAIRS { self.queries.len() / 2 } else { self.queries.len() };
        let queries = &self.queries[..words];
        for lane in self.runs(V * S::LANES) {
            for (step, scores) in scores.as_chunks_mut::<SIDE_BY_SIDE>().0.iter_mut().enumerate() {
                let token = step * SIDE_BY_SIDE;
                let mut keys = [&*panel.keys; SIDE_BY_SIDE];
                for r in 0..SIDE_BY_SIDE {
                    keys[r] = &panel.keys[(token + r) * words..][..words];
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
                    let key_step = s.splat(panel.key_steps[token + r]);
                    let power = s.splat(panel.value_powers[token + r]);
                    for v in 0..V {
                        let at = lane + v * S::LANES;
                        let step = s.mul(s.load(&self.query_steps[at..]), key_step);
                        let total = totals[r][v];
                        let score =
                            if PAIRS { s.mul_add(s.to_float(total), step, power) } else { s.float_from_bits(total) };
                        s.store(score, &mut scores[r][at..]);
                    }
                }
            }
        }
    }

    /// Sinks the scores of the tokens that come after a query, or before its window. They start at position `first`.
    #[inline(always)]
    fn mask<S: Simd>(&self, s: S, first: usize, scores: &mut [Across]) {
        let seen_by_all = self.positions.end.saturating_sub(self.window)..self.positions.start + 1;
        if seen_by_all.start <= first && first + scores.len() <= seen_by_all.end {
            return;
        }
        let oldest = s.splat((self.window - 1) as f32);
        for (position, scores) in (first..).zip(scores).filter(|(position, _)| !seen_by_all.contains(position)) {
            let first_age = s.splat((self.positions.start as isize - position as isize) as f32);
            for lane in self.runs(S::LANES) {
                let age = s.add(first_age, s.load(&self.later[lane..]));
                let outside = s.max(s.zero(), s.max(s.sub(s.zero(), age), s.sub(age, oldest)));
                s.store(s.mul_add(outside, s.splat(MASKED), s.load(&scores[lane..])), &mut scores[lane..]);
            }
        }
    }

    /// Turns scores into weights, which in pairs then fill the front half. A panel's weights are taken against its own top
    /// score, so that pairs keep their precision when an earlier token outweighs them all.
    #[inline(always)]
    fn weigh<S: Simd, const V: usize, const PAIRS: bool>(&mut self, s: S, panel: &Panel, scores: &mut [Across]) {
        for lane in self.runs(V * S::LANES) {
            let at = |v: usize| lane + v * S::LANES;
            let mut own_tops = [s.splat(NO_SCORE); V];
            for scores in &*scores {
                unroll!(v < V, {
                    own_tops[v] = s.max(own_tops[v], s.load(&scores[at(v)..]));
                });
            }
            // The sums of the weights as they are stored, and of those that the scores alone would give.
            let mut stored = [s.zero(); V];
            let mut totals = [s.zero(); V];
            for (scores, &inverse) in scores.iter_mut().zip(&panel.value_inverses) {
                unroll!(v < V, {
                    let weight = s.exp2(s.sub(s.load(&scores[at(v)..]), own_tops[v]));
                    s.store(weight, &mut scores[at(v)..]);
                    stored[v] = s.add(stored[v], weight);
                    totals[v] = if PAIRS { s.mul_add(weight, s.splat(inverse), totals[v]) } else { stored[v] };
                });
            }
            let mut scales = [s.zero(); V];
            unroll!(v < V, {
                scales[v] = s.min(s.splat(WEIGHT_STEPS), s.div(s.splat(TOTAL_STEPS), stored[v]));
                let before = s.load(&self.tops[at(v)..]);
                let top = s.max(before, own_tops[v]);
                let shrink = s.exp2(s.sub(before, top));
                let gain = s.exp2(s.sub(own_tops[v], top));
                let total = s.mul_add(s.load(&self.totals[at(v)..]), shrink, s.mul(totals[v], gain));
                s.store(total, &mut self.totals[at(v)..]);
                s.store(top, &mut self.tops[at(v)..]);
                s.store(shrink, &mut self.shrink[at(v)..]);
                let gain = if PAIRS { s.div(gain, s.mul(scales[v], s.splat(VALUE_STEPS))) } else { gain };
                s.store(gain, &mut self.gain[at(v)..]);
            });
            for word in 0..if PAIRS { scores.len() / 2 } else { 0 } {
                unroll!(v < V, {
                    let both = [s.load(&scores[2 * word][at(v)..]), s.load(&scores[2 * word + 1][at(v)..])];
                    s.store(pair(s, both, [scales[v]; 2]), &mut scores[word][at(v)..]);
                });
            }
        }
    }

    #[inline(always)]
    fn add<S: Simd, const V: usize, const PAIRS: bool>(&mut self, s: S, panel: &Panel, weights: &[Across]) {
        let stride = panel.value_stride();
        for lane in self.runs(V * S::LANES) {
            for (step, sums) in self.sums.as_chunks_mut::<SIDE_BY_SIDE>().0.iter_mut().enumerate() {
                let mut totals = [[s.splat_i(0); V]; SIDE_BY_SIDE];
                for (weights, values) in weights.iter().zip(panel.values.chunks_exact(stride)) {
                    add_outer::<S, V, PAIRS>(s, &mut totals, &values.as_chunks().0[step], &weights[lane..]);
                }
                for v in 0..V {
                    let at = lane + v * S::LANES;
                    let shrink = s.load(&self.shrink[at..]);
                    let gain = s.load(&self.gain[at..]);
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
