//! Products of stored weights and prepared inputs, a tile of rows at a time. The number of tokens chooses the way.

mod along_row;
mod by_panel;
mod direct;
mod groups;

use crate::input::{CELL_WORDS, Inputs, cell_values};
use crate::simd::{Scalar, Simd};
use crate::{ALIGNMENT_WORDS, Isa, aligned};
use bytemuck::{Pod, Zeroable};
use std::ops::Range;
use tare_quant::{BlockScales, BlockType, Form, Format, Visitor};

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
        if const { matches!(F::FORM, Form::F32) } {
            run::<_, F>(self.s.for_floats(), self.job, self.panel, self.out);
        } else {
            run::<_, F>(self.s, self.job, self.panel, self.out);
        }
    }
}

fn run<S: Simd, F: Format>(s: S, job: Job, panel: &mut Panel, out: &mut [TileRow]) {
    let stride = job.tile.row_bytes();
    let rows = job.tile.bytes.len() / stride;
    let whole = rows - rows % S::LANES;
    match out {
        [out] if const { !F::FORM.is_integer() && !F::SCALED_APART } && along_row::suits::<S, F>(stride) => {
            compiled!(s, along_row::multiply::<S, F>(s, job, whole, &mut panel.along_row, out))
        }
        [_] => one_token::<S, F>(s, job, 0, 0..whole, out),
        [_, _] if const { direct::beats_panel::<S, F>(2) } => {
            compiled!(s, direct::multiply::<S, F, 2>(s, job, 0, 0..whole, out))
        }
        [_, _, _] | [_, _, _, _] if const { direct::beats_panel::<S, F>(4) } => {
            compiled!(s, direct::multiply::<S, F, 4>(s, job, 0, 0..whole, out))
        }
        _ => compiled!(s, by_panel::multiply::<S, F>(s, job, whole, panel, out)),
    }
    if whole < rows {
        for (token, out) in out.chunks_mut(1).enumerate() {
            one_token::<Scalar, F>(Scalar, job, token, whole..rows, out);
        }
    }
}

/// A function of its own, so that every instruction set shares the scalar one for its last rows.
fn one_token<S: Simd, F: Format>(s: S, job: Job, token: usize, rows: Range<usize>, out: &mut [TileRow]) {
    compiled!(s, direct::multiply::<S, F, 1>(s, job, token, rows, out));
}
