//! IQ4_NL and IQ4_XS: nibbles, packed as in Q4_0, that pick from sixteen unevenly spaced levels.

use super::codebook::bytes;
use super::float::{half, put_half};
use super::low_k_blocks::less_32;
use super::small_blocks::{nibble, nibbles, put_nibbles};
use crate::rounding::{Group, Ladder, Levels, under_scale};
use crate::{Block, Fit, Form, Format, GroupScale, Scales, Sink, Vector};

const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// The nearest level's nibble, for each half of a unit from −128 on. Every border between two levels is at such a half.
const NEAREST: [u8; 512] = {
    let mut nearest = [0; 512];
    let (mut half, mut code) = (0, 0);
    while half < 512 {
        if code < 15 && half as i32 - 256 >= LEVELS[code] as i32 + LEVELS[code + 1] as i32 {
            code += 1;
        }
        nearest[half] = code as u8;
        half += 1;
    }
    nearest
};

fn nearest_nibble(place: f32) -> u8 {
    NEAREST[((2.0 * place + 256.0) as i32).clamp(0, 511) as usize]
}

struct Uneven;

impl Levels for Uneven {
    fn ends(&self) -> [f32; 2] {
        [LEVELS[0].into(), LEVELS[15].into()]
    }

    #[inline(always)]
    fn nearest(&self, place: f32) -> f32 {
        LEVELS[usize::from(nearest_nibble(place)) % 16].into()
    }
}

fn fit_group(group: &Group<32, Uneven>) -> Ladder {
    group.fit_about_zero(group.places(3.0, 6, 4))
}

pub(super) fn decode_group(packed: &[u8], levels: &[i8; 16], scale: f32, values: &mut [f32]) {
    for (i, value) in values.iter_mut().enumerate() {
        *value = scale * f32::from(levels[usize::from(nibble(packed, i))]);
    }
}

#[inline(always)]
fn signed_levels<S: Vector>(s: S, block: impl Block<S>, offset: usize, i: usize) -> S::I {
    s.lookup_bytes(&const { bytes(LEVELS, S::SIGNED_BIAS) }, nibbles(s, block, offset, i))
}

/// `scale: f16`, `nibbles: [u8; 16]`; a value is `scale × level`.
pub struct Iq4Nl;

impl Format for Iq4Nl {
    const FORM: Form = Form::Int8By32;
    const BYTES: usize = 18;
    const GROUPS: usize = 1;
    const WORDS: usize = 8;
    const LARGEST: i32 = 127;
    const SIGNED: bool = true;
    const FIT: Option<Fit> = Some(|values, importance, block| {
        let group = Group::new(values, importance, Uneven);
        let step = put_half(block, fit_group(&group).step);
        put_nibbles(&mut block[2..], group.levels(Ladder { step, base: 0.0 }).map(nearest_nibble));
    });

    fn decode(block: &[u8], values: &mut [f32]) {
        decode_group(&block[2..], &LEVELS, half(block), values);
    }

    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        Scales::only(s, block.odd_f16(0))
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        sink.only_group(s, inlined!(|i| signed_levels(s, block, 2, i)));
    }
}

/// `scale: f16`, `scale top pairs: u16`, `scale nibbles: u32`, then 16 bytes of nibbles for each of eight groups;
/// a value is `scale × (its group's six bits − 32) × level`.
pub struct Iq4Xs;

impl Format for Iq4Xs {
    const FORM: Form = Form::Int8By256;
    const BYTES: usize = 136;
    const GROUPS: usize = 8;
    const WORDS: usize = 8;
    const LARGEST: i32 = 127;
    const SIGNED: bool = true;
    const SIGNED_SCALES: bool = true;
    const FIT: Option<Fit> = Some(|values, importance, block| {
        block.fill(0);
        let groups: [_; 8] = std::array::from_fn(|g| Group::new(&values[32 * g..], &importance[32 * g..], Uneven));
        for (g, (small, levels)) in under_scale(groups, fit_group, -32..=31, block).into_iter().enumerate() {
            let small = (small + 32) as u8;
            block[4 + g / 2] |= (small & 15) << (g % 2 * 4);
            block[2 + g / 4] |= small >> 4 << (g % 4 * 2);
            put_nibbles(&mut block[8 + 16 * g..], levels.map(nearest_nibble));
        }
    });

    fn decode(block: &[u8], values: &mut [f32]) {
        for (g, values) in values.chunks_exact_mut(32).enumerate() {
            let small = block[4 + g / 2] >> (g % 2 * 4) & 15 | (block[2 + g / 4] >> (g % 4 * 2) & 3) << 4;
            decode_group(&block[8 + 16 * g..], &LEVELS, half(block) * (f32::from(small) - 32.0), values);
        }
    }

    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        Scales::only(s, s.low_f16(block.word(0)))
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        // The scales of the even groups, and those of the odd ones.
        let tops = s.shr(block.word(0), 16);
        let tops = s.masked(s.or(tops, s.shl(tops, 8)), 0x00ff_00ff);
        let tops = s.or(tops, s.shl(tops, 4));
        let even = less_32(s, s.or(s.field(block.word(4), 0, 4, 0), s.field(tops, 0, 2, 4)));
        let odd = less_32(s, s.or(s.field(block.word(4), 4, 4, 0), s.field(tops, 2, 2, 4)));
        unrolled!(group in [0, 1, 2, 3, 4, 5, 6, 7] {
            let scale = GroupScale { bytes: [even, odd][group % 2], byte: group / 2 };
            sink.group(group, scale, inlined!(|i| signed_levels(s, block, 8 + 16 * group, i)));
        });
    }
}
