//! IQ3_XXS and IQ3_S: runs of four values from a grid, with a 4-bit scale for each 32.

use super::codebook::*;
use super::float::half;
use crate::{Block, Form, Format, Grid, Sink, Vector};

static XXS: Grid<256> = Grid::new(include_bytes!("grids/iq3_xxs.u16"), 4);
static SMALL: Grid<512> = Grid::new(include_bytes!("grids/iq3_s.u16"), 4);
const XXS_LEVELS: [i8; 16] = mirrored(&[4, 12, 20, 28, 36, 44, 52, 62]);
const SMALL_LEVELS: [i8; 16] = mirrored(&[1, 3, 5, 7, 9, 11, 13, 15]);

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
    const BYTES: usize = 98;
    const GROUPS: usize = 8;
    const WORDS: usize = 8;
    const BITS: u32 = 7;
    const ZERO: i32 = 64;

    fn decode(block: &[u8], values: &mut [f32]) {
        for (run, values) in values.chunks_exact_mut(4).enumerate() {
            let word = &block[66 + run / 8 * 4..];
            let signs = eight_signs(bits(word, run / 2 % 4 * 7, 7)) >> (run % 2 * 4);
            let scale = half(block) * (0.5 + bits(word, 28, 4) as f32) * 0.5;
            decode_entry(XXS.codes[usize::from(block[2 + run])], signs, &XXS_LEVELS, scale, values);
        }
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let scale = s.mul(s.low_f16(block.words4(0)[0]), s.splat(0.25));
        let lows: [[S::I; 2]; 8] = bytemuck::cast([block.words8(2), block.words8(34)]);
        let rest = block.words8(66);
        let indices = for_each_32(
            #[inline(always)]
            |at| eight_indices::<S, 256>(s, lows[at], s.splat_i(0), 0),
        );
        for group in 0..8 {
            let (codes, signs) = (codes(s, &XXS, &indices[group]), packed_signs(s, rest[group]));
            let words = with_signs(s, codes, signs, &const { bytes(XXS_LEVELS, Self::ZERO) });
            sink.group(group, &words, odd_multiple(s, scale, s.shr(rest[group], 28)), s.zero());
        }
    }
}

/// `scale: f16`, `indices: [u8; 64]`, `index top bits: [u8; 8]`, `signs: [u8; 32]`, `scale nibbles: [u8; 4]`.
/// A value is `scale × (1 + 2 × its group's scale) × level`.
pub struct Iq3S;

impl Format for Iq3S {
    const FORM: Form = Form::Int8By256;
    const BYTES: usize = 110;
    const GROUPS: usize = 8;
    const WORDS: usize = 8;
    const BITS: u32 = 5;
    const ZERO: i32 = 16;

    fn decode(block: &[u8], values: &mut [f32]) {
        for (run, values) in values.chunks_exact_mut(4).enumerate() {
            let index = usize::from(block[2 + run]) | bits(&block[66..], run, 1) << 8;
            let scale = half(block) * (1 + 2 * bits(&block[106..], run / 8 * 4, 4)) as f32;
            decode_entry(SMALL.codes[index], bits(&block[74..], 4 * run, 4), &SMALL_LEVELS, scale, values);
        }
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let (scale, smalls) = (s.low_f16(block.words4(0)[0]), block.words4(94)[3]);
        let lows: [[S::I; 2]; 8] = bytemuck::cast([block.words8(2), block.words8(34)]);
        let (tops, signs) = (block.words4(66), block.words8(74));
        let indices = for_each_32(
            #[inline(always)]
            |at| eight_indices::<S, 512>(s, lows[at], s.shr(tops[at / 4], at % 4 * 8), 1),
        );
        for group in 0..8 {
            let codes = codes(s, &SMALL, &indices[group]);
            let words = with_signs(s, codes, signs[group], &const { bytes(SMALL_LEVELS, Self::ZERO) });
            sink.group(group, &words, odd_multiple(s, scale, s.number(smalls, 4 * group, 4)), s.zero());
        }
    }
}
