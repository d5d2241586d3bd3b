//! Reading and writing the rows of a cache.

use crate::Isa;
use crate::simd::Simd;
use tare_quant::BlockType;

/// One row a token, `stride` bytes apart.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub kind: BlockType,
    pub bytes: &'a [u8],
    pub stride: usize,
}

impl Rows<'_> {
    pub fn skip(self, rows: usize) -> Self {
        Self { bytes: &self.bytes[rows * self.stride..], ..self }
    }
}

/// A row format, read in units of 32 values. Plain floats are also read singly, for odd head sizes.
pub(super) trait Stored {
    const KIND: BlockType;

    /// The values of a unit from `at` on.
    fn load<S: Simd>(s: S, unit: &[u8], at: usize) -> S::F;
}

pub(super) struct F32;
pub(super) struct F16;
pub(super) struct BF16;
pub(super) struct Q8_0;

impl Stored for F32 {
    const KIND: BlockType = BlockType::F32;

    #[inline(always)]
    fn load<S: Simd>(s: S, unit: &[u8], at: usize) -> S::F {
        s.float_from_bits(s.load_words(&unit[4 * at..]))
    }
}

impl Stored for F16 {
    const KIND: BlockType = BlockType::F16;

    #[inline(always)]
    fn load<S: Simd>(s: S, unit: &[u8], at: usize) -> S::F {
        s.load_f16(&unit[2 * at..])
    }
}

impl Stored for BF16 {
    const KIND: BlockType = BlockType::BF16;

    #[inline(always)]
    fn load<S: Simd>(s: S, unit: &[u8], at: usize) -> S::F {
        s.float_from_bits(s.shl(s.load_u16(&unit[2 * at..]), 16))
    }
}

impl Stored for Q8_0 {
    const KIND: BlockType = BlockType::Q8_0;

    #[inline(always)]
    fn load<S: Simd>(s: S, unit: &[u8], at: usize) -> S::F {
        s.mul(s.to_float(s.load_i8(&unit[2 + at..])), s.splat_f16([unit[0], unit[1]]))
    }
}

/// Evaluates `$body` with `$stored` naming the row format of a block type.
macro_rules! with_stored {
    ($kind:expr, |$stored:ident| $body:expr) => {
        with_stored!(@arms $kind, $stored, $body, F32, F16, BF16, Q8_0)
    };
    (@arms $kind:expr, $stored:ident, $body:expr, $($name:ident),*) => {
        match $kind {
            $(tare_quant::BlockType::$name => {
                type $stored = $crate::attention::rows::$name;
                $body
            })*
            other => unreachable!("{other} is not a cache type"),
        }
    };
}
pub(super) use with_stored;

/// Writes `values` as one stored row.
pub fn encode_row(isa: Isa, kind: BlockType, values: &[f32], row: &mut [u8]) {
    match kind {
        BlockType::F16 if values.len().is_multiple_of(32) => vectorized!(isa, |s| encode_f16(s, values, row)),
        _ => kind.encoder().expect("cache types have encoders")(values, row),
    }
}

#[inline(always)]
fn encode_f16<S: Simd>(s: S, values: &[f32], row: &mut [u8]) {
    for (values, halves) in values.chunks_exact(S::LANES).zip(row.chunks_exact_mut(2 * S::LANES)) {
        s.store_f16(s.load(values), halves);
    }
}
