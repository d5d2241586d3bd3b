//! Blocks of 32 values. `tare-quant` states their layouts.

use super::{Format, Sink, field};
use crate::input::Form;
use crate::simd::{Lanes, Simd};

/// The 32 nibbles at `offset`, in the order of their values.
#[inline(always)]
fn nibbles<S: Simd>(s: S, block: Lanes<S>, offset: usize) -> [S::I; 8] {
    let packed = block.words4(offset);
    let mut words = [packed[0]; 8];
    for i in 0..8 {
        words[i] = field(s, packed[i % 4], i / 4 * 4, 4, 0);
    }
    words
}

pub(crate) struct Q4_0;

impl Format for Q4_0 {
    const FORM: Form = Form::Int8By32;
    const BYTES: usize = 18;
    const GROUPS: usize = 1;
    const WORDS: usize = 8;
    const BITS: u32 = 4;
    const ZERO: i32 = 8;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, block: Lanes<S>, sink: &mut impl Sink<S>) {
        sink.group(0, &nibbles(s, block, 2), s.low_f16(block.words4(0)[0]), s.zero());
    }
}

pub(crate) struct Q5_0;

impl Format for Q5_0 {
    const FORM: Form = Form::Int8By32;
    const BYTES: usize = 22;
    const GROUPS: usize = 1;
    const WORDS: usize = 8;
    const BITS: u32 = 5;
    const ZERO: i32 = 16;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, block: Lanes<S>, sink: &mut impl Sink<S>) {
        let head = block.words4(0);
        let fifths = s.or(s.shr(head[0], 16), s.shl(head[1], 16));
        let mut words = nibbles(s, block, 6);
        for i in 0..8 {
            // The product puts bit `k` of a nibble at bit 4 of byte `k`.
            let spread = s.mul_i(s.masked(s.shr(fifths, 4 * i), 15), s.splat_i(0x0204_0810));
            words[i] = s.or(words[i], s.masked(spread, 0x1010_1010));
        }
        sink.group(0, &words, s.low_f16(head[0]), s.zero());
    }
}

pub(crate) struct Q8_0;

impl Format for Q8_0 {
    const FORM: Form = Form::Int8By32;
    const BYTES: usize = 34;
    const GROUPS: usize = 1;
    const WORDS: usize = 8;
    const BITS: u32 = 8;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, block: Lanes<S>, sink: &mut impl Sink<S>) {
        let mut words = block.words8(2);
        for i in 0..8 {
            words[i] = s.signed_bytes(words[i]);
        }
        sink.group(0, &words, s.low_f16(block.words4(0)[0]), s.zero());
    }
}
