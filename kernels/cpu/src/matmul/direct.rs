//! A few tokens: each group is multiplied as it is unpacked, while the next rows arrive from memory.

use super::arithmetic::{CellScales, add_cell, add_group, cell_bytes, cell_groups, has_group_scales};
use super::job::{Job, TileRow};
use super::lookahead::Lookahead;
use super::packing::{Packed, packed_stretch};
use crate::input::cell_stride;
use crate::simd::Simd;
use std::marker::PhantomData;
use std::sync::atomic::{Ordering, compiler_fence};
use tare_quant::{Format, GroupScale, Scales, Sink, Unpacking};

/// Rows that are not packed ahead are packed about so many bytes at a time, which stay in the first-level cache.
pub(super) const STRETCH_BYTES: usize = 8704;

/// The most tokens that go over a band together: as many as keep their sums in registers. Each count that is compiled lengthens
/// the build, so the scalar kernel has only one, and eight are left to formats and processors that gain by them.
#[inline(always)]
pub(super) const fn round_tokens<S: Simd, F: Format>() -> usize {
    match F::UNPACKING {
        _ if S::LANES == 1 => 1,
        Unpacking::Light | Unpacking::Middling if S::TILE_VECTORS == 4 && !(S::NARROW_DOT && F::FORM.is_integer()) => 8,
        _ => 4,
    }
}

/// Whether this way, which unpacks the weights once for each round, is faster than a panel.
pub(super) fn suits<S: Simd, F: Format>(tokens: usize) -> bool {
    let has_many_registers = round_tokens::<S, F>() == 8;
    let rounds = match F::UNPACKING {
        Unpacking::Light if has_many_registers => 3,
        Unpacking::Light if F::FORM.is_integer() => 2,
        Unpacking::Middling if has_many_registers => 2,
        _ => 1,
    };
    tokens <= rounds * round_tokens::<S, F>()
}

/// Adds the tile's products to `out`, a band at a time. More tokens than a round takes go over the band again.
pub(super) fn multiply<S: Simd, F: Format>(s: S, job: &Job, room: &mut [u8; STRETCH_BYTES], out: &mut [TileRow]) {
    let rounds = out.len().div_ceil(round_tokens::<S, F>());
    for row in (0..job.rows).step_by(S::LANES) {
        // Packing goes over the band once more.
        let passes = rounds + usize::from(!job.is_packed::<S>(row));
        let mut ahead = Lookahead::new::<S, F>(job, row, passes);
        let fitting_bytes = STRETCH_BYTES / (S::LANES * cell_bytes::<F>()) * cell_bytes::<F>();
        let stretch_bytes = if job.is_packed::<S>(row) { job.row_bytes } else { fitting_bytes };
        let mut start = 0;
        while start < job.row_bytes {
            let end = job.row_bytes.min(start + stretch_bytes);
            let weights = packed_stretch::<S, F>(s, job, row, start..end, Some(&mut ahead), room);
            for (round, out) in out.chunks_mut(round_tokens::<S, F>()).enumerate() {
                let first_token = round * round_tokens::<S, F>();
                let round = Round { job, weights, row, first_cell: start / cell_bytes::<F>(), first_token };
                match out.len() {
                    5.. if const { round_tokens::<S, F>() > 4 } => round.run::<S, F, 8>(s, &mut ahead, out),
                    3.. if const { round_tokens::<S, F>() > 2 } => round.run::<S, F, 4>(s, &mut ahead, out),
                    2 if const { round_tokens::<S, F>() > 1 } => round.run::<S, F, 2>(s, &mut ahead, out),
                    _ => round.run::<S, F, 1>(s, &mut ahead, out),
                }
            }
            start = end;
        }
    }
}

/// A packed stretch of one band, times a few tokens.
struct Round<'a> {
    job: &'a Job<'a>,
    weights: &'a [u8],
    row: usize,
    first_cell: usize,
    first_token: usize,
}

impl Round<'_> {
    /// If the tokens are fewer than `T`, the last is multiplied again.
    fn run<S: Simd, F: Format, const T: usize>(&self, s: S, ahead: &mut Lookahead, out: &mut [TileRow]) {
        compiled!(s, {
            let mut inputs = [self.job.cells; T];
            let mut sums = [s.zero(); T];
            unroll!(t < T <= 8, {
                let own = t.min(out.len() - 1);
                inputs[t] = &self.job.cells[self.job.token_start(self.first_token + own)..];
                sums[t] = s.load(&out[own][self.row..]);
            });
            let mut own_ahead = *ahead;
            for (cell, weights) in (self.first_cell..).zip(self.weights.chunks(S::LANES * cell_bytes::<F>())) {
                let mut cells = inputs;
                unroll!(t < T <= 8, {
                    cells[t] = &inputs[t][cell * cell_stride(F::FORM)..][..cell_stride(F::FORM)];
                });
                add_weights::<S, F, T>(s, weights, cells, own_ahead, self.job.factor::<F>(cell), &mut sums);
                own_ahead.end_cell();
            }
            *ahead = own_ahead;
            unroll!(t < T <= 8, {
                if let Some(out) = out.get_mut(t) {
                    s.store(sums[t], &mut out[self.row..]);
                }
            });
        });
    }
}

/// Adds one cell's products to `sums`.
#[inline(always)]
fn add_weights<S: Simd, F: Format, const T: usize>(
    s: S,
    weights: &[u8],
    cells: [&[f32]; T],
    ahead: Lookahead,
    factor: f32,
    sums: &mut [S::F; T],
) {
    let none = Scales::only(s, s.zero());
    let totals = [[s.splat_i(0)]; T];
    let mut sink = Multiplier::<S, F, T> { s, cells, first_group: 0, scales: none, totals, ahead, format: PhantomData };
    let mut scales = none;
    if const { has_group_scales::<F>() } {
        let block = Packed { s, bytes: &weights[..S::LANES * F::BYTES] };
        F::unpack(s, block, &mut sink);
        scales = F::scales(s, block);
    } else {
        for (index, bytes) in weights.chunks_exact(S::LANES * F::BYTES).enumerate() {
            let block = Packed { s, bytes };
            sink.first_group = index * F::GROUPS;
            sink.scales = F::scales(s, block);
            F::unpack(s, block, &mut sink);
        }
    }
    let scales = CellScales::new(s, scales);
    unroll!(t < T <= 8, {
        sums[t] = add_cell::<S, F>(s, sums[t], sink.totals[t][0], &scales, cells[t], factor);
    });
}

/// Multiplies groups as they are unpacked.
struct Multiplier<'a, S: Simd, F, const T: usize> {
    s: S,
    cells: [&'a [f32]; T],
    /// Where the block starts in its cell, and for a block of under 256, its scales.
    first_group: usize,
    scales: Scales<S>,
    totals: [[S::I; 1]; T],
    ahead: Lookahead,
    format: PhantomData<F>,
}

impl<S: Simd, F: Format, const T: usize> Sink<S> for Multiplier<'_, S, F, T> {
    #[inline(always)]
    fn group(&mut self, index: usize, scale: GroupScale<S>, word: impl Fn(usize) -> S::I) {
        let s = self.s;
        let group = self.first_group + index;
        self.ahead.take_share::<S, F>(group, cell_groups::<F>());
        let scale = if has_group_scales::<F>() {
            s.widen_scale(scale, F::SIGNED_SCALES)
        } else {
            s.bits(F::group_scale(s, self.scales.scale, scale))
        };
        let shift = self.scales.shift;
        add_group::<S, F, 1, T>(
            s,
            &mut self.totals,
            &self.cells,
            group,
            #[inline(always)]
            |i, _| word(i),
            #[inline(always)]
            |_| (scale, shift),
        );
        unroll!(t < T <= 8, {
            self.totals[t][0] = s.pin(self.totals[t][0]);
        });
        if const { S::TILE_VECTORS < 4 && T > 1 } {
            // Groups share words. With few registers, it is quicker to load those again than to keep them.
            compiler_fence(Ordering::SeqCst);
        }
    }
}
