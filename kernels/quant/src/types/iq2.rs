//! IQ2_XXS, IQ2_XS and IQ2_S: runs of eight values from a grid. A value is `scale × (½ + a 4-bit scale) ÷ 4 × level`.

use super::codebook::*;
use super::float::half;
use crate::{Block, Form, Format, Grid, Indices, Scales, Sink, Unpacking, Vector};

static XXS: Grid<256> = Grid::new(include_bytes!("grids/iq2_xxs.u16"), 8);
static XS: Grid<512> = Grid::new(include_bytes!("grids/iq2_xs.u16"), 8);
static SMALL: Grid<1024> = Grid::new(include_bytes!("grids/iq2_s.u16"), 8);
const LEVELS: [i8; 16] = mirrored(&[8, 25, 43]);
const ZERO: i32 = 64;
const LEVEL_BYTES: [u8; 16] = bytes(LEVELS, ZERO);

fn decode_run(block: &[u8], entry: u64, signs: usize, small: usize, values: &mut [f32]) {
    decode_entry(entry, signs, &LEVELS, half(block) * (0.5 + small as f32) * 0.25, values);
}

#[inline(always)]
fn eighth_of_scale<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
    Scales::only(s, s.mul(block.odd_f16(0), s.splat(0.125)))
}

/// Gives the sink the 32 values from `32 × at` on, as two groups whose scales are the low nibbles of `smalls`.
#[inline(always)]
fn two_groups<S: Vector>(s: S, sink: &mut impl Sink<S>, at: usize, words: &[S::I; 8], smalls: S::I) {
    sink.group(2 * at, odd_scale(s, s.number(smalls, 0, 4)), inlined!(|i| words[i]));
    sink.group(2 * at + 1, odd_scale(s, s.number(smalls, 4, 4)), inlined!(|i| words[4 + i]));
}

/// `scale: f16`, then for each 32 values `indices: [u8; 4]` and a word of four times seven signs under their scale.
pub struct Iq2Xxs;

impl Format for Iq2Xxs {
    const FORM: Form = Form::Int8By256;
    const UNPACKING: Unpacking = Unpacking::Heavy;
    const BYTES: usize = 66;
    const GROUPS: usize = 8;
    const WORDS: usize = 8;
    const ZERO: i32 = ZERO;
    const LARGEST: i32 = 43;

    fn decode(block: &[u8], values: &mut [f32]) {
        for (run, values) in values.chunks_exact_mut(8).enumerate() {
            let group = &block[2 + run / 4 * 8..];
            let signs = eight_signs(bits(group, 32 + run % 4 * 7, 7));
            decode_run(block, XXS.codes[usize::from(group[run % 4])], signs, bits(group, 60, 4), values);
        }
    }

    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        eighth_of_scale(s, block)
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let indices = for_each_32(inlined!(|at| four_indices::<S, 256>(s, block.word(2 + 8 * at), s.splat_i(0), 0)));
        for group in 0..8 {
            let rest = block.word(6 + 8 * group);
            let words = with_signs(s, four_eights(s, &XXS, &indices[group]), packed_signs(s, rest), &LEVEL_BYTES);
            sink.group(group, odd_scale(s, s.shr(rest, 28)), inlined!(|i| words[i]));
        }
    }
}

/// `scale: f16`, `runs: [u16; 32]` of a 9-bit index under seven signs, then a nibble of scale for each 16 values.
pub struct Iq2Xs;

impl Format for Iq2Xs {
    const FORM: Form = Form::Int8By256;
    const UNPACKING: Unpacking = Unpacking::Heavy;
    const BYTES: usize = 74;
    const GROUPS: usize = 16;
    const WORDS: usize = 4;
    const ZERO: i32 = ZERO;
    const LARGEST: i32 = 43;

    fn decode(block: &[u8], values: &mut [f32]) {
        for (run, values) in values.chunks_exact_mut(8).enumerate() {
            let (index, signs) = (bits(&block[2..], 16 * run, 9), eight_signs(bits(&block[2..], 16 * run + 9, 7)));
            decode_run(block, XS.codes[index], signs, bits(&block[66..], run / 2 * 4, 4), values);
        }
    }

    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        eighth_of_scale(s, block)
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let runs = inlined!(|at| [block.word(2 + 8 * at), block.word(6 + 8 * at)]);
        let indices = for_each_32(inlined!(|at| [Indices::new(s, runs(at)[0]), Indices::new(s, runs(at)[1])]));
        for at in 0..8 {
            let [a, b] = runs(at);
            let [front, back] = &indices[at];
            let codes = bytemuck::cast([s.codes_of_eights(&XS, front), s.codes_of_eights(&XS, back)]);
            let low = s.or(s.number(a, 9, 7), s.masked(s.shr(a, 17), 0x7f00));
            let high = s.or(s.masked(s.shl(b, 7), 0x007f_0000), s.masked(s.shr(b, 1), 0x7f00_0000));
            let words = with_signs(s, codes, with_parity(s, s.or(low, high)), &LEVEL_BYTES);
            two_groups(s, sink, at, &words, byte_at(s, block, 66, at));
        }
    }
}

/// `scale: f16`, `indices: [u8; 32]`, `signs: [u8; 32]`, `index top pairs: [u8; 8]`, then a nibble of scale for each
/// 16 values.
pub struct Iq2S;

impl Format for Iq2S {
    const FORM: Form = Form::Int8By256;
    const UNPACKING: Unpacking = Unpacking::Heavy;
    const BYTES: usize = 82;
    const GROUPS: usize = 16;
    const WORDS: usize = 4;
    const ZERO: i32 = ZERO;
    const LARGEST: i32 = 43;

    fn decode(block: &[u8], values: &mut [f32]) {
        for (run, values) in values.chunks_exact_mut(8).enumerate() {
            let index = usize::from(block[2 + run]) | bits(&block[66..], 2 * run, 2) << 8;
            decode_run(block, SMALL.codes[index], block[34 + run].into(), bits(&block[74..], run / 2 * 4, 4), values);
        }
    }

    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        eighth_of_scale(s, block)
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let indices = for_each_32(inlined!(|at| four_indices::<S, 1024>(
            s,
            block.word(2 + 4 * at),
            byte_at(s, block, 66, at),
            2
        )));
        for at in 0..8 {
            let words = with_signs(s, four_eights(s, &SMALL, &indices[at]), block.word(34 + 4 * at), &LEVEL_BYTES);
            two_groups(s, sink, at, &words, byte_at(s, block, 74, at));
        }
    }
}
