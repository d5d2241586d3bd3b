//! The types for models that were trained to two or three levels: TQ1_0, TQ2_0, Q1_0 and Q2_0. Each has one f16 scale.

use super::float::half;
use super::low_k_blocks::{four_pairs, pair};
use crate::{Block, Form, Format, GroupScale, Scales, Sink, Unpacking, Vector};

/// 256 digits, and then `scale: f16`; a value is `scale × (digit − 1)`.
///
/// Without `BASE_3` the digits are pairs of bits, placed as in Q2_K. With it they are in three runs of 32, 16 and 4 bytes. A
/// byte is a fraction of 256, written in base 3. A run holds the first digit of each of its bytes, then the second, and so on.
pub struct Ternary<const BASE_3: bool>;
pub type Tq1 = Ternary<true>;
pub type Tq2 = Ternary<false>;

/// The byte that has a value's digit, and the power of three that brings that digit to the front.
#[inline(always)]
fn byte_and_power(at: usize) -> (usize, u8) {
    let (first, first_value, bytes) = match at {
        0..160 => (0, 0, 32),
        160..240 => (32, 160, 16),
        _ => (48, 240, 4),
    };
    (first + (at - first_value) % bytes, [1, 3, 9, 27, 81][(at - first_value) / bytes])
}

/// The digits of the four values from `at` on. Even and odd bytes go apart, so that their products have room.
#[inline(always)]
fn four_digits<S: Vector>(s: S, block: impl Block<S>, at: usize) -> S::I {
    const LOW_BYTES: u32 = 0x00ff_00ff;
    let (byte, power) = byte_and_power(at);
    let tripled = inlined!(|side| {
        let bytes = s.masked(s.shr(block.word(byte), 8 * side), LOW_BYTES);
        let front = s.masked(s.mul_i(bytes, s.splat_i(power.into())), LOW_BYTES);
        s.add_i(front, s.shl(front, 1))
    });
    s.or(s.masked(s.shr(tripled(0), 8), LOW_BYTES), s.masked(tripled(1), !LOW_BYTES))
}

impl<const BASE_3: bool> Format for Ternary<BASE_3> {
    const FORM: Form = Form::Int8By256;
    const UNPACKING: Unpacking = if BASE_3 { Unpacking::Heavy } else { Unpacking::Light };
    const BYTES: usize = Self::ODD_OFFSET + 2;
    const GROUPS: usize = 8;
    const WORDS: usize = 8;
    const ODD_OFFSET: usize = if BASE_3 { 52 } else { 64 };
    const LARGEST: i32 = 3;
    const SHIFTED: bool = true;

    fn decode(block: &[u8], values: &mut [f32]) {
        let scale = half(&block[Self::ODD_OFFSET..]);
        for (at, value) in values.iter_mut().enumerate() {
            let (byte, power) = byte_and_power(at);
            let digit =
                if BASE_3 { (u16::from(block[byte].wrapping_mul(power)) * 3) >> 8 } else { pair(block, at).into() };
            *value = scale * (f32::from(digit) - 1.0);
        }
    }

    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        let scale = block.odd_f16(Self::ODD_OFFSET);
        Scales { scale, shift: s.sub(s.zero(), scale), minimums: [s.splat_i(0x0101_0101); 4] }
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        unrolled!(group in [0, 1, 2, 3, 4, 5, 6, 7] {
            sink.group(group, GroupScale::one(s), inlined!(|i| {
                let at = 32 * group + 4 * i;
                if BASE_3 { four_digits(s, block, at) } else { four_pairs(s, block, 0, at) }
            }));
        });
    }
}

/// `scale: f16`, then `BITS` for each value of `GROUPS` times 32, in order from each byte's low end. With one bit a value is
/// `±scale`, and with two it is `scale × (bits − 1)`.
pub struct InOrder<const BITS: usize, const GROUPS: usize>;
pub type Q1_0 = InOrder<1, 4>;
pub type Q2_0 = InOrder<2, 2>;
pub type Pq2_0 = InOrder<2, 4>;

/// Moves pair `k` of byte `j` to pair `j` of byte `k`.
#[inline(always)]
fn transposed_pairs<S: Vector>(s: S, mut word: S::I) -> S::I {
    for (distance, lower) in [(6, 0x00cc_00cc), (12, 0x0000_f0f0)] {
        let changes = s.masked(s.xor(word, s.shr(word, distance)), lower);
        word = s.xor(word, s.or(changes, s.shl(changes, distance)));
    }
    word
}

impl<const BITS: usize, const GROUPS: usize> Format for InOrder<BITS, GROUPS> {
    const FORM: Form = Form::Int8By32;
    const BYTES: usize = 2 + 4 * BITS * GROUPS;
    const GROUPS: usize = GROUPS;
    const WORDS: usize = 8;
    const ZERO: i32 = 1;
    const LARGEST: i32 = 2;

    fn decode(block: &[u8], values: &mut [f32]) {
        let scale = half(block);
        for (at, value) in values.iter_mut().enumerate() {
            let bits = block[2 + BITS * at / 8] >> (BITS * at % 8);
            *value = scale * (f32::from(if BITS == 1 { (bits & 1) * 2 } else { bits & 3 }) - 1.0);
        }
    }

    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        Scales::only(s, block.odd_f16(0))
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        unrolled!(group in [0, 1, 2, 3] {
            if group < GROUPS {
                sink.group(group, GroupScale::one(s), inlined!(|i| match BITS {
                    1 => s.bit_to_each_byte(block.word(2 + 4 * group), 4 * i, 1),
                    _ => s.field(transposed_pairs(s, block.word(2 + 8 * group + i / 4 * 4)), i % 4 * 2, 2, 0),
                }));
            }
        });
    }
}
