//! Q4_K, Q5_K and Q6_K: 256 values in groups, each group with a small integer scale under the block's f16 one.

use super::float::half;
use crate::rounding::{Group, under_scale, under_scale_and_minimum};
use crate::{Block, Fit, Form, Format, GroupScale, Scales, Sink, Unpacking, Vector};
use std::array::from_fn;

/// `scale: f16`, `minimum: f16`, `packed: [u8; 12]`, `fifth bits: [u8; 32]` with `FIFTH`, `nibbles: [u8; 128]`.
///
/// Each run of 32 bytes holds one group in its low nibbles and the next in its high ones. Bit `g` of fifth byte `i`
/// tops value `i` of group `g`. A value is `scale × group scale × level − minimum × group minimum`.
pub struct WithMinimums<const FIFTH: bool>;
pub type Q4K = WithMinimums<false>;
pub type Q5K = WithMinimums<true>;

/// The 6-bit scale and minimum of one of eight groups, from their 12 packed bytes.
/// Groups 0 to 3 own the low six bits of bytes 0 to 7; groups 4 to 7 own a nibble of bytes 8 to 11
/// and the spare top bits of the first eight.
fn scale_and_minimum(packed: &[u8], group: usize) -> (f32, f32) {
    let (scale, minimum) = if group < 4 {
        (packed[group] & 63, packed[group + 4] & 63)
    } else {
        (packed[group + 4] & 15 | packed[group - 4] >> 6 << 4, packed[group + 4] >> 4 | packed[group] >> 6 << 4)
    };
    (scale.into(), minimum.into())
}

/// The same six bits for all eight groups, a byte each: of the scales if `side` is 0, and of the minimums if it is 1.
#[inline(always)]
fn six_bits<S: Vector>(s: S, block: impl Block<S>, side: usize) -> [S::I; 2] {
    let own = block.word(4 + 4 * side);
    [s.field(own, 0, 6, 0), s.or(s.field(block.word(12), 4 * side, 4, 0), s.field(own, 6, 2, 4))]
}

fn put_scale_and_minimum(packed: &mut [u8], group: usize, scale: u8, minimum: u8) {
    if group < 4 {
        packed[group] |= scale;
        packed[group + 4] |= minimum;
    } else {
        packed[group + 4] = scale & 15 | minimum << 4;
        packed[group - 4] |= scale >> 4 << 6;
        packed[group] |= minimum >> 4 << 6;
    }
}

impl<const FIFTH: bool> WithMinimums<FIFTH> {
    const NIBBLES: usize = if FIFTH { 48 } else { 16 };

    fn fit(values: &[f32], importance: &[f32], block: &mut [u8]) {
        block.fill(0);
        let top = if FIFTH { 31.0 } else { 15.0 };
        let groups: [Group<32>; 8] = from_fn(|g| Group::new(&values[32 * g..], &importance[32 * g..], 0.0..=top));
        for (g, (scale, minimum, levels)) in under_scale_and_minimum(groups, 63, block).into_iter().enumerate() {
            put_scale_and_minimum(&mut block[4..16], g, scale, minimum);
            for (i, level) in levels.into_iter().enumerate() {
                block[Self::NIBBLES + g / 2 * 32 + i] |= (level as u8 & 15) << (g % 2 * 4);
                if FIFTH {
                    block[16 + i] |= level as u8 >> 4 << g;
                }
            }
        }
    }
}

impl<const FIFTH: bool> Format for WithMinimums<FIFTH> {
    const FORM: Form = Form::Int8By256;
    const UNPACKING: Unpacking = Unpacking::Light;
    const BYTES: usize = Self::NIBBLES + 128;
    const GROUPS: usize = 8;
    const WORDS: usize = 8;
    const LARGEST: i32 = if FIFTH { 31 } else { 15 };
    const SHIFTED: bool = true;
    const FIT: Option<Fit> = Some(Self::fit);

    fn decode(block: &[u8], values: &mut [f32]) {
        for (group, values) in values.chunks_exact_mut(32).enumerate() {
            let (scale, minimum) = scale_and_minimum(&block[4..16], group);
            let (scale, minimum) = (half(block) * scale, half(&block[2..]) * minimum);
            for (i, value) in values.iter_mut().enumerate() {
                let fifth = if FIFTH { block[16 + i] >> group & 1 } else { 0 };
                let level = block[Self::NIBBLES + group / 2 * 32 + i] >> (group % 2 * 4) & 15 | fifth << 4;
                *value = scale * f32::from(level) - minimum;
            }
        }
    }

    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        let [scale, minimum] = s.f16_pair(block.word(0));
        let [front, back] = six_bits(s, block, 1);
        Scales { scale, shift: s.sub(s.zero(), minimum), minimums: [front, back, s.splat_i(0), s.splat_i(0)] }
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let scales = six_bits(s, block, 0);
        unrolled!(group in [0, 1, 2, 3, 4, 5, 6, 7] {
            sink.group(group, GroupScale::among(&scales, group), inlined!(|i| {
                let nibbles = s.field(block.word(Self::NIBBLES + group / 2 * 32 + 4 * i), group % 2 * 4, 4, 0);
                if FIFTH { s.or(nibbles, s.field(block.word(16 + 4 * i), group, 1, 4)) } else { nibbles }
            }));
        });
    }
}

/// `nibbles: [u8; 128]`, `top pairs: [u8; 64]`, `group scales: [i8; 16]`, `scale: f16`; a value is
/// `scale × group scale × (six bits − 32)`.
pub struct Q6K;

impl Q6K {
    /// The byte and the bit where a value's nibble starts, and its top pair. Each half of the block is four runs of 32.
    #[inline(always)]
    fn places(at: usize) -> [(usize, usize); 2] {
        let (side, run, i) = (at / 128, at / 32 % 4, at % 32);
        [(side * 64 + run % 2 * 32 + i, run / 2 * 4), (128 + side * 32 + i, run * 2)]
    }

    fn fit(values: &[f32], importance: &[f32], block: &mut [u8]) {
        block.fill(0);
        let groups: [Group<16>; 16] = from_fn(|g| Group::new(&values[16 * g..], &importance[16 * g..], -32.0..=31.0));
        let fit = |group: &Group<16>| match group.is_even {
            true => group.fit_about_zero((-4..16).map(|i| 0.25 * i as f32 - 32.0)),
            false => group.fit_about_zero(group.places(0.125, 32, 8)),
        };
        for (g, (small, levels)) in under_scale(groups, fit, -128..=127, &mut block[208..]).into_iter().enumerate() {
            block[192 + g] = small as u8;
            for (i, level) in levels.into_iter().enumerate() {
                let (level, [low, top]) = ((level + 32.0) as u8, Self::places(16 * g + i));
                block[low.0] |= (level & 15) << low.1;
                block[top.0] |= level >> 4 << top.1;
            }
        }
    }
}

impl Format for Q6K {
    const FORM: Form = Form::Int8By256;
    const UNPACKING: Unpacking = Unpacking::Light;
    const BYTES: usize = 210;
    const GROUPS: usize = 16;
    const WORDS: usize = 4;
    const ODD_OFFSET: usize = 208;
    const ZERO: i32 = 32;
    const LARGEST: i32 = 32;
    const SIGNED_SCALES: bool = true;
    const FIT: Option<Fit> = Some(Self::fit);

    fn decode(block: &[u8], values: &mut [f32]) {
        let scale = half(&block[208..]);
        for (at, value) in values.iter_mut().enumerate() {
            let [low, top] = Self::places(at).map(|(byte, bit)| block[byte] >> bit);
            *value = scale * f32::from(block[192 + at / 16] as i8) * (f32::from(low & 15 | (top & 3) << 4) - 32.0);
        }
    }

    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        Scales::only(s, block.odd_f16(208))
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        unrolled!(group in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] {
            let scale = GroupScale { bytes: block.word(192 + group / 4 * 4), byte: group % 4 };
            sink.group(group, scale, inlined!(|i| {
                let [(low, low_bit), (top, top_bit)] = Self::places(16 * group + 4 * i);
                s.or(s.field(block.word(low), low_bit, 4, 0), s.field(block.word(top), top_bit, 2, 4))
            }));
        });
    }
}
