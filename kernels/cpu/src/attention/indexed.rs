//! Attention over only the groups of tokens that an index chooses.
//!
//! Each whole group has one *index key*. A token scores them all, and attends to the best groups and to the unfinished one.
//! The chosen rows are scattered, so a tile of them is first gathered, in f32 and with every transform undone.

use super::rows::{Rows, Stored, decode_row, with_stored};
use super::single::Pass;
use super::{Segment, TOKENS, cut};
use crate::elementwise::hadamard_with;
use crate::prefetch::{self, Streams};
use crate::simd::{MAX_LANES, Scalar, Simd};
use crate::{ALIGNMENT_WORDS, Isa, aligned};
use bytemuck::cast_slice;
use std::ops::Range;
use tare_quant::{BlockType, RowFormat};

pub(super) fn scratch_words(head_dim: usize) -> usize {
    (2 * TOKENS + 1) * head_dim + ALIGNMENT_WORDS
}

/// Sets the score of each group: the sum over `queries` of their products with its key, where those are above 0.
/// `row_of` gives a group's row of `keys`.
pub fn score_groups(
    isa: Isa,
    queries: &[f32],
    head_dim: usize,
    keys: &Rows,
    row_of: impl Fn(usize) -> usize,
    scores: &mut [f32],
    scratch: &mut [f32],
) {
    let tile = &mut aligned(scratch)[..TOKENS * head_dim];
    for (first, scores) in (0..).step_by(TOKENS).zip(scores.chunks_mut(TOKENS)) {
        // Past the end, the last key is scored again.
        let rows: [usize; TOKENS] = std::array::from_fn(|index| row_of(first + index.min(scores.len() - 1)));
        gather(isa, keys, &rows, tile, &mut []);
        let all = match head_dim % MAX_LANES {
            0 => vectorized!(isa, |s| score_tile(s, queries, tile)),
            _ => score_tile(Scalar, queries, tile),
        };
        scores.copy_from_slice(&all[..scores.len()]);
    }
}

#[inline(always)]
fn score_tile<S: Simd>(s: S, queries: &[f32], tile: &[f32]) -> [f32; TOKENS] {
    let head_dim = tile.len() / TOKENS;
    let mut scores = [0.0; TOKENS];
    for (keys, scores) in tile.chunks_exact(S::LANES * head_dim).zip(scores.chunks_exact_mut(S::LANES)) {
        let mut total = s.zero();
        for query in queries.chunks_exact(head_dim) {
            let mut products = [s.zero(); MAX_LANES];
            for at in (0..head_dim).step_by(S::LANES) {
                let query = s.load(&query[at..]);
                for key in 0..S::LANES {
                    products[key] = s.mul_add(query, s.load(&keys[key * head_dim + at..]), products[key]);
                }
            }
            total = s.add(total, s.max(s.zero(), s.sums(&products)));
        }
        s.store(total, scores);
    }
    scores
}

/// Fills `chosen` with the numbers of the highest scores, in rising order. Among equal ones the earlier wins. `spare` is as
/// long as `scores`, which are more than are chosen.
pub fn choose_groups(scores: &[f32], spare: &mut [f32], chosen: &mut [f32]) {
    spare.copy_from_slice(scores);
    let (higher, &mut least, _) = spare.select_nth_unstable_by(chosen.len() - 1, |a, b| b.total_cmp(a));
    let mut ties = 1 + higher.iter().filter(|score| score.total_cmp(&least).is_eq()).count();
    let best = scores.iter().enumerate().filter(|(_, score)| match score.total_cmp(&least) {
        std::cmp::Ordering::Equal if ties > 0 => {
            ties -= 1;
            true
        }
        order => order.is_gt(),
    });
    chosen.iter_mut().zip(best).for_each(|(place, (group, _))| *place = group as f32);
}

/// What one token attends to.
#[derive(Clone, Copy)]
pub struct Chosen<'a> {
    /// From [`choose_groups`].
    pub groups: &'a [f32],
    pub group_tokens: usize,
    /// The tokens up to and with its own.
    pub length: usize,
}

impl Chosen<'_> {
    pub fn tokens(self) -> usize {
        self.groups.len() * self.group_tokens + self.length % self.group_tokens
    }

    fn position(self, index: usize) -> usize {
        let unfinished = self.length / self.group_tokens;
        let group = self.groups.get(index / self.group_tokens).map_or(unfinished, |&group| group as usize);
        group * self.group_tokens + index % self.group_tokens
    }
}

/// As [`super::attend_single`], where `part` counts among the chosen tokens.
pub fn attend_chosen(
    isa: Isa,
    queries: &[f32],
    head_dim: usize,
    segments: &[Segment],
    (chosen, part): (Chosen, Range<usize>),
    partial: &mut [f32],
    scratch: &mut [f32],
) {
    let (keys, rest) = aligned(scratch).split_at_mut(TOKENS * head_dim);
    let (values, rest) = rest.split_at_mut(TOKENS * head_dim);
    let (mean, rest) = rest.split_at_mut(head_dim);
    let mut pass = Pass::new(queries, head_dim, partial, rest);
    for tile in cut(part, TOKENS) {
        let mut positions = [0; TOKENS];
        tile.clone().zip(&mut positions).for_each(|(index, position)| *position = chosen.position(index));
        let mut done = 0;
        for segment in segments {
            let left = &mut positions[done..tile.len()];
            let count = left.partition_point(|&position| position < segment.positions.end);
            let rows = &mut left[..count];
            rows.iter_mut().for_each(|position| *position -= segment.positions.start);
            let words = done * head_dim..(done + count) * head_dim;
            gather(isa, &segment.keys, rows, &mut keys[words.clone()], mean);
            gather(isa, &segment.values, rows, &mut values[words], mean);
            done += count;
        }
        let plain = |tile| Rows::plain(RowFormat::Blocks(BlockType::F32), cast_slice(tile));
        pass.attend(isa, &Segment { keys: plain(keys), values: plain(values), positions: 0..done }, 0..done);
    }
    pass.finish();
}

/// Sets `out` to the values that some rows stand for. `mean` is scratch of a row's length, for rows that have means.
fn gather(isa: Isa, stored: &Rows, rows: &[usize], out: &mut [f32], mean: &mut [f32]) {
    let Some(head_dim) = out.len().checked_div(rows.len()) else { return };
    with_stored!(stored.format, |R| match head_dim % 32 {
        0 => vectorized!(isa, |s| decode::<_, R, 32>(s, stored, rows, out)),
        _ => decode::<_, R, 1>(Scalar, stored, rows, out),
    });
    for (&row, out) in rows.iter().zip(out.chunks_exact_mut(head_dim)).filter(|_| stored.rotated) {
        vectorized!(isa, |s| {
            out.iter_mut().zip(stored.mean(s, row, mean).unwrap_or(&[])).for_each(|(value, mean)| *value += mean);
            hadamard_with(s, out);
            stored.flip(row, out, 1);
            out.iter_mut().zip(stored.divisors).for_each(|(value, divisor)| *value *= divisor);
        });
    }
}

#[inline(always)]
fn decode<S: Simd, R: Stored, const UNIT: usize>(s: S, stored: &Rows, rows: &[usize], out: &mut [f32]) {
    let head_dim = out.len() / rows.len();
    let stride = R::FORMAT.bytes(head_dim);
    for &row in rows {
        let first = stored.bytes.as_ptr().wrapping_add(stored.paging.place(row) * stride);
        Streams { first, stride }.lines(0, 0, stride).for_each(prefetch::far);
    }
    for (&row, out) in rows.iter().zip(out.chunks_exact_mut(head_dim)) {
        decode_row::<S, R, UNIT>(s, &stored.bytes[stored.paging.place(row) * stride..], out);
    }
}
