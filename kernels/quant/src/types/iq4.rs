//! IQ4_NL, IQ4_XS and MXFP4: nibbles, packed as in Q4_0, that pick from sixteen unevenly spaced levels.

use super::codebook::bytes;
use super::float::half;
use super::low_k_blocks::less_32;
use super::small_blocks::{nibble, nibbles};
use crate::rounding::peak;
use crate::{Block, Encode, Form, Format, GroupScale, Scales, Sink, Vector};

const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the values of a 4-bit float.
const DOUBLED_FP4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

fn decode_group(packed: &[u8], levels: &[i8; 16], scale: f32, values: &mut [f32]) {
    for (i, value) in values.iter_mut().enumerate() {
        *value = scale * f32::from(levels[usize::from(nibble(packed, i))]);
    }
}

#[inline(always)]
fn signed_levels<S: Vector>(s: S, block: impl Block<S>, offset: usize, i: usize) -> S::I {
    s.lookup_bytes(&const { bytes(LEVELS, S::SIGNED_BIAS) }, nibbles(s, block, offset, i))
}

/// `scale: f16`, `nibbles: [u8; 16]`; a value is `scale × level`.
pub struct Iq4Nl;

impl Format for Iq4Nl {
    const FORM: Form = Form::Int8By32;
    const BYTES: usize = 18;
    const GROUPS: usize = 1;
    const WORDS: usize = 8;
    const LARGEST: i32 = 127;
    const SIGNED: bool = true;

    fn decode(block: &[u8], values: &mut [f32]) {
        decode_group(&block[2..], &LEVELS, half(block), values);
    }

    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        Scales::only(s, block.odd_f16(0))
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        sink.only_group(s, inlined!(|i| signed_levels(s, block, 2, i)));
    }
}

/// `scale: f16`, `scale top pairs: u16`, `scale nibbles: u32`, then 16 bytes of nibbles for each of eight groups;
/// a value is `scale × (its group's six bits − 32) × level`.
pub struct Iq4Xs;

impl Format for Iq4Xs {
    const FORM: Form = Form::Int8By256;
    const BYTES: usize = 136;
    const GROUPS: usize = 8;
    const WORDS: usize = 8;
    const LARGEST: i32 = 127;
    const SIGNED: bool = true;
    const SIGNED_SCALES: bool = true;

    fn decode(block: &[u8], values: &mut [f32]) {
        for (g, values) in values.chunks_exact_mut(32).enumerate() {
            let small = block[4 + g / 2] >> (g % 2 * 4) & 15 | (block[2 + g / 4] >> (g % 4 * 2) & 3) << 4;
            decode_group(&block[8 + 16 * g..], &LEVELS, half(block) * (f32::from(small) - 32.0), values);
        }
    }

    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        Scales::only(s, s.low_f16(block.word(0)))
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        // The scales of the even groups, and those of the odd ones.
        let tops = s.shr(block.word(0), 16);
        let tops = s.masked(s.or(tops, s.shl(tops, 8)), 0x00ff_00ff);
        let tops = s.or(tops, s.shl(tops, 4));
        let even = less_32(s, s.or(s.field(block.word(4), 0, 4, 0), s.field(tops, 0, 2, 4)));
        let odd = less_32(s, s.or(s.field(block.word(4), 4, 4, 0), s.field(tops, 2, 2, 4)));
        unrolled!(group in [0, 1, 2, 3, 4, 5, 6, 7] {
            let scale = GroupScale { bytes: [even, odd][group % 2], byte: group / 2 };
            sink.group(group, scale, inlined!(|i| signed_levels(s, block, 8 + 16 * group, i)));
        });
    }
}

/// `exponent: u8`, `nibbles: [u8; 16]`; a value is `2^(exponent − 127)` times a 4-bit float.
pub struct Mxfp4;

impl Mxfp4 {
    /// What [`DOUBLED_FP4`] is multiplied by.
    fn scale(exponent: u8) -> f32 {
        2f64.powi(i32::from(exponent) - 128) as f32
    }

    /// The largest value falls among the top two levels, 4 and 6.
    fn encode(values: &[f32], block: &mut [u8]) {
        block[0] = (peak(values).abs().log2().floor() + 125.0) as u8;
        let scale = Self::scale(block[0]);
        let nearest = |value: f32| {
            let error = |code: &u8| (scale * f32::from(DOUBLED_FP4[usize::from(*code)]) - value).abs();
            (0..16).min_by(|a, b| error(a).total_cmp(&error(b))).unwrap_or(0)
        };
        for (i, byte) in block[1..].iter_mut().enumerate() {
            *byte = nearest(values[i]) | nearest(values[i + 16]) << 4;
        }
    }
}

impl Format for Mxfp4 {
    const FORM: Form = Form::Int8By32;
    const BYTES: usize = 17;
    const GROUPS: usize = 1;
    const WORDS: usize = 8;
    const ZERO: i32 = 16;
    const LARGEST: i32 = 12;
    const ENCODE: Option<Encode> = Some(Self::encode);

    fn decode(block: &[u8], values: &mut [f32]) {
        decode_group(&block[1..], &DOUBLED_FP4, Self::scale(block[0]), values);
    }

    /// An exponent of 0, which is 2⁻¹²⁷, counts as zero.
    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        let power = s.float_from_bits(s.masked(s.shl(block.odd_byte(0), 23), 0x7f80_0000));
        Scales::only(s, s.mul(power, s.splat(0.5)))
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let levels = &const { bytes(DOUBLED_FP4, Self::ZERO) };
        sink.only_group(s, inlined!(|i| s.lookup_bytes(levels, nibbles(s, block, 1, i))));
    }
}
