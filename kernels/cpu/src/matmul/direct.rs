//! Up to four tokens: each group is multiplied as it is unpacked, while the next rows arrive from memory.

use super::groups::{Positioned, add_cell, add_group, cell_bytes, fits_about_zero, unpack_cell};
use super::{Job, TileRow};
use crate::input::{CELL_WORDS, cell_stride};
use crate::prefetch::{self, Streams};
use crate::simd::Simd;
use std::marker::PhantomData;
use tare_quant::{Format, Sink};

/// Whether this way is faster than a panel for `tokens`. Each count that is compiled lengthens the build, so the scalar
/// kernel has none, and three tokens go as four.
pub(super) const fn beats_panel<S: Simd, F: Format>(tokens: usize) -> bool {
    S::LANES > 1 && (tokens == 2 || !fits_about_zero::<S, F>())
}

/// Multiplies groups as they are unpacked.
struct Multiplier<'a, S: Simd, F, const T: usize> {
    s: S,
    cells: [&'a [f32]; T],
    first: usize,
    total: [[S::F; 1]; T],
    /// The next cell of each row, and this cell's share of the next window. Each group asks for as much as it uses up.
    near: Streams,
    far: Streams,
    format: PhantomData<F>,
}

impl<S: Simd, F: Format, const T: usize> Sink<S> for Multiplier<'_, S, F, T> {
    #[inline(always)]
    fn group(&mut self, index: usize, words: &[S::I], scale: S::F, shift: S::F) {
        let groups = CELL_WORDS / F::WORDS;
        let group = (self.first + index) % groups;
        let streams = far_streams::<S, F>();
        let bytes = S::LANES * cell_bytes::<F>() / groups;
        self.far.lines(group % streams, group / streams * bytes, bytes).for_each(prefetch::far);
        for turn in 0..S::LANES.div_ceil(groups) {
            let lane = group * S::LANES.div_ceil(groups) + turn;
            if lane < S::LANES {
                self.near.lines(lane, 0, cell_bytes::<F>()).for_each(prefetch::near);
            }
        }
        add_group::<S, F, 1, T>(
            self.s,
            &mut self.total,
            &self.cells,
            None,
            self.first + index,
            #[inline(always)]
            |i, _| words[i],
            #[inline(always)]
            |_| (scale, shift),
        );
        let s = self.s;
        each!(t < T, {
            self.total[t][0] = s.float_from_bits(s.pin(s.bits(self.total[t][0])));
        });
    }
}

impl<S: Simd, F: Format, const T: usize> Positioned<S> for Multiplier<'_, S, F, T> {
    #[inline(always)]
    fn start_at(&mut self, group: usize) {
        self.first = group;
    }
}

/// Streams that a window is fetched in: no more than the groups of a cell, which each ask for one. Plain AVX2
/// multiplies weights of under 8 bits more slowly than one stream arrives, and on Zen 3 it loses up to a tenth to eight.
const fn far_streams<S: Simd, F: Format>() -> usize {
    match CELL_WORDS / F::WORDS {
        _ if S::NARROW_DOT && S::LANES == 8 && F::FORM.is_integer() && cell_bytes::<F>() < 256 => 1,
        groups @ ..8 => groups,
        _ => 8,
    }
}

/// A window is the fewest rows, a power of two, that hold this much, or else the tile.
const WINDOW_BYTES: usize = 64 << 10;

/// Sets these rows of `out`, for its tokens from `first_token` on. If they are fewer than `T`, the last is multiplied
/// again. While one window of rows is multiplied, the next is fetched.
#[inline(always)]
pub(super) fn multiply<S: Simd, F: Format, const T: usize>(
    s: S,
    job: Job,
    first_token: usize,
    rows: std::ops::Range<usize>,
    out: &mut [TileRow],
) {
    let stride = job.tile.row_bytes();
    let streams = far_streams::<S, F>();
    let window_rows = WINDOW_BYTES.div_ceil(stride).next_power_of_two().max(S::LANES);
    let inputs: [_; T] = std::array::from_fn(|t| job.cells::<F>(first_token + t.min(out.len() - 1)));
    for row in rows.clone().step_by(S::LANES) {
        let bytes = &job.tile.bytes[row * stride..];
        let first_row = row & !(window_rows - 1);
        let end_row = rows.end.min(first_row + window_rows);
        let window = job.address(end_row * stride);
        let stream_bytes = (end_row - first_row) * stride / streams;
        let mut sums = [s.zero(); T];
        for (cell, at) in (0..stride).step_by(cell_bytes::<F>()).enumerate() {
            let done = (row - first_row) * stride + S::LANES * at;
            let far = Streams { first: window.wrapping_add(done / streams), stride: stream_bytes };
            let next = at + cell_bytes::<F>();
            let next = if next < stride { row * stride + next } else { (row + S::LANES) * stride };
            let near = Streams { first: job.address(next), stride };
            let mut cells = inputs;
            each!(t < T, {
                cells[t] = &inputs[t][cell * cell_stride(F::FORM)..][..cell_stride(F::FORM)];
            });
            let total = [[s.zero()]; T];
            let mut sink = Multiplier::<S, F, T> { s, cells, first: 0, total, near, far, format: PhantomData };
            unpack_cell::<S, F, _>(s, bytes, stride, at, &mut sink);
            each!(t < T, {
                sums[t] = add_cell::<S, F>(s, sums[t], sink.total[t][0], cells[t], job.factor::<F>(cell));
            });
        }
        for (&sum, out) in sums.iter().zip(out.iter_mut()) {
            s.store(sum, &mut out[row..]);
        }
    }
}
