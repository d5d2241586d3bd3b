//! MXFP4 and NVFP4: nibbles that are 4-bit floats, under scales of one byte.

use super::codebook::bytes;
use super::iq4::decode_group;
use super::small_blocks::nibbles;
use crate::rounding::peak;
use crate::{Block, Encode, Form, Format, GroupScale, Scales, Sink, Vector};

/// Twice the values of a 4-bit float.
const DOUBLED_FP4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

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

/// `scales: [u8; 4]`, then 8 bytes for each of four groups, whose byte `i` holds values `i` and `i + 8`. A scale is an FP8
/// with no sign, whose NaN counts as zero. A matrix may have one more scale, in a tensor of its own.
pub struct Nvfp4;

impl Format for Nvfp4 {
    const FORM: Form = Form::Int8By32;
    const BYTES: usize = 36;
    const GROUPS: usize = 4;
    const WORDS: usize = 4;
    const ZERO: i32 = 16;
    const LARGEST: i32 = 12;
    const SCALED_APART: bool = true;

    fn decode(block: &[u8], values: &mut [f32]) {
        for (at, value) in values.iter_mut().enumerate() {
            let scale = match block[at / 16] {
                0x7f => 0.0,
                byte => super::fp8::finite_size(byte) / 2.0,
            };
            let code = block[4 + at / 16 * 8 + at % 8] >> (at / 8 % 2 * 4) & 15;
            *value = scale * f32::from(DOUBLED_FP4[usize::from(code)]);
        }
    }

    /// Under one more bit of exponent, a scale's seven bits are an f16 of 1/256 its value.
    #[inline(always)]
    fn group_scale<S: Vector>(s: S, _: S::F, own: GroupScale<S>) -> S::F {
        s.mul(s.low_f16(s.shl(s.number(own.bytes, 8 * own.byte, 7), 7)), s.splat(128.0))
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        const SEVENS: u32 = 0x7f7f_7f7f;
        // The top bit of each byte that is not 0x7f.
        let apart = s.xor(block.word(0), s.splat_i(SEVENS));
        let are_numbers = s.or(s.add_i(s.masked(apart, SEVENS), s.splat_i(SEVENS)), apart);
        let scales = s.and(block.word(0), s.mul_i(s.field(are_numbers, 7, 1, 0), s.splat_i(0x7f)));
        let levels = &const { bytes(DOUBLED_FP4, Self::ZERO) };
        unrolled!(group in [0, 1, 2, 3] {
            sink.group(group, GroupScale { bytes: scales, byte: group }, inlined!(|i| {
                s.lookup_bytes(levels, s.field(block.word(4 + 8 * group + i % 2 * 4), i / 2 * 4, 4, 0))
            }));
        });
    }
}
