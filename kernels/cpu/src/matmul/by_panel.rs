//! Many tokens: each cell of the tile is unpacked into a panel once, and the tokens pass over it.

use super::groups::{Positioned, add_cell, add_group, cell_bytes, fits_about_zero, unpack_cell, zero_points};
use super::{Job, Panel, TILE_ROWS, TILE_TOKENS, TileRow};
use crate::input::{CELL_WORDS, cell_stride};
use crate::prefetch::{self, Fetcher};
use crate::simd::Simd;
use std::marker::PhantomData;
use tare_quant::{Format, Sink};

/// Parks groups in one vector's columns of a panel.
struct Parker<'a, S, F> {
    s: S,
    panel: &'a mut Panel,
    row: usize,
    first: usize,
    format: PhantomData<F>,
}

impl<S: Simd, F: Format> Sink<S> for Parker<'_, S, F> {
    #[inline(always)]
    fn group(&mut self, index: usize, words: &[S::I], scale: S::F, shift: S::F) {
        let (s, group) = (self.s, (self.first + index) % (CELL_WORDS / F::WORDS));
        let row = self.row.min(TILE_ROWS - S::LANES);
        for i in 0..F::WORDS {
            s.store(s.float_from_bits(words[i]), &mut self.panel.words[group * F::WORDS + i][row..]);
        }
        if F::FORM.is_integer() {
            s.store(scale, &mut self.panel.scales[group][row..]);
        }
        if F::SHIFTED {
            s.store(shift, &mut self.panel.shifts[group][row..]);
        }
    }
}

impl<S: Simd, F: Format> Positioned<S> for Parker<'_, S, F> {
    #[inline(always)]
    fn start_at(&mut self, group: usize) {
        self.first = group;
    }
}

/// Tokens in a tile of accumulators.
const SIDE_BY_SIDE: usize = 3;

#[inline(always)]
pub(super) fn multiply<S: Simd, F: Format>(s: S, job: Job, rows: usize, panel: &mut Panel, out: &mut [TileRow]) {
    out.as_flattened_mut().fill(0.0);
    let (stride, row_words) = (job.tile.row_bytes(), job.inputs.layout.row_words());
    let cells = job.inputs.cells(F::FORM, job.tile.columns);
    let mut starts = [0; TILE_TOKENS + 2 * SIDE_BY_SIDE];
    for token in 0..out.len() {
        starts[token] = job.tokens.row(token) * row_words;
    }
    // The next tile is fetched a little at every step, so that memory and arithmetic overlap.
    let steps = stride.div_ceil(cell_bytes::<F>()) * (rows / S::LANES + out.len().div_ceil(SIDE_BY_SIDE));
    let mut ahead = Fetcher::new(job.next, steps);
    for (cell, at) in (0..stride).step_by(cell_bytes::<F>()).enumerate() {
        let mut groups = 0;
        for row in (0..rows).step_by(S::LANES) {
            ahead.step();
            let mut sink = Parker::<S, F> { s, panel, row, first: 0, format: PhantomData };
            groups = unpack_cell::<S, F, _>(s, &job.tile.bytes[row * stride..], stride, at, &mut sink);
        }
        let cells = &cells[cell * cell_stride(F::FORM)..];
        for (step, out) in out.chunks_mut(SIDE_BY_SIDE).enumerate() {
            let starts = &starts[step * SIDE_BY_SIDE..][..2 * SIDE_BY_SIDE];
            for start in &starts[SIDE_BY_SIDE..] {
                for word in (0..cell_stride(F::FORM)).step_by(16) {
                    prefetch::near(cells.as_ptr().wrapping_add(start + word).cast());
                }
            }
            ahead.step();
            let step = Step { panel, groups, rows, cells, starts, factor: job.factor::<F>(cell) };
            if const { S::TILE_VECTORS == 4 } {
                step.for_tokens::<S, F, 4>(s, out)
            } else {
                step.for_tokens::<S, F, 2>(s, out)
            }
        }
    }
}

/// A panel times one cell of a few tokens.
struct Step<'a> {
    panel: &'a Panel,
    groups: usize,
    rows: usize,
    cells: &'a [f32],
    starts: &'a [usize],
    factor: f32,
}

impl Step<'_> {
    #[inline(always)]
    fn for_tokens<S: Simd, F: Format, const V: usize>(&self, s: S, out: &mut [TileRow]) {
        match out.len() {
            3 => self.run::<S, F, V, 3>(s, out),
            2 => self.run::<S, F, V, 2>(s, out),
            _ => self.run::<S, F, V, 1>(s, out),
        }
    }

    /// Columns of the panel past `rows` hold leftovers; so, afterwards, do those of `out`.
    #[inline(always)]
    fn run<S: Simd, F: Format, const V: usize, const T: usize>(&self, s: S, out: &mut [TileRow]) {
        let panel = self.panel;
        let mut cells = [self.cells; T];
        let mut points = [[0.0; 16]; T];
        each!(t < T, {
            cells[t] = &self.cells[self.starts[t]..][..cell_stride(F::FORM)];
            if const { fits_about_zero::<S, F>() } {
                points[t] = zero_points::<S, F>(s, cells[t]);
            }
        });
        for block in 0..(TILE_ROWS / (V * S::LANES)).min(self.rows.div_ceil(V * S::LANES)) {
            let row = block * V * S::LANES;
            let mut totals = [[s.zero(); V]; T];
            for group in 0..self.groups.min(CELL_WORDS / F::WORDS) {
                add_group::<S, F, V, T>(
                    s,
                    &mut totals,
                    &cells,
                    fits_about_zero::<S, F>().then_some(&points),
                    group,
                    #[inline(always)]
                    |i, v| s.bits(s.load(&panel.words[group * F::WORDS + i][row + v * S::LANES..])),
                    #[inline(always)]
                    |v| {
                        let at = row + v * S::LANES;
                        (s.load(&panel.scales[group][at..]), s.load(&panel.shifts[group][at..]))
                    },
                );
            }
            each!(t < T, {
                each!(v < V, {
                    let out = &mut out[t][row + v * S::LANES..];
                    s.store(add_cell::<S, F>(s, s.load(out), totals[t][v], cells[t], self.factor), out);
                });
            });
        }
    }
}
