//! Plain little-endian floats, sixteen words to a group.

use crate::{Block, Encode, Form, Format, Sink, Unpacking, Vector};
use half::{bf16, f16};

/// The f16 in the first two bytes.
pub(crate) fn half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// Stores `value` as an f16 in the first two bytes, and returns what they then hold.
pub(crate) fn put_half(bytes: &mut [u8], value: f32) -> f32 {
    bytes[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
    half(bytes)
}

fn decode<const N: usize>(bytes: &[u8], values: &mut [f32], read: impl Fn([u8; N]) -> f32) {
    for (value, stored) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = read(*stored);
    }
}

fn encode<const N: usize>(values: &[f32], bytes: &mut [u8], write: impl Fn(f32) -> [u8; N]) {
    for (value, stored) in values.iter().zip(bytes.as_chunks_mut().0) {
        *stored = write(*value);
    }
}

/// Words that multiply their inputs as they are stored.
pub struct Direct<const PAIRS: bool>;
pub type F32 = Direct<false>;
/// BF16, for a processor that multiplies it in pairs.
pub type Bf16Pairs = Direct<true>;

impl<const PAIRS: bool> Format for Direct<PAIRS> {
    const FORM: Form = if PAIRS { Form::Bf16 } else { Form::F32 };
    const UNPACKING: Unpacking = Unpacking::Light;
    const BYTES: usize = 64;
    const GROUPS: usize = 1;
    const WORDS: usize = 16;
    const ENCODE: Option<Encode> =
        if PAIRS { Bf16::ENCODE } else { Some(|values, bytes| encode(values, bytes, f32::to_le_bytes)) };

    fn decode(bytes: &[u8], values: &mut [f32]) {
        if PAIRS { Bf16::decode(bytes, values) } else { decode(bytes, values, f32::from_le_bytes) }
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        sink.only_group(s, inlined!(|i| block.word(4 * i)));
    }
}

/// 16-bit floats, widened to f32.
pub struct Widened<const BRAIN: bool>;
pub type F16 = Widened<false>;
pub type Bf16 = Widened<true>;

impl<const BRAIN: bool> Format for Widened<BRAIN> {
    const FORM: Form = Form::F32;
    const BYTES: usize = 32;
    const GROUPS: usize = 1;
    const WORDS: usize = 16;
    const ENCODE: Option<Encode> = Some(|values, bytes| {
        encode(values, bytes, |x| if BRAIN { bf16::from_f32(x).to_le_bytes() } else { f16::from_f32(x).to_le_bytes() })
    });

    fn decode(bytes: &[u8], values: &mut [f32]) {
        decode(bytes, values, |stored| if BRAIN { bf16::from_le_bytes(stored).to_f32() } else { half(&stored) });
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let word = inlined!(|i| {
            let both = block.word(i / 2 * 4);
            s.bits(if BRAIN { s.bf16_pair(both) } else { s.f16_pair(both) }[i % 2])
        });
        sink.only_group(s, word);
    }
}
