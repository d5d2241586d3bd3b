//! Q2_K and Q3_K: sixteen groups of 16 values, whose low two bits fill 64 bytes.

use super::float::half;
use crate::{Block, Form, Format, Sink, Vector};

/// Each half of the block is four runs of 32 values, which share 32 bytes.
fn pair(pairs: &[u8], at: usize) -> u8 {
    pairs[at / 128 * 32 + at % 32] >> (at / 32 % 4 * 2) & 3
}

/// The pairs of one of the eight groups in a half of the block.
#[inline(always)]
fn pairs<S: Vector>(s: S, packed: &[S::I; 8], part: usize) -> [S::I; 4] {
    let mut words = [packed[0]; 4];
    for i in 0..4 {
        words[i] = s.field(packed[part % 2 * 4 + i], part / 2 * 2, 2, 0);
    }
    words
}

/// `groups: [u8; 16]`, `pairs: [u8; 64]`, `scale: f16`, `minimum: f16`; a value is
/// `scale × its group's low nibble × pair − minimum × the high nibble`.
pub struct Q2K;

impl Format for Q2K {
    const FORM: Form = Form::Int8By256;
    const BYTES: usize = 84;
    const GROUPS: usize = 16;
    const WORDS: usize = 4;
    const BITS: u32 = 2;
    const SHIFTED: bool = true;

    fn decode(block: &[u8], values: &mut [f32]) {
        let (scale, minimum) = (half(&block[80..]), half(&block[82..]));
        for (at, value) in values.iter_mut().enumerate() {
            let (group, level) = (block[at / 16], f32::from(pair(&block[16..], at)));
            *value = scale * f32::from(group & 15) * level - minimum * f32::from(group >> 4);
        }
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let (groups, halves) = (block.words4(0), block.words4(68)[3]);
        let (scale, shift) = (s.low_f16(halves), s.sub(s.zero(), s.low_f16(s.shr(halves, 16))));
        unrolled!(side in [0, 1] {
            let packed = block.words8(16 + 32 * side);
            unrolled!(part in [0, 1, 2, 3, 4, 5, 6, 7] {
                let group = 8 * side + part;
                let scale = s.mul(scale, s.to_float(s.number(groups[group / 4], group % 4 * 8, 4)));
                let shift = s.mul(shift, s.to_float(s.number(groups[group / 4], group % 4 * 8 + 4, 4)));
                sink.group(group, &pairs(s, &packed, part), scale, shift);
            });
        });
    }
}

/// `third bits: [u8; 32]`, `pairs: [u8; 64]`, `scale nibbles: [u8; 8]`, `scale top pairs: [u8; 4]`, `scale: f16`;
/// a value is `scale × (its group's six bits − 32) × (three bits − 4)`. Bit `r` of third byte `i` tops value `32r + i`.
pub struct Q3K;

impl Format for Q3K {
    const FORM: Form = Form::Int8By256;
    const BYTES: usize = 110;
    const GROUPS: usize = 16;
    const WORDS: usize = 4;
    const BITS: u32 = 3;
    const ZERO: i32 = 4;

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
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let (thirds, tail) = (block.words8(0), block.words4(92));
        let scale = s.low_f16(s.shr(block.words4(94)[3], 16));
        unrolled!(side in [0, 1] {
            let packed = block.words8(32 + 32 * side);
            unrolled!(part in [0, 1, 2, 3, 4, 5, 6, 7] {
                let (group, mut words) = (8 * side + part, pairs(s, &packed, part));
                for i in 0..4 {
                    words[i] = s.or(words[i], s.field(thirds[part % 2 * 4 + i], group / 2, 1, 2));
                }
                let smalls = s.or(s.field(tail[1 + part / 4], 4 * side, 4, 0), s.field(tail[3], group / 4 * 2, 2, 4));
                let small = s.sub(s.to_float(s.number(smalls, group % 4 * 8, 8)), s.splat(32.0));
                sink.group(group, &words, s.mul(scale, small), s.zero());
            });
        });
    }
}
