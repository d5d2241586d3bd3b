//! Products of stored weights and prepared inputs, a tile of rows at a time.

mod along_row;

use crate::input::{CELL_WORDS, Form, Inputs, NEGATED_SUMS, SCALES, TOTALS, cell_stride, cell_values};
use crate::prefetch::{self, Fetcher, Streams};
use crate::simd::{Lanes, MAX_LANES, Scalar, Simd};
use crate::{ALIGNMENT_WORDS, Isa, aligned};
use bytemuck::{Pod, Zeroable};
use std::marker::PhantomData;
use tare_quant::{Block, BlockScales, BlockType, Format, Sink, Visitor};

/// Rows in a tile: the unit of work that threads share out.
pub const TILE_ROWS: usize = 64;
/// The most tokens that one call takes, which keeps their inputs and results in the second-level cache.
pub const TILE_TOKENS: usize = 256;

/// One token's results for a tile of rows.
pub type TileRow = [f32; TILE_ROWS];

/// Whole rows of a weight matrix, as stored.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub kind: BlockType,
    pub columns: usize,
    pub bytes: &'a [u8],
    /// For FP8. A tile must not reach across two of their squares.
    pub scales: Option<BlockScales<'a>>,
}

impl<'a> Matrix<'a> {
    pub fn new(kind: BlockType, columns: usize, bytes: &'a [u8]) -> Self {
        Self { kind, columns, bytes, scales: None }
    }

    fn row_bytes(&self) -> usize {
        self.kind.bytes(self.columns)
    }

    /// Up to `count` rows from `first` on: fewer at the end of the matrix, and none past it.
    pub fn rows(self, first: usize, count: usize) -> Self {
        let rest = self.bytes.get(first * self.row_bytes()..).unwrap_or(&[]);
        let scales = self.scales.map(|scales| BlockScales { first_row: scales.first_row + first, ..scales });
        Self { bytes: &rest[..rest.len().min(count * self.row_bytes())], scales, ..self }
    }
}

/// Which rows of the inputs to multiply.
#[derive(Clone, Copy)]
pub enum Tokens<'a> {
    Run { first: usize, count: usize },
    Listed(&'a [u32]),
}

impl Tokens<'_> {
    fn count(&self) -> usize {
        match self {
            Self::Run { count, .. } => *count,
            Self::Listed(list) => list.len(),
        }
    }

    fn row(&self, index: usize) -> usize {
        match self {
            Self::Run { first, .. } => first + index,
            Self::Listed(list) => list[index] as usize,
        }
    }
}

/// One cell's worth of a tile, unpacked: `[word][row]`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Panel {
    words: [TileRow; CELL_WORDS],
    scales: [TileRow; 16],
    shifts: [TileRow; 16],
    /// For one token, in place of the above.
    along_row: along_row::Tables,
}

/// Words of scratch that [`carve`] needs.
pub const SCRATCH_WORDS: usize = size_of::<Panel>() / 4 + 2 * TILE_TOKENS * TILE_ROWS + ALIGNMENT_WORDS;

/// Cuts a thread's scratch into a panel and two tiles of results.
pub fn carve(scratch: &mut [f32]) -> (&mut Panel, [&mut [TileRow]; 2]) {
    let (panel, tiles) = aligned(scratch).split_at_mut(size_of::<Panel>() / 4);
    let (first, second) = tiles.as_chunks_mut().0.split_at_mut(TILE_TOKENS);
    (&mut bytemuck::cast_slice_mut(panel)[0], [first, second])
}

/// Sets `out[t][r]` to the product of row `r` of `tile` and the `t`th token.
/// `next` is the weights that the thread is likely to read next; they are fetched meanwhile.
pub fn multiply(
    isa: Isa,
    tile: Matrix,
    next: &[u8],
    inputs: &Inputs,
    tokens: Tokens,
    panel: &mut Panel,
    out: &mut [TileRow],
) {
    let out = &mut out[..tokens.count()];
    assert!(out.len() <= TILE_TOKENS && tile.bytes.len() <= TILE_ROWS * tile.row_bytes());
    let job = Job { tile, next, inputs, tokens };
    if let Some(scales) = tile.scales {
        assert!(scales.first_row % BlockScales::SIDE + tile.bytes.len() / tile.row_bytes() <= BlockScales::SIDE);
    }
    #[cfg(target_arch = "x86_64")]
    if let (crate::isa::Proof::Avx512Bf16(s), BlockType::BF16) = (isa.0, tile.kind) {
        return Run { s, job, panel, out }.visit::<tare_quant::Bf16Pairs>();
    }
    let done = with_simd!(isa, |s| tile.kind.visit(Run { s: s.without_bf16(), job, panel, out }));
    assert!(done.is_some(), "{} has no kernel", tile.kind);
}

#[derive(Clone, Copy)]
struct Job<'a> {
    tile: Matrix<'a>,
    next: &'a [u8],
    inputs: &'a Inputs<'a>,
    tokens: Tokens<'a>,
}

impl Job<'_> {
    /// The input from a token's first cell on.
    #[inline(always)]
    fn cells<F: Format>(&self, token: usize) -> &[f32] {
        &self.inputs.cells(F::FORM, self.tile.columns)[self.tokens.row(token) * self.inputs.layout.row_words()..]
    }

    /// The tile's scale at a cell, for a format that keeps its scales apart.
    #[inline(always)]
    fn factor<F: Format>(&self, cell: usize) -> f32 {
        match self.tile.scales {
            Some(scales) if F::SCALED_APART => scales.at(0, cell * cell_values(F::FORM)),
            _ => 1.0,
        }
    }

    /// The address of a byte of the tile, or past its end, of what is read next.
    #[inline(always)]
    fn address(&self, offset: usize) -> *const u8 {
        match offset.checked_sub(self.tile.bytes.len()) {
            Some(past) if !self.next.is_empty() => self.next.as_ptr().wrapping_add(past),
            _ => self.tile.bytes.as_ptr().wrapping_add(offset),
        }
    }
}

struct Run<'a, S> {
    s: S,
    job: Job<'a>,
    panel: &'a mut Panel,
    out: &'a mut [TileRow],
}

impl<S: Simd> Visitor for Run<'_, S> {
    type Output = ();

    fn visit<F: Format>(self) {
        run::<S, F>(self.s, self.job, self.panel, self.out);
    }
}

fn run<S: Simd, F: Format>(s: S, job: Job, panel: &mut Panel, out: &mut [TileRow]) {
    let stride = job.tile.row_bytes();
    let rows = job.tile.bytes.len() / stride;
    let whole = rows - rows % S::LANES;
    if let [out] = out {
        if const { !F::FORM.is_integer() && !F::SCALED_APART } && along_row::suits::<S, F>(stride) {
            compiled!(s, along_row::multiply::<S, F>(s, job, whole, &mut panel.along_row, out));
        } else {
            compiled!(s, one_token::<S, F>(s, job, 0, 0..whole, out));
        }
    } else {
        out.as_flattened_mut().fill(0.0);
        compiled!(s, many_tokens::<S, F>(s, job, whole, panel, out));
    }
    if whole < rows {
        for (token, out) in out.iter_mut().enumerate() {
            compiled!(Scalar, one_token::<Scalar, F>(Scalar, job, token, whole..rows, out));
        }
    }
}

/// Bytes of a row that one cell of input multiplies.
const fn cell_bytes<F: Format>() -> usize {
    CELL_WORDS / F::WORDS / F::GROUPS * F::BYTES
}

/// Unpacks the bytes of each row that go with one cell, and returns how many groups they hold.
#[inline(always)]
fn unpack_cell<S: Simd, F: Format, K: Positioned<S>>(
    s: S,
    rows: &[u8],
    stride: usize,
    at: usize,
    sink: &mut K,
) -> usize {
    let length = cell_bytes::<F>().min(stride - at);
    let lanes = Lanes::new(s, &rows[at..], stride, length);
    let blocks = if cell_bytes::<F>() == F::BYTES { 1 } else { length / F::BYTES };
    for block in 0..blocks {
        sink.start_at(block * F::GROUPS);
        F::unpack(s, lanes.part(block * F::BYTES, F::BYTES), sink);
    }
    // Only rows of plain floats can end inside a block.
    let rest = length - blocks * F::BYTES;
    if F::FORM.is_integer() || rest == 0 {
        return blocks * F::GROUPS;
    }
    let mut padded = [[0; 64]; MAX_LANES];
    for lane in 0..S::LANES {
        padded[lane][..rest].copy_from_slice(&rows[lane * stride + at + length - rest..][..rest]);
    }
    sink.start_at(blocks);
    F::unpack(s, Lanes::new(s, padded.as_flattened(), 64, F::BYTES), sink);
    blocks + 1
}

/// A sink that is told where in the cell the next block starts.
trait Positioned<S: Simd>: Sink<S> {
    fn start_at(&mut self, group: usize);
}

/// Adds a word's products to a sum of floats, which travels as its bits.
#[inline(always)]
fn float_step<S: Simd, F: Format>(s: S, sum: S::I, weight: S::I, input: S::F) -> S::I {
    s.bits(match F::FORM {
        Form::Bf16 => s.dot_bf16(s.float_from_bits(sum), weight, s.bits(input)),
        _ => s.mul_add(s.float_from_bits(weight), input, s.float_from_bits(sum)),
    })
}

/// Minus the sum of the input bytes that a group multiplies.
#[inline(always)]
fn negated_sum<S: Simd, F: Format>(s: S, cell: &[f32], group: usize) -> S::I {
    if matches!(F::FORM, Form::Int8By256) && F::WORDS == 8 {
        s.add_i(s.bits(s.splat(cell[NEGATED_SUMS + 2 * group])), s.bits(s.splat(cell[NEGATED_SUMS + 2 * group + 1])))
    } else {
        s.bits(s.splat(cell[NEGATED_SUMS + group]))
    }
}

/// For each group of a cell, minus its products with the weights' zero, in the 16-bit halves that a narrow run has.
type ZeroPoints = [f32; 16];

/// Whether a group's narrow run fits in 16 bits only once the weights' zero is taken off: 4 × 2 × 32 × 127 does. The
/// sums wrap on the way and end right, so the run is widened once.
const fn fits_about_zero<S: Simd, F: Format>() -> bool {
    S::NARROW_DOT && F::BITS == 6 && F::ZERO == 32 && F::WORDS == 4
}

#[inline(always)]
fn zero_points<S: Simd, F: Format>(s: S, cell: &[f32]) -> ZeroPoints {
    let (zero, ones) = (s.splat_i(F::ZERO as u32 * 0x0101_0101), s.splat_i(u32::MAX));
    let mut points = [0.0; 16];
    for group in (0..16).step_by(S::LANES) {
        // In each half, −x is the complement of x − 1.
        let mut run = ones;
        for word in Lanes::new(s, bytemuck::cast_slice(&cell[4 * group..]), 16, 16).words4(0) {
            run = s.dot(NARROW_BITS, run, zero, word);
        }
        s.store(s.float_from_bits(s.xor(run, ones)), &mut points[group..]);
    }
    points
}

/// The width of weights for which [`Simd::dot`] keeps a narrow run in 16 bits.
const NARROW_BITS: u32 = 4;

/// Adds one group's products to the totals of `V` vectors of rows for `T` tokens.
#[inline(always)]
fn add_group<S: Simd, F: Format, const V: usize, const T: usize>(
    s: S,
    totals: &mut [[S::F; V]; T],
    cells: &[&[f32]; T],
    zero_points: Option<&[ZeroPoints; T]>,
    group: usize,
    word: impl Fn(usize, usize) -> S::I,
    scale_and_shift: impl Fn(usize) -> (S::F, S::F),
) {
    let group = group % (CELL_WORDS / F::WORDS);
    let zero = if F::BITS == 8 { S::SIGNED_BIAS } else { F::ZERO };
    let mut starts = [s.splat_i(0); T];
    let mut runs = [[s.splat_i(0); V]; T];
    let bits = if zero_points.is_some() { NARROW_BITS } else { F::BITS };
    if let Some(zero_points) = zero_points {
        for t in 0..T {
            runs[t] = [s.bits(s.splat(zero_points[t][group])); V];
        }
    } else if F::FORM.is_integer() {
        for t in 0..T {
            if zero != 0 {
                starts[t] = s.shl(negated_sum::<S, F>(s, cells[t], group), zero.ilog2() as usize);
            }
            runs[t] = [s.dot_open(bits, starts[t]); V];
        }
    }
    let twice = S::NARROW_DOT && matches!(bits, 5 | 6);
    for step in 0..F::WORDS >> usize::from(twice) {
        let i = step << usize::from(twice);
        let last = i + usize::from(twice);
        let mut weights = [[s.splat_i(0); 2]; V];
        for v in 0..V {
            weights[v] = [word(i, v), word(last, v)];
        }
        for t in 0..T {
            let (input, second) = (s.splat(cells[t][group * F::WORDS + i]), s.splat(cells[t][group * F::WORDS + last]));
            for v in 0..V {
                let (run, weight) = (runs[t][v], weights[v][0]);
                runs[t][v] = match F::FORM {
                    Form::F32 | Form::Bf16 => float_step::<S, F>(s, run, weight, input),
                    _ if twice => s.dot_twice(bits, run, weights[v], [s.bits(input), s.bits(second)]),
                    _ => s.dot(bits, run, weight, s.bits(input)),
                };
                if S::NARROW_DOT && F::FORM.is_integer() && V > 1 {
                    runs[t][v] = s.pin(runs[t][v]);
                }
            }
        }
    }
    for v in 0..V {
        let (scale, shift) = scale_and_shift(v);
        for t in 0..T {
            let total = &mut totals[t][v];
            if !F::FORM.is_integer() {
                *total = s.add(*total, s.float_from_bits(runs[t][v]));
                continue;
            }
            let narrow = matches!(F::FORM, Form::Int8By32);
            let scale = if narrow { s.mul(scale, s.splat(cells[t][SCALES + group])) } else { scale };
            *total = s.mul_add(s.to_float(s.dot_close(bits, runs[t][v], starts[t])), scale, *total);
            if F::SHIFTED && F::WORDS == 4 {
                *total = s.sub(*total, s.mul(shift, s.to_float(negated_sum::<S, F>(s, cells[t], group))));
            } else if F::SHIFTED {
                *total = s.mul_add(shift, s.splat(cells[t][TOTALS + group]), *total);
            }
        }
    }
}

/// `out` plus a cell's total. `factor` is from [`Job::factor`].
#[inline(always)]
fn add_cell<S: Simd, F: Format>(s: S, out: S::F, total: S::F, cell: &[f32], factor: f32) -> S::F {
    match F::FORM {
        Form::Int8By256 => s.mul_add(total, s.splat(cell[SCALES]), out),
        _ if F::SCALED_APART => s.mul_add(total, s.splat(factor), out),
        _ => s.add(out, total),
    }
}

/// Multiplies groups as they are unpacked.
struct Multiplier<'a, S: Simd, F> {
    s: S,
    cell: &'a [f32],
    first: usize,
    total: [[S::F; 1]; 1],
    /// The next cell of each row, and this cell's share of the next window. Each group asks for as much as it uses up.
    near: Streams,
    far: Streams,
    format: PhantomData<F>,
}

impl<S: Simd, F: Format> Sink<S> for Multiplier<'_, S, F> {
    #[inline(always)]
    fn group(&mut self, index: usize, words: &[S::I], scale: S::F, shift: S::F) {
        let (groups, streams) = (CELL_WORDS / F::WORDS, far_streams::<S, F>());
        let (group, bytes) = ((self.first + index) % groups, S::LANES * cell_bytes::<F>() / groups);
        self.far.lines(group % streams, group / streams * bytes, bytes).for_each(prefetch::far);
        for turn in 0..S::LANES.div_ceil(groups) {
            let lane = group * S::LANES.div_ceil(groups) + turn;
            if lane < S::LANES {
                self.near.lines(lane, 0, cell_bytes::<F>()).for_each(prefetch::near);
            }
        }
        add_group::<S, F, 1, 1>(
            self.s,
            &mut self.total,
            &[self.cell],
            None,
            self.first + index,
            #[inline(always)]
            |i, _| words[i],
            #[inline(always)]
            |_| (scale, shift),
        );
        let s = self.s;
        self.total[0][0] = s.float_from_bits(s.pin(s.bits(self.total[0][0])));
    }
}

impl<S: Simd, F: Format> Positioned<S> for Multiplier<'_, S, F> {
    #[inline(always)]
    fn start_at(&mut self, group: usize) {
        self.first = group;
    }
}

/// Streams that a window is fetched in: no more than the groups of a cell, which each ask for one. Plain AVX2
/// multiplies bytes more slowly than one stream arrives, and on Zen 3 it loses a tenth to eight.
const fn far_streams<S: Simd, F: Format>() -> usize {
    match CELL_WORDS / F::WORDS {
        _ if S::NARROW_DOT && S::LANES == 8 && F::FORM.is_integer() => 1,
        groups @ ..8 => groups,
        _ => 8,
    }
}

/// A window is the fewest rows, a power of two, that hold this much, or else the tile.
const WINDOW_BYTES: usize = 64 << 10;

/// While one window of rows is multiplied, the next is fetched.
#[inline(always)]
fn one_token<S: Simd, F: Format>(s: S, job: Job, token: usize, rows: std::ops::Range<usize>, out: &mut TileRow) {
    let (stride, streams) = (job.tile.row_bytes(), far_streams::<S, F>());
    let cells = job.cells::<F>(token);
    let window_rows = WINDOW_BYTES.div_ceil(stride).next_power_of_two().max(S::LANES);
    for row in rows.clone().step_by(S::LANES) {
        let (bytes, mut sum) = (&job.tile.bytes[row * stride..], s.zero());
        let first_row = row & !(window_rows - 1);
        let end_row = rows.end.min(first_row + window_rows);
        let (window, stream_bytes) = (job.address(end_row * stride), (end_row - first_row) * stride / streams);
        for (at, cell) in (0..stride).step_by(cell_bytes::<F>()).zip(cells.chunks_exact(cell_stride(F::FORM))) {
            let (done, next) = ((row - first_row) * stride + S::LANES * at, at + cell_bytes::<F>());
            let far = Streams { first: window.wrapping_add(done / streams), stride: stream_bytes };
            let next = if next < stride { row * stride + next } else { (row + S::LANES) * stride };
            let near = Streams { first: job.address(next), stride };
            let mut sink =
                Multiplier::<S, F> { s, cell, first: 0, total: [[s.zero()]], near, far, format: PhantomData };
            unpack_cell::<S, F, _>(s, bytes, stride, at, &mut sink);
            sum = add_cell::<S, F>(s, sum, sink.total[0][0], cell, job.factor::<F>(at / cell_bytes::<F>()));
        }
        s.store(sum, &mut out[row..]);
    }
}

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
fn many_tokens<S: Simd, F: Format>(s: S, job: Job, rows: usize, panel: &mut Panel, out: &mut [TileRow]) {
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
        for t in 0..T {
            cells[t] = &self.cells[self.starts[t]..][..cell_stride(F::FORM)];
            if fits_about_zero::<S, F>() {
                points[t] = zero_points::<S, F>(s, cells[t]);
            }
        }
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
            for t in 0..T {
                for v in 0..V {
                    let out = &mut out[t][row + v * S::LANES..];
                    s.store(add_cell::<S, F>(s, s.load(out), totals[t][v], cells[t], self.factor), out);
                }
            }
        }
    }
}
