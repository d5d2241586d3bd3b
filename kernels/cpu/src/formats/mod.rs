//! Weight formats as the matrix kernels read them.
//!
//! A vector's lanes are rows of the matrix. A format transposes one block of each row into *groups*: a few
//! words a lane under one scale. Decode multiplies them at once; prefill parks them in a panel and reuses it.
//! Both add the same terms in the same order, so a row's result does not depend on how many tokens ride along.

mod float;
mod k_blocks;
mod small_blocks;

pub(crate) use float::{Bf16, Bf16Pairs, F16, F32};
pub(crate) use k_blocks::{Q4K, Q5K, Q6K};
pub(crate) use small_blocks::{Q4_0, Q5_0, Q8_0};

use crate::input::Form;
use crate::simd::{Lanes, Simd};

pub(crate) trait Format {
    /// The form of input that its words multiply.
    const FORM: Form;
    /// Bytes and groups in what one call of [`Self::unpack`] reads.
    const BYTES: usize;
    const GROUPS: usize;
    /// Words in a group.
    const WORDS: usize;
    /// For integer forms, a weight is `scale × (byte − ZERO) + shift`. Bytes are unsigned and under `2^BITS`,
    /// or signed when `BITS` is 8.
    const BITS: u32 = 0;
    const ZERO: i32 = 0;
    const SHIFTED: bool = false;

    /// Gives the sink every group of a block, in order.
    fn unpack<S: Simd>(s: S, block: Lanes<S>, sink: &mut impl Sink<S>);
}

pub(crate) trait Sink<S: Simd> {
    fn group(&mut self, index: usize, words: &[S::I], scale: S::F, shift: S::F);
}

/// Evaluates `$body` with `$format` naming the kernel format of a block type, or `$otherwise` when it has none.
macro_rules! with_format {
    ($kind:expr, $bf16:expr, |$format:ident| $body:expr, $otherwise:expr) => {
        with_format!(@arms $kind, $format, $body, $otherwise,
            F32 => F32, F16 => F16, BF16 if $bf16 => Bf16Pairs, BF16 => Bf16,
            Q4_0 => Q4_0, Q5_0 => Q5_0, Q8_0 => Q8_0, Q4_K => Q4K, Q5_K => Q5K, Q6_K => Q6K)
    };
    (@arms $kind:expr, $format:ident, $body:expr, $otherwise:expr, $($block:ident $(if $when:expr)? => $name:ident),*) => {
        match $kind {
            $(tare_quant::BlockType::$block $(if $when)? => {
                type $format = $crate::formats::$name;
                $body
            })*
            _ => $otherwise,
        }
    };
}
pub(crate) use with_format;

/// Bits `from..from + count` of each byte, moved to start at bit `to`.
#[inline(always)]
fn field<S: Simd>(s: S, word: S::I, from: usize, count: usize, to: usize) -> S::I {
    let moved = if from >= to { s.shr(word, from - to) } else { s.shl(word, to - from) };
    s.masked(moved, (((1 << count) - 1) << to) * 0x0101_0101)
}
