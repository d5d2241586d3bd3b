//! Reading the rows of a cache.

use crate::simd::Simd;
use tare_quant::pages::Paging;
use tare_quant::{BlockType, RowFormat, levels, tiers};

/// One head's rows, a token each.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub format: RowFormat,
    pub bytes: &'a [u8],
    /// Where each row is among them. No tile straddles two pages.
    pub paging: Paging<'a>,
    /// Rows were multiplied by [`tare_quant::hadamard`].
    pub rotated: bool,
    /// Before that, their channels were divided by these. Empty when they were not.
    pub divisors: &'a [f32],
    /// And then given their stretch's signs by [`tiers::flip`].
    pub is_flipped: bool,
    /// After the rotation, each block's mean was taken out and stored here. Empty when it was not.
    pub means: &'a [u8],
}

impl<'a> Rows<'a> {
    /// Rows that hold values as they are.
    pub fn plain(format: RowFormat, bytes: &'a [u8]) -> Self {
        Self { format, bytes, paging: Paging::default(), rotated: false, divisors: &[], is_flipped: false, means: &[] }
    }

    /// Applies the signs that go with a row, if there are any.
    #[inline(always)]
    pub(super) fn flip(&self, row: usize, head: &mut [f32], width: usize) {
        if self.is_flipped {
            tiers::flip(row, head, width);
        }
    }

    /// Decodes the mean that goes with a row into `mean`, if there is one.
    #[inline(always)]
    pub(super) fn mean<'m, S: Simd>(&self, s: S, row: usize, mean: &'m mut [f32]) -> Option<&'m [f32]> {
        if self.means.is_empty() {
            return None;
        }
        let stored = &self.means[self.paging.place(row) / tiers::BLOCK_TOKENS * tiers::MEAN.bytes(mean.len())..];
        decode_row::<S, Levels<8>, 32>(s, stored, mean);
        Some(mean)
    }
}

/// A row format, read in units of 32 values. Plain floats are also read singly, for odd head sizes.
pub(super) trait Stored {
    const FORMAT: RowFormat;
    /// Bytes before the first unit: an f16 that scales the whole row, or none.
    const PREFIX: usize = Self::FORMAT.bytes(0);

    /// The values of a unit from `at` on, without the row's scale.
    fn load<S: Simd>(s: S, unit: &[u8], at: usize) -> S::F;

    #[inline(always)]
    fn unit_bytes(values: usize) -> usize {
        Self::FORMAT.bytes(values) - Self::PREFIX
    }
}

macro_rules! block_rows {
    ($($name:ident: |$s:ident, $unit:ident, $at:ident| $load:expr;)*) => {$(
        pub(super) struct $name;

        impl Stored for $name {
            const FORMAT: RowFormat = RowFormat::Blocks(BlockType::$name);

            #[inline(always)]
            fn load<S: Simd>($s: S, $unit: &[u8], $at: usize) -> S::F {
                $load
            }
        }
    )*};
}

/// Steps from −8 to 7, by their nibble.
const NIBBLE_STEPS: [f32; 16] = [-8., -7., -6., -5., -4., -3., -2., -1., 0., 1., 2., 3., 4., 5., 6., 7.];

block_rows! {
    F32: |s, unit, at| s.float_from_bits(s.load_words(&unit[4 * at..]));
    F16: |s, unit, at| s.load_f16(&unit[2 * at..]);
    BF16: |s, unit, at| s.float_from_bits(s.shl(s.load_u16(&unit[2 * at..]), 16));
    Q8_0: |s, unit, at| s.mul(s.to_float(s.load_i8(&unit[2 + at..])), s.splat_f16([unit[0], unit[1]]));
    Q4_0: |s, unit, at| s.mul(s.lookup(4, &NIBBLE_STEPS, nibbles(s, &unit[2..], at)), s.splat_f16([unit[0], unit[1]]));
    Q5_0: |s, unit, at| {
        let level = s.or(s.masked(nibbles(s, &unit[6..], at), 15), s.masked(s.shl(bit_run(s, &unit[2..], at, 1), 4), 16));
        s.mul(s.sub(s.to_float(level), s.splat(16.0)), s.splat_f16([unit[0], unit[1]]))
    };
}

/// Nibbles from `at` on, in the low bits of their lanes.
#[inline(always)]
fn nibbles<S: Simd>(s: S, packed: &[u8], at: usize) -> S::I {
    s.shr(s.load_i8(&packed[at % 16..]), at / 16 * 4)
}

/// Fields of `bits` from the `at`th on, in the low bits of their lanes.
#[inline(always)]
fn bit_run<S: Simd>(s: S, packed: &[u8], at: usize, bits: usize) -> S::I {
    s.shr(s.spread(u32::from_le_bytes(packed.as_chunks().0[at * bits / 32]), bits), at * bits % 32)
}

pub(super) struct Levels<const BITS: usize>;

impl<const BITS: usize> Stored for Levels<BITS> {
    const FORMAT: RowFormat = RowFormat::Levels(BITS);

    #[inline(always)]
    fn load<S: Simd>(s: S, unit: &[u8], at: usize) -> S::F {
        let code = match BITS {
            8 => return s.to_float(s.load_i8(&unit[at..])),
            4 => nibbles(s, unit, at),
            3 => return s.lookup_apart(&const { levels(3) }, bit_run(s, unit, at, 2), &unit.as_chunks().0[2], at),
            _ => bit_run(s, unit, at, 2),
        };
        s.lookup(BITS, &const { levels(BITS) }, code)
    }
}

/// Evaluates `$body` with `$stored` naming the reader of a row format.
macro_rules! with_stored {
    ($format:expr, |$stored:ident| $body:expr) => {
        with_stored!(@arms $format, $stored, $body, [F32, F16, BF16, Q8_0, Q5_0, Q4_0], [8, 4, 3, 2])
    };
    (@arms $format:expr, $stored:ident, $body:expr, [$($name:ident),*], [$($bits:literal),*]) => {
        match $format {
            $(tare_quant::RowFormat::Blocks(tare_quant::BlockType::$name) => {
                type $stored = $crate::attention::rows::$name;
                $body
            })*
            $(tare_quant::RowFormat::Levels($bits) => {
                type $stored = $crate::attention::rows::Levels<$bits>;
                $body
            })*
            other => unreachable!("{other:?} is not a cache's row format"),
        }
    };
}
pub(super) use with_stored;

/// Decodes the row at the start of `row`, which has as many values as `out`.
#[inline(always)]
pub(super) fn decode_row<S: Simd, R: Stored, const UNIT: usize>(s: S, row: &[u8], out: &mut [f32]) {
    let scale = s.splat_f16([row[0], row[1]]);
    for (unit, out) in row[R::PREFIX..].chunks_exact(R::unit_bytes(UNIT)).zip(out.as_chunks_mut::<UNIT>().0) {
        for v in 0..UNIT / S::LANES {
            let value = R::load(s, unit, v * S::LANES);
            s.store(if R::PREFIX > 0 { s.mul(value, scale) } else { value }, &mut out[v * S::LANES..]);
        }
    }
}
