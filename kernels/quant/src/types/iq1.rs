//! IQ1_S and IQ1_M: runs of eight values from a grid of −1, 0 and 1, all moved up by ⅛, or down if a sign bit is set.
//! A value is that, times `scale × (1 + 2 × a 3-bit scale)`.

use super::codebook::*;
use super::float::half;
use crate::{Block, Form, Format, Grid, Scales, Sink, Unpacking, Vector};

static GRID: Grid<2048> = Grid::new(include_bytes!("grids/iq1.u16"), 8);
const EIGHTHS: [i8; 16] = [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0];
const ZERO: i32 = 32;

fn decode_run(scale: f32, index: usize, down: usize, small: usize, values: &mut [f32]) {
    decode_entry(GRID.codes[index], 255 * down, &EIGHTHS, scale * (1 + 2 * small) as f32 / 8.0, values);
}

/// The bytes for four runs. Run `k`'s sign is bit `downs[k]` of `tops`.
#[inline(always)]
fn four_runs<S: Vector>(s: S, indices: &Four<S, 2048>, tops: S::I, downs: [usize; 4]) -> [S::I; 8] {
    let mut words = four_eights(s, &GRID, indices);
    for i in 0..8 {
        let down = s.masked(s.shr_signed(s.shl(tops, 31 - downs[i / 2]), 31), 0x0808_0808);
        words[i] = s.lookup_bytes(&const { bytes(EIGHTHS, ZERO) }, s.or(words[i], down));
    }
    words
}

/// `scale: f16`, `indices: [u8; 32]`, then for each 32 values a `u16`: four times three top bits of an index, three
/// bits of scale, and the sign.
pub struct Iq1S;

impl Format for Iq1S {
    const FORM: Form = Form::Int8By256;
    const UNPACKING: Unpacking = Unpacking::Heavy;
    const BYTES: usize = 50;
    const GROUPS: usize = 8;
    const WORDS: usize = 8;
    const ZERO: i32 = ZERO;
    const LARGEST: i32 = 9;

    fn decode(block: &[u8], values: &mut [f32]) {
        for (run, values) in values.chunks_exact_mut(8).enumerate() {
            let rest = &block[34 + run / 4 * 2..];
            let index = usize::from(block[2 + run]) | bits(rest, run % 4 * 3, 3) << 8;
            decode_run(half(block), index, bits(rest, 15, 1), bits(rest, 12, 3), values);
        }
    }

    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        Scales::only(s, s.mul(block.odd_f16(0), s.splat(0.125)))
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let rest = inlined!(|group| s.shr(block.word(34 + group / 2 * 4), group % 2 * 16));
        let indices = for_each_32(inlined!(|at| four_indices::<S, 2048>(s, block.word(2 + 4 * at), rest(at), 3)));
        for group in 0..8 {
            let words = four_runs(s, &indices[group], rest(group), [15; 4]);
            sink.group(group, odd_scale(s, s.number(rest(group), 12, 3)), inlined!(|i| words[i]));
        }
    }
}

/// `indices: [u8; 32]`, a nibble for each run of three top bits under its sign, then `[u16; 4]`: each has four 3-bit
/// scales of 16 values, under one nibble of the block's f16 scale.
pub struct Iq1M;

impl Format for Iq1M {
    const FORM: Form = Form::Int8By256;
    const UNPACKING: Unpacking = Unpacking::Heavy;
    const BYTES: usize = 56;
    const GROUPS: usize = 16;
    const WORDS: usize = 4;
    const ZERO: i32 = ZERO;
    const LARGEST: i32 = 9;

    fn decode(block: &[u8], values: &mut [f32]) {
        let scale = half(&[block[49] >> 4 | block[51] & 0xf0, block[53] >> 4 | block[55] & 0xf0]);
        for (run, values) in values.chunks_exact_mut(8).enumerate() {
            let index = usize::from(block[run]) | bits(&block[32..], 4 * run, 3) << 8;
            let small = bits(&block[48..], run / 8 * 16 + run / 2 % 4 * 3, 3);
            decode_run(scale, index, bits(&block[32..], 4 * run + 3, 1), small, values);
        }
    }

    #[inline(always)]
    fn scales<S: Vector>(s: S, block: impl Block<S>) -> Scales<S> {
        let [front, back] = [block.word(48), block.word(52)];
        let low = s.or(s.number(front, 12, 4), s.masked(s.shr(front, 24), 0xf0));
        let high = s.or(s.masked(s.shr(back, 4), 0x0f00), s.masked(s.shr(back, 16), 0xf000));
        Scales::only(s, s.mul(s.low_f16(s.or(low, high)), s.splat(0.125)))
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let tops = inlined!(|at| s.shr(block.word(32 + at / 2 * 4), at % 2 * 16));
        let indices = for_each_32(inlined!(|at| four_indices::<S, 2048>(s, block.word(4 * at), tops(at), 4)));
        for at in 0..8 {
            let words = four_runs(s, &indices[at], tops(at), [3, 7, 11, 15]);
            let smalls = s.shr(block.word(48 + at / 4 * 4), at / 2 % 2 * 16 + at % 2 * 6);
            sink.group(2 * at, odd_scale(s, s.number(smalls, 0, 3)), inlined!(|i| words[i]));
            sink.group(2 * at + 1, odd_scale(s, s.number(smalls, 3, 3)), inlined!(|i| words[4 + i]));
        }
    }
}
