//! K blocks of 256 values. `tare-quant` states their layouts.

use super::{Format, Sink, field};
use crate::input::Form;
use crate::simd::{Lanes, Simd};

/// Q4_K, or Q5_K with `FIFTH`.
pub(crate) struct WithMinimums<const FIFTH: bool>;
pub(crate) type Q4K = WithMinimums<false>;
pub(crate) type Q5K = WithMinimums<true>;

#[inline(always)]
fn unsigned_byte<S: Simd>(s: S, word: S::I, byte: usize) -> S::F {
    s.to_float(s.masked(s.shr(word, 8 * byte), 255))
}

impl<const FIFTH: bool> Format for WithMinimums<FIFTH> {
    const FORM: Form = Form::Int8By256;
    const BYTES: usize = if FIFTH { 176 } else { 144 };
    const GROUPS: usize = 8;
    const WORDS: usize = 8;
    const BITS: u32 = if FIFTH { 5 } else { 4 };
    const SHIFTED: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, block: Lanes<S>, sink: &mut impl Sink<S>) {
        let [halves, a, b, c] = block.words4(0);
        let (scale, shift) = (s.low_f16(halves), s.sub(s.zero(), s.low_f16(s.shr(halves, 16))));
        let scales = [field(s, a, 0, 6, 0), s.or(field(s, c, 0, 4, 0), field(s, a, 6, 2, 4))];
        let minimums = [field(s, b, 0, 6, 0), s.or(field(s, c, 4, 4, 0), field(s, b, 6, 2, 4))];
        let fifths = block.words8(16);
        unrolled!(run in [0, 1, 2, 3] {
            let packed = block.words8(Self::BYTES - 128 + 32 * run);
            unrolled!(nibble in [0, 1] {
                let group = 2 * run + nibble;
                let mut words = packed;
                for i in 0..8 {
                    words[i] = field(s, packed[i], 4 * nibble, 4, 0);
                    if FIFTH {
                        words[i] = s.or(words[i], field(s, fifths[i], group, 1, 4));
                    }
                }
                let scale = s.mul(scale, unsigned_byte(s, scales[group / 4], group % 4));
                sink.group(group, &words, scale, s.mul(shift, unsigned_byte(s, minimums[group / 4], group % 4)));
            });
        });
    }
}

pub(crate) struct Q6K;

impl Format for Q6K {
    const FORM: Form = Form::Int8By256;
    const BYTES: usize = 210;
    const GROUPS: usize = 16;
    const WORDS: usize = 4;
    const BITS: u32 = 6;
    const ZERO: i32 = 32;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, block: Lanes<S>, sink: &mut impl Sink<S>) {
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
                    words[i] = s.or(field(s, lows[run % 2][at], run / 2 * 4, 4, 0), field(s, tops[at], 2 * run, 2, 4));
                }
                let small = s.shr_signed(s.shl(scales[group / 4], 24 - group % 4 * 8), 24);
                sink.group(group, &words, s.mul(scale, s.to_float(small)), s.zero());
            });
        });
    }
}
