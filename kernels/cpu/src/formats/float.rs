//! Plain floats, sixteen words to a group.

use super::{Format, Sink};
use crate::input::Form;
use crate::simd::{Lanes, Simd};

/// Words that multiply their inputs as they are stored.
pub(crate) struct Direct<const PAIRS: bool>;
pub(crate) type F32 = Direct<false>;
pub(crate) type Bf16Pairs = Direct<true>;

impl<const PAIRS: bool> Format for Direct<PAIRS> {
    const FORM: Form = if PAIRS { Form::Bf16 } else { Form::F32 };
    const BYTES: usize = 64;
    const GROUPS: usize = 1;
    const WORDS: usize = 16;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, block: Lanes<S>, sink: &mut impl Sink<S>) {
        let (front, back) = (block.words8(0), block.words8(32));
        let mut words = [front[0]; 16];
        for i in 0..8 {
            (words[i], words[i + 8]) = (front[i], back[i]);
        }
        sink.group(0, &words, s.zero(), s.zero());
    }
}

/// 16-bit floats widened to f32.
pub(crate) struct Widened<const BRAIN: bool>;
pub(crate) type F16 = Widened<false>;
pub(crate) type Bf16 = Widened<true>;

impl<const BRAIN: bool> Format for Widened<BRAIN> {
    const FORM: Form = Form::F32;
    const BYTES: usize = 32;
    const GROUPS: usize = 1;
    const WORDS: usize = 16;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, block: Lanes<S>, sink: &mut impl Sink<S>) {
        let pairs = block.words8(0);
        let mut words = [pairs[0]; 16];
        for i in 0..8 {
            let [low, high] =
                if BRAIN { s.bf16_pair(pairs[i]) } else { [s.low_f16(pairs[i]), s.low_f16(s.shr(pairs[i], 16))] };
            (words[2 * i], words[2 * i + 1]) = (s.bits(low), s.bits(high));
        }
        sink.group(0, &words, s.zero(), s.zero());
    }
}
