//! What a product is made of: a tile of weights, and the tokens that multiply it.

use crate::input::cell_values;
use crate::simd::Simd;
use tare_quant::{BlockScales, BlockType, Format};

/// Rows in a tile: the unit of work that threads share out.
pub const TILE_ROWS: usize = 64;
/// The most tokens that one call takes, which keeps their inputs and results in the second-level cache.
pub const TILE_TOKENS: usize = 256;

/// One token's results for a tile of rows.
pub type TileRow = [f32; TILE_ROWS];

/// Whole rows of a weight matrix.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub kind: BlockType,
    pub columns: usize,
    pub bytes: &'a [u8],
    /// Whether [`super::pack`] has arranged the bytes, for the instruction set that is to multiply them.
    pub is_packed: bool,
    /// For FP8 and NVFP4. A tile must not reach across two of their squares.
    pub scales: Option<BlockScales<'a>>,
}

impl<'a> Matrix<'a> {
    /// As a file has it.
    pub fn new(kind: BlockType, columns: usize, bytes: &'a [u8]) -> Self {
        Self { kind, columns, bytes, is_packed: false, scales: None }
    }

    #[inline]
    pub(super) fn row_bytes(&self) -> usize {
        self.kind.bytes(self.columns)
    }

    /// Up to `count` rows from `first` on: fewer at the end of the matrix, and none past it. Cut one that is packed only
    /// at multiples of sixteen.
    #[inline]
    pub fn rows(self, first: usize, count: usize) -> Self {
        let row_bytes = self.row_bytes();
        let rest = self.bytes.get(first * row_bytes..).unwrap_or(&[]);
        let scales = self.scales.map(|scales| BlockScales { first_row: scales.first_row + first, ..scales });
        Self { bytes: &rest[..rest.len().min(count * row_bytes)], scales, ..self }
    }
}

/// Which rows of the inputs to multiply.
#[derive(Clone, Copy)]
pub enum Tokens<'a> {
    Run { first: usize, count: usize },
    Listed(&'a [u32]),
}

impl Tokens<'_> {
    pub(super) fn count(&self) -> usize {
        match self {
            Self::Run { count, .. } => *count,
            Self::Listed(list) => list.len(),
        }
    }

    #[inline(always)]
    fn row(&self, index: usize) -> usize {
        match self {
            Self::Run { first, .. } => first + index,
            Self::Listed(list) => list[index] as usize,
        }
    }
}

pub(super) struct Job<'a> {
    pub tile: Matrix<'a>,
    pub row_bytes: usize,
    pub rows: usize,
    /// What the thread is likely to read after the tile.
    pub next: &'a [u8],
    /// The inputs, from the first token's first cell in the weights' form.
    pub cells: &'a [f32],
    pub token_words: usize,
    pub tokens: Tokens<'a>,
}

impl<'a> Job<'a> {
    /// Where a token's first cell is among the cells.
    #[inline(always)]
    pub fn token_start(&self, token: usize) -> usize {
        self.tokens.row(token) * self.token_words
    }

    /// The tile's scale at a cell, for a format that keeps its scales apart.
    #[inline(always)]
    pub fn factor<F: Format>(&self, cell: usize) -> f32 {
        match self.tile.scales {
            Some(scales) if F::SCALED_APART => scales.at(0, cell * cell_values(F::FORM)),
            _ => 1.0,
        }
    }

    /// The address of a byte of the tile, or past its end, of what is read next.
    #[inline(always)]
    pub fn address(&self, offset: usize) -> *const u8 {
        match offset.checked_sub(self.tile.bytes.len()) {
            Some(past) if !self.next.is_empty() => self.next.as_ptr().wrapping_add(past),
            _ => self.tile.bytes.as_ptr().wrapping_add(offset),
        }
    }

    /// Whether the band from `row` on needs no packing.
    #[inline(always)]
    pub fn is_packed<S: Simd>(&self, row: usize) -> bool {
        self.tile.is_packed && row + S::LANES <= self.rows
    }
}
