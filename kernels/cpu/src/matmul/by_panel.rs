//! Many tokens: each cell of the tile is unpacked into a panel once, and the tokens pass over it.

use super::arithmetic::{CellScales, add_cell, add_group, cell_bytes, cell_groups, has_group_scales};
use super::job::{Job, TILE_ROWS, TILE_TOKENS, TileRow};
use super::packing::{Packed, packed_stretch};
use crate::input::{CELL_WORDS, cell_stride};
use crate::prefetch::{self, Fetcher};
use crate::simd::Simd;
use bytemuck::{Pod, Zeroable};
use std::marker::PhantomData;
use tare_quant::{Format, GroupScale, Sink};

/// One cell's worth of a tile, unpacked: `[word][row]`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Panel {
    pub words: [TileRow; CELL_WORDS],
    /// Each group's, as [`add_group`] takes them.
    pub scales: [TileRow; 16],
    shifts: [TileRow; 8],
    /// The parts of a [`CellScales`].
    cell_scale: TileRow,
    cell_shift: TileRow,
    minimums: [TileRow; 8],
}

impl Panel {
    /// A group's, for the vector from `row` on.
    #[inline(always)]
    pub fn scale_and_shift<S: Simd>(&self, s: S, group: usize, row: usize) -> (S::I, S::F) {
        (s.bits(s.load(&self.scales[group][row..])), s.load(&self.shifts[group % 8][row..]))
    }

    #[inline(always)]
    pub fn cell_scales<S: Simd, F: Format>(&self, s: S, row: usize) -> CellScales<S> {
        let mut minimums = [s.splat_i(0); 8];
        for pair in 0..F::GROUPS / 2 {
            minimums[pair] = s.bits(s.load(&self.minimums[pair][row..]));
        }
        CellScales { scale: s.load(&self.cell_scale[row..]), shift: s.load(&self.cell_shift[row..]), minimums }
    }
}

/// Parks groups in one vector's columns of a panel.
struct Parker<'a, S: Simd, F> {
    s: S,
    panel: &'a mut Panel,
    row: usize,
    first_group: usize,
    block_scale: S::F,
    format: PhantomData<F>,
}

impl<S: Simd, F: Format> Sink<S> for Parker<'_, S, F> {
    #[inline(always)]
    fn group(&mut self, index: usize, scale: GroupScale<S>, word: impl Fn(usize) -> S::I) {
        let Self { s, row, .. } = *self;
        let group = (self.first_group + index) % cell_groups::<F>();
        unroll!(i < (F::WORDS) <= 16, {
            s.store(s.float_from_bits(word(i)), &mut self.panel.words[group * F::WORDS + i][row..]);
        });
        if has_group_scales::<F>() {
            s.store(s.float_from_bits(s.widen_scale(scale, F::SIGNED_SCALES)), &mut self.panel.scales[group][row..]);
        } else if const { F::FORM.is_integer() } {
            s.store(F::group_scale(s, self.block_scale, scale), &mut self.panel.scales[group][row..]);
        }
    }
}

/// Unpacks one cell of a band into the panel's columns from `row` on.
#[inline(always)]
fn park<S: Simd, F: Format>(s: S, weights: &[u8], panel: &mut Panel, row: usize) {
    let row = row.min(TILE_ROWS - S::LANES);
    for (block, bytes) in weights.chunks_exact(S::LANES * F::BYTES).enumerate() {
        let block_weights = Packed { s, bytes };
        let first_group = block * F::GROUPS;
        let block_scale = F::scales(s, block_weights).scale;
        F::unpack(
            s,
            block_weights,
            &mut Parker::<S, F> { s, panel, row, first_group, block_scale, format: PhantomData },
        );
        let CellScales { scale, shift, minimums } = CellScales::new(s, F::scales(s, block_weights));
        if const { has_group_scales::<F>() } {
            s.store(scale, &mut panel.cell_scale[row..]);
            if F::SHIFTED {
                s.store(shift, &mut panel.cell_shift[row..]);
                for pair in 0..F::GROUPS / 2 {
                    s.store(s.float_from_bits(minimums[pair]), &mut panel.minimums[pair][row..]);
                }
            }
        } else if F::SHIFTED {
            s.store(shift, &mut panel.shifts[block][row..]);
        }
    }
}

/// What multiplies a panel: the vectors themselves, or a unit for matrices.
pub(super) trait Unit<S: Simd> {
    /// The most tokens in a step.
    const TOKENS: usize;

    /// Readies a panel that has just been parked.
    #[inline(always)]
    fn arrange<F: Format>(&mut self, _: S, _: &mut Panel, _rows: usize) {}

    /// Adds to `out`. Columns of the panel past its rows hold leftovers; so, afterwards, may those of `out`.
    fn multiply<F: Format>(&mut self, s: S, step: &Step, out: &mut [TileRow]);
}

const MOST_STEP_TOKENS: usize = 32;

/// Adds the tile's products to `out`. `room` holds a packed cell of a band.
#[inline(always)]
pub(super) fn multiply<S: Simd, F: Format, U: Unit<S>>(
    s: S,
    mut unit: U,
    job: &Job,
    panel: &mut Panel,
    room: &mut [u8],
    out: &mut [TileRow],
) {
    let Job { rows, row_bytes, .. } = *job;
    let mut starts = [0; TILE_TOKENS + 2 * MOST_STEP_TOKENS];
    for token in 0..out.len() {
        starts[token] = job.token_start(token);
    }
    // The next tile is fetched a little at every step, so that memory and arithmetic overlap.
    let steps = row_bytes.div_ceil(cell_bytes::<F>()) * (rows / S::LANES + out.len().div_ceil(U::TOKENS));
    let mut ahead = Fetcher::new(job.next, steps);
    for (cell, start) in (0..row_bytes).step_by(cell_bytes::<F>()).enumerate() {
        let bytes = start..row_bytes.min(start + cell_bytes::<F>());
        for row in (0..rows).step_by(S::LANES) {
            ahead.step();
            park::<S, F>(s, packed_stretch::<S, F>(s, job, row, bytes.clone(), None, room), panel, row);
        }
        unit.arrange::<F>(s, panel, rows);
        let groups = if has_group_scales::<F>() { F::GROUPS } else { bytes.len().div_ceil(F::BYTES) * F::GROUPS };
        let cells = &job.cells[cell * cell_stride(F::FORM)..];
        for (step, out) in out.chunks_mut(U::TOKENS).enumerate() {
            let starts = &starts[step * U::TOKENS..][..2 * U::TOKENS];
            for start in &starts[U::TOKENS..] {
                for word in (0..cell_stride(F::FORM)).step_by(16) {
                    prefetch::near(cells.as_ptr().wrapping_add(start + word).cast());
                }
            }
            ahead.step();
            unit.multiply::<F>(s, &Step { panel, groups, rows, cells, starts, factor: job.factor::<F>(cell) }, out);
        }
    }
}

/// A panel times one cell of a few tokens.
pub(super) struct Step<'a> {
    pub panel: &'a Panel,
    pub groups: usize,
    pub rows: usize,
    cells: &'a [f32],
    starts: &'a [usize],
    pub factor: f32,
}

/// The vectors, with the sums of `T` tokens in registers.
pub(super) struct Vectors<const T: usize>;

impl<S: Simd, const T: usize> Unit<S> for Vectors<T> {
    const TOKENS: usize = T;

    #[inline(always)]
    fn multiply<F: Format>(&mut self, s: S, step: &Step, out: &mut [TileRow]) {
        if const { S::TILE_VECTORS == 4 } {
            step.for_tokens::<S, F, 4, T>(s, out)
        } else {
            step.for_tokens::<S, F, 2, T>(s, out)
        }
    }
}

impl<'a> Step<'a> {
    #[inline(always)]
    pub fn cell<F: Format>(&self, token: usize) -> &'a [f32] {
        &self.cells[self.starts[token]..][..cell_stride(F::FORM)]
    }

    #[inline(always)]
    fn for_tokens<S: Simd, F: Format, const V: usize, const T: usize>(&self, s: S, out: &mut [TileRow]) {
        if out.len() == T {
            return self.run::<S, F, V, T>(s, out);
        }
        for (first, out) in (0..).step_by(2).zip(out.chunks_mut(2)) {
            let rest = Self { starts: &self.starts[first..], ..*self };
            if out.len() == 2 { rest.run::<S, F, V, 2>(s, out) } else { rest.run::<S, F, V, 1>(s, out) }
        }
    }

    #[inline(always)]
    fn run<S: Simd, F: Format, const V: usize, const T: usize>(&self, s: S, out: &mut [TileRow]) {
        let panel = self.panel;
        let mut cells = [self.cells; T];
        unroll!(t < T <= 8, {
            cells[t] = self.cell::<F>(t);
        });
        for block in 0..(TILE_ROWS / (V * S::LANES)).min(self.rows.div_ceil(V * S::LANES)) {
            let row = block * V * S::LANES;
            let mut totals = [[s.splat_i(0); V]; T];
            for group in 0..self.groups.min(cell_groups::<F>()) {
                add_group::<S, F, V, T>(
                    s,
                    &mut totals,
                    &cells,
                    group,
                    #[inline(always)]
                    |i, v| s.bits(s.load(&panel.words[group * F::WORDS + i][row + v * S::LANES..])),
                    #[inline(always)]
                    |v| panel.scale_and_shift(s, group, row + v * S::LANES),
                );
            }
            unroll!(v < V, {
                let at = row + v * S::LANES;
                let scales = panel.cell_scales::<S, F>(s, at);
                unroll!(t < T <= 8, {
                    let out = &mut out[t][at..];
                    s.store(add_cell::<S, F>(s, s.load(out), totals[t][v], &scales, cells[t], self.factor), out);
                });
            });
        }
    }
}
