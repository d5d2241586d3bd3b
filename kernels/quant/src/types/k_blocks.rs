//! Q4_K, Q5_K and Q6_K: 256 values in groups, each group with a small integer scale under the block's f16 one.

use super::float::{half, put_half};
use crate::rounding::{Group, Ladder, near, peak};
use crate::{Block, Encode, Form, Format, Sink, Vector};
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

    fn encode(values: &[f32], block: &mut [u8]) {
        block.fill(0);
        let groups: [Group<32>; 8] = from_fn(|g| Group::new(&values[32 * g..], 0.0..=if FIFTH { 31.0 } else { 15.0 }));
        let ideal = groups.each_ref().map(Group::fit_with_base);
        let scale = put_half(block, peak(&ideal.map(|ladder| ladder.step)) / 63.0);
        let minimum = put_half(&mut block[2..], peak(&ideal.map(|ladder| ladder.base)) / -63.0);
        let ladder = |(a, b): (i8, i8)| Ladder { step: scale * f32::from(a), base: -minimum * f32::from(b) };
        for (g, (group, ideal)) in groups.iter().zip(ideal).enumerate() {
            let minimums = near(-ideal.base, minimum, 0..=63);
            let pairs = near(ideal.step, scale, 0..=63).flat_map(|a| minimums.clone().map(move |b| (a, b)));
            let pair = group.best(pairs, ladder);
            put_scale_and_minimum(&mut block[4..16], g, pair.0 as u8, pair.1 as u8);
            for (i, level) in group.levels(ladder(pair)).into_iter().enumerate() {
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
    const BYTES: usize = Self::NIBBLES + 128;
    const GROUPS: usize = 8;
    const WORDS: usize = 8;
    const BITS: u32 = if FIFTH { 5 } else { 4 };
    const SHIFTED: bool = true;
    const ENCODE: Option<Encode> = Some(Self::encode);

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
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let [halves, a, b, c] = block.words4(0);
        let (scale, shift) = (s.low_f16(halves), s.sub(s.zero(), s.low_f16(s.shr(halves, 16))));
        let scales = [s.field(a, 0, 6, 0), s.or(s.field(c, 0, 4, 0), s.field(a, 6, 2, 4))];
        let minimums = [s.field(b, 0, 6, 0), s.or(s.field(c, 4, 4, 0), s.field(b, 6, 2, 4))];
        let fifths = block.words8(16);
        unrolled!(run in [0, 1, 2, 3] {
            let packed = block.words8(Self::NIBBLES + 32 * run);
            unrolled!(nibble in [0, 1] {
                let group = 2 * run + nibble;
                let mut words = packed;
                for i in 0..8 {
                    words[i] = s.field(packed[i], 4 * nibble, 4, 0);
                    if FIFTH {
                        words[i] = s.or(words[i], s.field(fifths[i], group, 1, 4));
                    }
                }
                let scale = s.mul(scale, s.to_float(s.number(scales[group / 4], group % 4 * 8, 8)));
                let shift = s.mul(shift, s.to_float(s.number(minimums[group / 4], group % 4 * 8, 8)));
                sink.group(group, &words, scale, shift);
            });
        });
    }
}

/// `nibbles: [u8; 128]`, `top pairs: [u8; 64]`, `group scales: [i8; 16]`, `scale: f16`; a value is
/// `scale × group scale × (six bits − 32)`.
pub struct Q6K;

impl Q6K {
    /// The byte and the bit where a value's nibble starts, and its top pair. Each half of the block is four runs of 32.
    fn places(at: usize) -> [(usize, usize); 2] {
        let (side, run, i) = (at / 128, at / 32 % 4, at % 32);
        [(side * 64 + run % 2 * 32 + i, run / 2 * 4), (128 + side * 32 + i, run * 2)]
    }

    fn encode(values: &[f32], block: &mut [u8]) {
        block.fill(0);
        let groups: [Group<16>; 16] = from_fn(|g| Group::new(&values[16 * g..], -32.0..=31.0));
        let ideal = groups.each_ref().map(|group| group.fit_about_zero().step);
        let scale = put_half(&mut block[208..], peak(&ideal) / -128.0);
        let ladder = |small: i8| Ladder { step: scale * f32::from(small), base: 0.0 };
        for (g, (group, ideal)) in groups.iter().zip(ideal).enumerate() {
            let small = group.best(near(ideal, scale, -128..=127), ladder);
            block[192 + g] = small as u8;
            for (i, level) in group.levels(ladder(small)).into_iter().enumerate() {
                let (level, [low, top]) = ((level + 32.0) as u8, Self::places(16 * g + i));
                block[low.0] |= (level & 15) << low.1;
                block[top.0] |= level >> 4 << top.1;
            }
        }
    }
}

impl Format for Q6K {
    const FORM: Form = Form::Int8By256;
    const BYTES: usize = 210;
    const GROUPS: usize = 16;
    const WORDS: usize = 4;
    const BITS: u32 = 6;
    const ZERO: i32 = 32;
    const ENCODE: Option<Encode> = Some(Self::encode);

    fn decode(block: &[u8], values: &mut [f32]) {
        let scale = half(&block[208..]);
        for (at, value) in values.iter_mut().enumerate() {
            let [low, top] = Self::places(at).map(|(byte, bit)| block[byte] >> bit);
            *value = scale * f32::from(block[192 + at / 16] as i8) * (f32::from(low & 15 | (top & 3) << 4) - 32.0);
        }
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let scales = block.words4(192);
        let scale = s.low_f16(s.shr(block.words4(194)[3], 16));
        unrolled!(side in [0, 1] {
            let lows = [block.words8(64 * side), block.words8(64 * side + 32)];
            let tops = block.words8(128 + 32 * side);
            unrolled!(part in [0, 1, 2, 3, 4, 5, 6, 7] {
                let (group, run) = (8 * side + part, part / 2);
                let mut words = scales;
                for i in 0..4 {
                    let at = part % 2 * 4 + i;
                    words[i] = s.or(s.field(lows[run % 2][at], run / 2 * 4, 4, 0), s.field(tops[at], 2 * run, 2, 4));
                }
                let small = s.shr_signed(s.shl(scales[group / 4], 24 - group % 4 * 8), 24);
                sink.group(group, &words, s.mul(scale, s.to_float(small)), s.zero());
            });
        });
    }
}
