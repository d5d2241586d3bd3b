//! IQ3_XXS and IQ3_S: runs of four values from a grid, with a 4-bit scale for each 32.

use super::codebook::*;
use super::float::half;
use crate::{Block, Form, Format, Grid, Scales, Sink, Unpacking, Vector};

static XXS: Grid<256> = Grid::new(include_bytes!("grids/iq3_xxs.u16"), 4);
static SMALL: Grid<512> = Grid::new(include_bytes!("grids/iq3_s.u16"), 4);
const XXS_LEVELS: [i8; 16] = mirrored(&[4, 12, 20, 28, 36, 44, 52, 62]);
const SMALL_LEVELS: [i8; 16] = mirrored(&[1, 3, 5, 7, 9, 11, 13, 15]);

/// The low bytes of the eight indices of the 32 values from `32 × at` on.
#[inline(always)]
fn lows<S: Vector>(block: impl Block<S>, at: usize) -> [S::I; 2] {
    [block.word(2 + 8 * at), block.word(6 + 8 * at)]
}

/// [`four_indices`] for each of two words.
#[inline(always)]
fn eight_indices<S: Vector, const N: usize>(s: S, lows: [S::I; 2], tops: S::I, step: usize) -> [Four<S, N>; 2] {
    [four_indices::<S, N>(s, lows[0], tops, step), four_indices::<S, N>(s, lows[1], s.shr(tops, 4 * step), step)]
}

/// The codes of the entries that they pick.
#[inline(always)]
fn codes<S: Vector, const N: usize>(s: S, grid: &Grid<N>, indices: &[Four<S, N>; 2]) -> [S::I; 8] {
    let mut codes = [[s.splat_i(0); 4]; 2];
    for side in 0..2 {
        let [a, c] = s.codes_of_fours(grid, &indices[side][0]);
        let [b, d] = s.codes_of_fours(grid, &indices[side][1]);
        codes[side] = [a, b, c, d];
    }
    bytemuck::cast(codes)
}

/// `scale: f16`, `indices: [u8; 64]`, then for each 32 values a word of four times seven signs under their scale.
/// A value is `scale × (½ + its group's scale) ÷ 2 × level`.
pub struct Iq3Xxs;

impl Format for Iq3Xxs {
    const FORM: Form = Form::Int8By256;
    const UNPACKING: Unpacking = Unpacking::Heavy;
    const BYTES: usize = 98;
    const GROUPS: usize = 8;
    const WORDS: usize = 8;
    const ZERO: i32 = 64;
    const LARGEST: i32 = 62;

    fn decode(block: &[u8], values: &mut [f32]) {
        for (run, values) in values.chunks_exact_mut(4).enumerate() {
            let word = &block[66 + run / 8 * 4..];
            let signs = eight_signs(bits(word, run / 2 % 4 * 7, 7)) >> (run % 2 * 4);
            let scale = half(block) * (0.5 + bits(word, 28, 4) as f32) * 0.5;
            decode_entry(XXS.codes[usize::from(block[2 + run])], signs, &XXS_LEVELS, scale, values);
        }
    }

    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        Scales::only(s, s.mul(block.odd_f16(0), s.splat(0.25)))
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let indices = for_each_32(inlined!(|at| eight_indices::<S, 256>(s, lows(block, at), s.splat_i(0), 0)));
        for group in 0..8 {
            let rest = block.word(66 + 4 * group);
            let codes = codes(s, &XXS, &indices[group]);
            let words = with_signs(s, codes, packed_signs(s, rest), &const { bytes(XXS_LEVELS, Self::ZERO) });
            sink.group(group, odd_scale(s, s.shr(rest, 28)), inlined!(|i| words[i]));
        }
    }
}

/// `scale: f16`, `indices: [u8; 64]`, `index top bits: [u8; 8]`, `signs: [u8; 32]`, `scale nibbles: [u8; 4]`.
/// A value is `scale × (1 + 2 × its group's scale) × level`.
pub struct Iq3S;

impl Format for Iq3S {
    const FORM: Form = Form::Int8By256;
    const UNPACKING: Unpacking = Unpacking::Heavy;
    const BYTES: usize = 110;
    const GROUPS: usize = 8;
    const WORDS: usize = 8;
    const ZERO: i32 = 32;
    const LARGEST: i32 = 15;

    fn decode(block: &[u8], values: &mut [f32]) {
        for (run, values) in values.chunks_exact_mut(4).enumerate() {
            let index = usize::from(block[2 + run]) | bits(&block[66..], run, 1) << 8;
            let scale = half(block) * (1 + 2 * bits(&block[106..], run / 8 * 4, 4)) as f32;
            decode_entry(SMALL.codes[index], bits(&block[74..], 4 * run, 4), &SMALL_LEVELS, scale, values);
        }
    }

    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        Scales::only(s, block.odd_f16(0))
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let indices =
            for_each_32(inlined!(|at| eight_indices::<S, 512>(s, lows(block, at), byte_at(s, block, 66, at), 1)));
        for group in 0..8 {
            let codes = codes(s, &SMALL, &indices[group]);
            let words = with_signs(s, codes, block.word(74 + 4 * group), &const { bytes(SMALL_LEVELS, Self::ZERO) });
            sink.group(group, odd_scale(s, s.number(block.word(106), 4 * group, 4)), inlined!(|i| words[i]));
        }
    }
}
