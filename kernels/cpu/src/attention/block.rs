//! Attention for a block of queries, which is bound by arithmetic.
//!
//! A vector's lanes are queries, so the softmax needs no sums across lanes, and each tile of the cache is decoded
//! once for the whole block.

use super::rows::{Rows, Stored, with_stored};
use super::{MASKED, NO_SCORE, Segment};
use crate::parts::Tile;
use crate::simd::{Scalar, Simd, prefetch};
use crate::{Isa, aligned};
use std::ops::Range;

/// Queries that share a pass over the cache.
pub const BLOCK_QUERIES: usize = 64;
/// Tokens in a tile of the cache.
const TOKENS: usize = 32;
/// Rows in a tile of accumulators.
const SIDE_BY_SIDE: usize = 4;

/// One number for each query.
type Across = [f32; BLOCK_QUERIES];

pub(super) fn scratch_words(head_dim: usize) -> usize {
    let channels = head_dim.next_multiple_of(SIDE_BY_SIDE);
    (2 * channels + TOKENS) * BLOCK_QUERIES + TOKENS * channels
}

/// Replaces queries by their attention outputs. Row `r` of `tile` holds the query heads of one KV head for the
/// token at `position + r`.
pub fn attend_block(
    isa: Isa,
    tile: &mut Tile<f32>,
    head_dim: usize,
    position: usize,
    segments: &[Segment],
    scratch: &mut [f32],
) {
    let (group, channels) = (tile.columns().len() / head_dim, head_dim.next_multiple_of(SIDE_BY_SIDE));
    let (across, decoded) = aligned(scratch).split_at_mut((2 * channels + TOKENS) * BLOCK_QUERIES);
    let (queries, rest) = across.as_chunks_mut::<BLOCK_QUERIES>().0.split_at_mut(channels);
    let (sums, scores) = rest.split_at_mut(channels);
    let decoded = &mut decoded[..TOKENS * channels];
    decoded.fill(0.0);

    let all = tile.rows().len() * group;
    for first in (0..all).step_by(BLOCK_QUERIES) {
        let count = BLOCK_QUERIES.min(all - first);
        let seers = position + first / group..position + (first + count - 1) / group + 1;
        queries.as_flattened_mut().fill(0.0);
        sums.as_flattened_mut().fill(0.0);
        let mut pass = Pass {
            head_dim,
            count,
            seers: seers.clone(),
            later: std::array::from_fn(|lane| ((first + lane.min(count - 1)) / group - first / group) as f32),
            tops: [NO_SCORE; BLOCK_QUERIES],
            totals: [0.0; BLOCK_QUERIES],
            shrink: [1.0; BLOCK_QUERIES],
            queries,
            sums,
            scores,
            decoded,
        };
        for lane in 0..count {
            let query = &tile.row((first + lane) / group)[(first + lane) % group * head_dim..][..head_dim];
            for (across, value) in pass.queries.iter_mut().zip(query) {
                across[lane] = *value;
            }
        }
        for segment in segments {
            // Tiles start at fixed places in the segment, so a query's result does not depend on its block.
            let seen = segment.seen_by(seers.clone());
            let start = seen.start - (seen.start - segment.positions.start) % TOKENS;
            for start in (start..seen.end).step_by(TOKENS).filter(|_| !seen.is_empty()) {
                with_simd!(isa, |s| pass.run(s, segment, start..seen.end.min(start + TOKENS)));
            }
        }
        for lane in 0..count {
            let out = &mut tile.row((first + lane) / group)[(first + lane) % group * head_dim..][..head_dim];
            let inverse = 1.0 / pass.totals[lane];
            for (out, across) in out.iter_mut().zip(&*pass.sums) {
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
    /// What the sums so far are to be multiplied by, now that the top scores have risen.
    shrink: Across,
    /// `[channel][query]`.
    queries: &'a mut [Across],
    sums: &'a mut [Across],
    /// `[token][query]`.
    scores: &'a mut [Across],
    /// `[token][channel]`: a tile's keys, then its values.
    decoded: &'a mut [f32],
}

impl Pass<'_> {
    fn run<S: Simd>(&mut self, s: S, segment: &Segment, positions: Range<usize>) {
        let (row, tokens) = (positions.start - segment.positions.start, positions.len());
        self.decode(s, segment.keys.skip(row), tokens);
        match S::TILE_VECTORS {
            4 => compiled!(s, self.score::<S, 4>(s, tokens)),
            _ => compiled!(s, self.score::<S, 2>(s, tokens)),
        }
        compiled!(s, self.weigh(s, positions, &segment.ages));
        self.decode(s, segment.values.skip(row), tokens);
        match S::TILE_VECTORS {
            4 => compiled!(s, self.add::<S, 4>(s, tokens)),
            _ => compiled!(s, self.add::<S, 2>(s, tokens)),
        }
    }

    fn decode<S: Simd>(&mut self, s: S, rows: Rows, tokens: usize) {
        with_stored!(rows.kind, |R| match self.head_dim % 32 {
            0 => compiled!(s, self.decode_units::<S, R, 32>(s, rows, tokens)),
            _ => self.decode_units::<Scalar, R, 1>(Scalar, rows, tokens),
        });
    }

    #[inline(always)]
    fn decode_units<S: Simd, R: Stored, const UNIT: usize>(&mut self, s: S, rows: Rows, tokens: usize) {
        for (token, out) in self.decoded.chunks_exact_mut(self.queries.len()).take(tokens).enumerate() {
            let units = rows.bytes[token * rows.stride..].chunks_exact(R::KIND.bytes(UNIT));
            for (unit, out) in units.zip(out[..self.head_dim].as_chunks_mut::<UNIT>().0) {
                prefetch(unit.as_ptr().wrapping_add(TOKENS * rows.stride));
                for v in 0..UNIT / S::LANES {
                    s.store(R::load(s, unit, v * S::LANES), &mut out[v * S::LANES..]);
                }
            }
        }
    }

    /// The first lane of each run of `width` that holds a query.
    #[inline(always)]
    fn runs(&self, width: usize) -> impl Iterator<Item = usize> + use<> {
        (0..(BLOCK_QUERIES / width).min(self.count.div_ceil(width))).map(move |run| run * width)
    }

    #[inline(always)]
    fn score<S: Simd, const V: usize>(&mut self, s: S, tokens: usize) {
        let channels = self.queries.len();
        for lane in self.runs(V * S::LANES) {
            for token in (0..tokens).step_by(SIDE_BY_SIDE) {
                let mut keys = [&*self.decoded; SIDE_BY_SIDE];
                for r in 0..SIDE_BY_SIDE {
                    keys[r] = &self.decoded[(token + r) * channels..][..channels];
                }
                let mut totals = [[s.zero(); V]; SIDE_BY_SIDE];
                for channel in 0..channels {
                    let mut column = [0.0; SIDE_BY_SIDE];
                    for r in 0..SIDE_BY_SIDE {
                        column[r] = keys[r][channel];
                    }
                    add_outer(s, &mut totals, &column, &self.queries[channel][lane..]);
                }
                for r in 0..SIDE_BY_SIDE {
                    for v in 0..V {
                        s.store(totals[r][v], &mut self.scores[token + r][lane + v * S::LANES..]);
                    }
                }
            }
        }
    }

    /// Masks what each query may not see, and turns scores into weights.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, s: S, positions: Range<usize>, ages: &Range<usize>) {
        let all_seen =
            self.seers.start + 1 >= positions.end + ages.start && self.seers.end - positions.start <= ages.end;
        for lane in self.runs(S::LANES) {
            let scores = &mut self.scores[..positions.len()];
            if !all_seen {
                for (position, scores) in positions.clone().zip(&mut *scores) {
                    // The key is seen when `later` lies between these.
                    let least = (position + ages.start) as f64 - self.seers.start as f64;
                    let most = least + (ages.len() - 1) as f64;
                    let later = s.load(&self.later[lane..]);
                    let outside = s.max(s.sub(s.splat(least as f32), later), s.sub(later, s.splat(most as f32)));
                    let hidden = s.min(s.splat(1.0), s.max(s.zero(), outside));
                    s.store(s.mul_add(hidden, s.splat(MASKED), s.load(&scores[lane..])), &mut scores[lane..]);
                }
            }
            let before = s.load(&self.tops[lane..]);
            let mut top = before;
            for scores in &*scores {
                top = s.max(top, s.load(&scores[lane..]));
            }
            let shrink = s.exp2(s.sub(before, top));
            let mut total = s.mul(s.load(&self.totals[lane..]), shrink);
            for scores in scores {
                let weight = s.exp2(s.sub(s.load(&scores[lane..]), top));
                s.store(weight, &mut scores[lane..]);
                total = s.add(total, weight);
            }
            s.store(top, &mut self.tops[lane..]);
            s.store(total, &mut self.totals[lane..]);
            s.store(shrink, &mut self.shrink[lane..]);
        }
    }

    #[inline(always)]
    fn add<S: Simd, const V: usize>(&mut self, s: S, tokens: usize) {
        let channels = self.sums.len();
        for lane in self.runs(V * S::LANES) {
            for (step, sums) in self.sums.as_chunks_mut::<SIDE_BY_SIDE>().0.iter_mut().enumerate() {
                let mut totals = [[s.zero(); V]; SIDE_BY_SIDE];
                for (weights, values) in self.scores[..tokens].iter().zip(self.decoded.chunks_exact(channels)) {
                    add_outer(s, &mut totals, &values.as_chunks().0[step], &weights[lane..]);
                }
                for r in 0..SIDE_BY_SIDE {
                    for v in 0..V {
                        let at = lane + v * S::LANES;
                        let sum = s.mul_add(s.load(&sums[r][at..]), s.load(&self.shrink[at..]), totals[r][v]);
                        s.store(sum, &mut sums[r][at..]);
                    }
                }
            }
        }
    }
}

/// Adds the outer product of a column and `V` vectors.
#[inline(always)]
fn add_outer<S: Simd, const V: usize>(
    s: S,
    totals: &mut [[S::F; V]; SIDE_BY_SIDE],
    column: &[f32; SIDE_BY_SIDE],
    across: &[f32],
) {
    for v in 0..V {
        let vector = s.load(&across[v * S::LANES..]);
        for r in 0..SIDE_BY_SIDE {
            totals[r][v] = s.mul_add(vector, s.splat(column[r]), totals[r][v]);
        }
    }
}
