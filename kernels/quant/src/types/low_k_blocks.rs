//! Q2_K and Q3_K: sixteen groups of 16 values, whose low two bits fill 64 bytes.

use super::float::half;
use crate::rounding::{Group, under_scale, under_scale_and_minimum};
use crate::{Block, Fit, Form, Format, GroupScale, Scales, Sink, Unpacking, Vector};
use std::array::from_fn;

/// Each half of the block is four runs of 32 values, which share 32 bytes.
pub(super) fn pair(pairs: &[u8], at: usize) -> u8 {
    pairs[at / 128 * 32 + at % 32] >> (at / 32 % 4 * 2) & 3
}

fn put_pair(pairs: &mut [u8], at: usize, pair: u8) {
    pairs[at / 128 * 32 + at % 32] |= pair << (at / 32 % 4 * 2);
}

/// The pairs of the four values from `at` on, moved to the bottom of a byte each. All the pairs start at `offset`.
#[inline(always)]
pub(super) fn four_pairs<S: Vector>(s: S, block: impl Block<S>, offset: usize, at: usize) -> S::I {
    s.field(block.word(offset + at / 128 * 32 + at % 32), at / 32 % 4 * 2, 2, 0)
}

/// Takes 32 off each byte, which is under 64. Adding 96 and flipping the top bit does that, and carries into no other byte.
#[inline(always)]
pub(super) fn less_32<S: Vector>(s: S, bytes: S::I) -> S::I {
    s.xor(s.add_i(bytes, s.splat_i(0x6060_6060)), s.splat_i(0x8080_8080))
}

/// `groups: [u8; 16]`, `pairs: [u8; 64]`, `scale: f16`, `minimum: f16`; a value is
/// `scale × its group's low nibble × pair − minimum × the high nibble`.
pub struct Q2K;

impl Q2K {
    fn fit(values: &[f32], importance: &[f32], block: &mut [u8]) {
        block.fill(0);
        let groups: [Group<16>; 16] = from_fn(|g| Group::new(&values[16 * g..], &importance[16 * g..], 0.0..=3.0));
        let fitted = under_scale_and_minimum(groups, 15, &mut block[80..]);
        for (g, (scale, minimum, levels)) in fitted.into_iter().enumerate() {
            block[g] = scale | minimum << 4;
            for (i, level) in levels.into_iter().enumerate() {
                put_pair(&mut block[16..], 16 * g + i, level as u8);
            }
        }
    }
}

impl Format for Q2K {
    const FORM: Form = Form::Int8By256;
    const UNPACKING: Unpacking = Unpacking::Light;
    const BYTES: usize = 84;
    const GROUPS: usize = 16;
    const WORDS: usize = 4;
    const LARGEST: i32 = 3;
    const SHIFTED: bool = true;
    const FIT: Option<Fit> = Some(Self::fit);

    fn decode(block: &[u8], values: &mut [f32]) {
        let (scale, minimum) = (half(&block[80..]), half(&block[82..]));
        for (at, value) in values.iter_mut().enumerate() {
            let (group, level) = (block[at / 16], f32::from(pair(&block[16..], at)));
            *value = scale * f32::from(group & 15) * level - minimum * f32::from(group >> 4);
        }
    }

    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        let [scale, minimum] = s.f16_pair(block.word(80));
        let mut minimums = [s.splat_i(0); 4];
        for i in 0..4 {
            minimums[i] = s.field(block.word(4 * i), 4, 4, 0);
        }
        Scales { scale, shift: s.sub(s.zero(), minimum), minimums }
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        unrolled!(group in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] {
            let scale = GroupScale { bytes: s.field(block.word(group / 4 * 4), 0, 4, 0), byte: group % 4 };
            sink.group(group, scale, inlined!(|i| four_pairs(s, block, 16, 16 * group + 4 * i)));
        });
    }
}

/// `third bits: [u8; 32]`, `pairs: [u8; 64]`, `scale nibbles: [u8; 8]`, `scale top pairs: [u8; 4]`, `scale: f16`;
/// a value is `scale × (its group's six bits − 32) × (three bits − 4)`. Bit `r` of third byte `i` tops value `32r + i`.
pub struct Q3K;

impl Q3K {
    fn fit(values: &[f32], importance: &[f32], block: &mut [u8]) {
        block.fill(0);
        let groups: [Group<16>; 16] = from_fn(|g| Group::new(&values[16 * g..], &importance[16 * g..], -4.0..=3.0));
        let fit = |group: &Group<16>| group.fit_about_zero(group.places(0.15, 6, 7));
        for (g, (small, levels)) in under_scale(groups, fit, -32..=31, &mut block[108..]).into_iter().enumerate() {
            let small = (small + 32) as u8;
            block[96 + g % 8] |= (small & 15) << (g / 8 * 4);
            block[104 + g % 4] |= small >> 4 << (g / 4 * 2);
            for (at, level) in (16 * g..).zip(levels) {
                let level = (level + 4.0) as u8;
                put_pair(&mut block[32..], at, level & 3);
                block[at % 32] |= level >> 2 << (at / 32);
            }
        }
    }
}

impl Format for Q3K {
    const FORM: Form = Form::Int8By256;
    const BYTES: usize = 110;
    const GROUPS: usize = 16;
    const WORDS: usize = 4;
    const ODD_OFFSET: usize = 108;
    const ZERO: i32 = 4;
    const LARGEST: i32 = 4;
    const SIGNED_SCALES: bool = true;
    const FIT: Option<Fit> = Some(Self::fit);

    fn decode(block: &[u8], values: &mut [f32]) {
        let scale = half(&block[108..]);
        for (at, value) in values.iter_mut().enumerate() {
            let g = at / 16;
            let small = block[96 + g % 8] >> (g / 8 * 4) & 15 | (block[104 + g % 4] >> (g / 4 * 2) & 3) << 4;
            let level = pair(&block[32..], at) | (block[at % 32] >> (at / 32) & 1) << 2;
            *value = scale * (f32::from(small) - 32.0) * (f32::from(level) - 4.0);
        }
    }

    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        Scales::only(s, block.odd_f16(108))
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let mut scales = [s.splat_i(0); 4];
        for i in 0..4 {
            let lows = s.field(block.word(96 + i % 2 * 4), i / 2 * 4, 4, 0);
            scales[i] = less_32(s, s.or(lows, s.field(block.word(104), 2 * i, 2, 4)));
        }
        unrolled!(group in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] {
            sink.group(group, GroupScale::among(&scales, group), inlined!(|i| {
                let at = 16 * group + 4 * i;
                s.or(four_pairs(s, block, 32, at), s.field(block.word(at % 32), at / 32, 1, 2))
            }));
        });
    }
}
