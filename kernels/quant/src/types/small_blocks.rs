//! Blocks of 32 evenly spaced levels behind one f16 scale.

use super::float::{half, put_half};
use crate::rounding::{Group, Ladder, inverse, peak};
use crate::{Block, Encode, Fit, Form, Format, Scales, Sink, Unpacking, Vector};

/// Byte `i` of sixteen holds value `i` in its low nibble and value `i + 16` in its high one.
pub(super) fn nibble(packed: &[u8], i: usize) -> u8 {
    packed[i % 16] >> (i / 16 * 4) & 15
}

pub(super) fn put_nibbles(packed: &mut [u8], levels: [u8; 32]) {
    for (i, byte) in packed[..16].iter_mut().enumerate() {
        *byte = levels[i] & 15 | levels[i + 16] << 4;
    }
}

/// Word `i` of the same 32 nibbles, once they are a byte each in the order of their values.
#[inline(always)]
pub(super) fn nibbles<S: Vector>(s: S, block: impl Block<S>, offset: usize, i: usize) -> S::I {
    s.field(block.word(offset + i % 4 * 4), i / 4 * 4, 4, 0)
}

/// `scale: f16`, `minimum: f16` with `MINIMUM`, `fifth bits: u32` with `FIFTH`, `nibbles: [u8; 16]`.
/// A value is `scale × level + minimum`, or without a minimum, `scale × (level − the middle level)`.
pub struct Nibbles<const FIFTH: bool, const MINIMUM: bool>;
pub type Q4_0 = Nibbles<false, false>;
pub type Q4_1 = Nibbles<false, true>;
pub type Q5_0 = Nibbles<true, false>;
pub type Q5_1 = Nibbles<true, true>;

impl<const FIFTH: bool, const MINIMUM: bool> Nibbles<FIFTH, MINIMUM> {
    const BITS: u32 = if FIFTH { 5 } else { 4 };
    const FIFTHS: usize = if MINIMUM { 4 } else { 2 };
    const NIBBLES: usize = Self::FIFTHS + if FIFTH { 4 } else { 0 };

    fn encode(values: &[f32], block: &mut [u8]) {
        let top = (1 << Self::BITS) - 1u8;
        let (scale, low) = if MINIMUM {
            let (low, high) = values.iter().fold((f32::MAX, f32::MIN), |(low, high), &x| (low.min(x), high.max(x)));
            put_half(&mut block[2..], low);
            ((high - low) / f32::from(top), low)
        } else {
            // The value furthest from zero takes level 0, the longer end of the lopsided range.
            (peak(values) / -(Self::ZERO as f32), 0.0)
        };
        put_half(block, scale);
        let levels: [u8; 32] =
            std::array::from_fn(|i| (((values[i] - low) * inverse(scale) + (Self::ZERO as f32 + 0.5)) as u8).min(top));
        Self::put_levels(block, levels);
    }

    fn fit(values: &[f32], importance: &[f32], block: &mut [u8]) {
        let (zero, count) = (Self::ZERO as f32, (1 << Self::BITS) as f32);
        let group = Group::<32>::new(values, importance, -zero..=count - 1.0 - zero);
        let ideal = if MINIMUM { group.fit_with_base() } else { group.fit_about_zero(group.places(0.125, 10, 10)) };
        let base = if MINIMUM { put_half(&mut block[2..], ideal.base) } else { 0.0 };
        let levels = group.levels(Ladder { step: put_half(block, ideal.step), base });
        Self::put_levels(block, levels.map(|level| (level + zero) as u8));
    }

    fn put_levels(block: &mut [u8], levels: [u8; 32]) {
        put_nibbles(&mut block[Self::NIBBLES..], levels);
        if FIFTH {
            let fifths = levels.iter().rev().fold(0u32, |bits, level| bits << 1 | u32::from(level >> 4));
            block[Self::FIFTHS..][..4].copy_from_slice(&fifths.to_le_bytes());
        }
    }
}

impl<const FIFTH: bool, const MINIMUM: bool> Format for Nibbles<FIFTH, MINIMUM> {
    const FORM: Form = Form::Int8By32;
    const BYTES: usize = Self::NIBBLES + 16;
    const GROUPS: usize = 1;
    const WORDS: usize = 8;
    const ZERO: i32 = if MINIMUM { 0 } else { 1 << (Self::BITS - 1) };
    const LARGEST: i32 = if MINIMUM { (1 << Self::BITS) - 1 } else { Self::ZERO };
    const SHIFTED: bool = MINIMUM;
    const ENCODE: Option<Encode> = Some(Self::encode);
    const FIT: Option<Fit> = Some(Self::fit);

    fn decode(block: &[u8], values: &mut [f32]) {
        let (scale, minimum) = (half(block), half(&block[2..]));
        for (i, value) in values.iter_mut().enumerate() {
            let fifth = if FIFTH { block[Self::FIFTHS + i / 8] >> (i % 8) & 1 } else { 0 };
            let level = f32::from(nibble(&block[Self::NIBBLES..], i) | fifth << 4);
            *value = if MINIMUM { scale * level + minimum } else { scale * (level - Self::ZERO as f32) };
        }
    }

    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        if MINIMUM {
            let [scale, shift] = s.f16_pair(block.word(0));
            Scales { shift, ..Scales::only(s, scale) }
        } else {
            Scales::only(s, block.odd_f16(0))
        }
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let word = inlined!(|i| {
            let low = nibbles(s, block, Self::NIBBLES, i);
            if FIFTH { s.or(low, s.bit_to_each_byte(block.word(Self::FIFTHS), 4 * i, 4)) } else { low }
        });
        sink.only_group(s, word);
    }
}

/// `scale: f16`, `steps: [i8; 32]`; a value is `scale × step`.
pub struct Q8_0;

impl Format for Q8_0 {
    const FORM: Form = Form::Int8By32;
    const UNPACKING: Unpacking = Unpacking::Light;
    const BYTES: usize = 34;
    const GROUPS: usize = 1;
    const WORDS: usize = 8;
    const LARGEST: i32 = 128;
    const SIGNED: bool = true;
    const ENCODE: Option<Encode> = Some(|values, block| {
        let scale = crate::largest_size(values) / 127.0;
        put_half(block, scale);
        for (step, value) in block[2..].iter_mut().zip(values) {
            // This is `round`, which would be a call for each value.
            let steps = value * inverse(scale);
            *step = (steps + 0.5f32.next_down().copysign(steps)) as i8 as u8;
        }
    });

    fn decode(block: &[u8], values: &mut [f32]) {
        let scale = half(block);
        for (value, &step) in values.iter_mut().zip(&block[2..]) {
            *value = scale * f32::from(step as i8);
        }
    }

    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        Scales::only(s, block.odd_f16(0))
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        sink.only_group(s, inlined!(|i| s.signed_bytes(block.word(2 + 4 * i))));
    }
}
