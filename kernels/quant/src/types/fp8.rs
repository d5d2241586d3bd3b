//! Qwen's FP8: a byte a value, and in a tensor of its own a scale for each square of 128 × 128.

use super::float::half;
use crate::{Block, BlockType, Form, Format, Sink, Unpacking, Vector};
use half::bf16;

/// A sign, four bits of exponent with a bias of 7, and three of fraction. All ones is NaN; there is no infinity.
pub struct E4M3;

/// As if there were no NaN.
pub(super) fn finite_size(byte: u8) -> f32 {
    match (byte >> 3 & 15, byte & 7) {
        (0, fraction) => f32::from(fraction) / 512.0,
        (exponent, fraction) => (u32::from(8 + fraction) << exponent) as f32 / 1024.0,
    }
}

impl Format for E4M3 {
    const FORM: Form = Form::F32;
    const UNPACKING: Unpacking = Unpacking::Heavy;
    const BYTES: usize = 16;
    const GROUPS: usize = 1;
    const WORDS: usize = 16;
    const SCALED_APART: bool = true;

    fn decode(bytes: &[u8], values: &mut [f32]) {
        for (value, byte) in values.iter_mut().zip(bytes) {
            let size = if byte & 0x7f == 0x7f { f32::NAN } else { finite_size(*byte) };
            *value = if byte >> 7 == 1 { -size } else { size };
        }
    }

    /// Under a sign and one more bit of exponent, set only for NaN, the other seven bits are an f16 of 1/256 the value.
    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let word = inlined!(|i| {
            let four = block.word(i / 4 * 4);
            let nans = s.field(s.add_i(s.masked(four, 0x7f7f_7f7f), s.splat_i(0x0101_0101)), 7, 1, 6);
            let tops = s.or(s.masked(four, 0x8080_8080), nans);
            let even = s.or(s.masked(s.shl(four, 7), 0x3f80_3f80), s.masked(s.shl(tops, 8), 0xc000_c000));
            let odd = s.or(s.masked(s.shr(four, 1), 0x3f80_3f80), s.masked(tops, 0xc000_c000));
            s.bits(s.mul(s.f16_pair([even, odd][i % 2])[i / 2 % 2], s.splat(256.0)))
        });
        sink.only_group(s, word);
    }
}

/// An FP8 matrix's `weight_scale_inv`, as stored. Despite that name, a value is multiplied by its scale. An NVFP4 matrix has
/// one scale for all its values.
#[derive(Clone, Copy)]
pub struct BlockScales<'a> {
    /// One of [`Self::TYPES`].
    pub kind: BlockType,
    pub bytes: &'a [u8],
    /// Squares along a row.
    pub across: usize,
    /// The row of the matrix that counts as row 0.
    pub first_row: usize,
}

impl BlockScales<'_> {
    pub const SIDE: usize = 128;
    pub const TYPES: [BlockType; 3] = [BlockType::F32, BlockType::F16, BlockType::BF16];

    /// How many there are down and across a matrix of a type, if it has any.
    pub fn counts(kind: BlockType, rows: usize, columns: usize) -> Option<[usize; 2]> {
        match kind {
            BlockType::F8_E4M3 => Some([rows.div_ceil(Self::SIDE), columns.div_ceil(Self::SIDE)]),
            BlockType::NVFP4 => Some([1, 1]),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn at(&self, row: usize, column: usize) -> f32 {
        let is_single = self.bytes.len() == self.kind.block_bytes();
        let square =
            if is_single { 0 } else { (self.first_row + row) / Self::SIDE * self.across + column / Self::SIDE };
        match self.kind {
            BlockType::F32 => f32::from_le_bytes(self.bytes.as_chunks().0[square]),
            BlockType::BF16 => bf16::from_le_bytes(self.bytes.as_chunks().0[square]).to_f32(),
            _ => half(&self.bytes[2 * square..]),
        }
    }

    /// Scales one decoded row.
    pub fn apply(&self, row: usize, values: &mut [f32]) {
        for (square, values) in values.chunks_mut(Self::SIDE).enumerate() {
            let scale = self.at(row, square * Self::SIDE);
            values.iter_mut().for_each(|value| *value *= scale);
        }
    }
}
