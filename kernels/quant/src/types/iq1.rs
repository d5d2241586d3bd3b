//! IQ1_S and IQ1_M: runs of eight values from a grid of −1, 0 and 1, all moved up by ⅛, or down if a sign bit is set.
//! A value is that, times `scale × (1 + 2 × a 3-bit scale)`.

use super::codebook::*;
use super::float::half;
use crate::{Block, Form, Format, Grid, Sink, Vector};

static GRID: Grid<2048> = Grid::new(include_bytes!("grids/iq1.u16"), 8);
const EIGHTHS: [i8; 16] = [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0];
const ZERO: i32 = 16;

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
    const BYTES: usize = 50;
    const GROUPS: usize = 8;
    const WORDS: usize = 8;
    const BITS: u32 = 5;
    const ZERO: i32 = ZERO;

    fn decode(block: &[u8], values: &mut [f32]) {
        for (run, values) in values.chunks_exact_mut(8).enumerate() {
            let rest = &block[34 + run / 4 * 2..];
            let index = usize::from(block[2 + run]) | bits(rest, run % 4 * 3, 3) << 8;
            decode_run(half(block), index, bits(rest, 15, 1), bits(rest, 12, 3), values);
        }
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let scale = s.mul(s.low_f16(block.words4(0)[0]), s.splat(0.125));
        let (lows, rest) = (block.words8(2), block.words4(34));
        let indices = for_each_32(
            #[inline(always)]
            |at| four_indices::<S, 2048>(s, lows[at], s.shr(rest[at / 2], at % 2 * 16), 3),
        );
        for group in 0..8 {
            let rest = s.shr(rest[group / 2], group % 2 * 16);
            let words = four_runs(s, &indices[group], rest, [15; 4]);
            sink.group(group, &words, odd_multiple(s, scale, s.number(rest, 12, 3)), s.zero());
        }
    }
}

/// `indices: [u8; 32]`, a nibble for each run of three top bits under its sign, then `[u16; 4]`: each has four 3-bit
/// scales of 16 values, under one nibble of the block's f16 scale.
pub struct Iq1M;

impl Format for Iq1M {
    const FORM: Form = Form::Int8By256;
    const BYTES: usize = 56;
    const GROUPS: usize = 16;
    const WORDS: usize = 4;
    const BITS: u32 = 5;
    const ZERO: i32 = ZERO;

    fn decode(block: &[u8], values: &mut [f32]) {
        let scale = half(&[block[49] >> 4 | block[51] & 0xf0, block[53] >> 4 | block[55] & 0xf0]);
        for (run, values) in values.chunks_exact_mut(8).enumerate() {
            let index = usize::from(block[run]) | bits(&block[32..], 4 * run, 3) << 8;
            let small = bits(&block[48..], run / 8 * 16 + run / 2 % 4 * 3, 3);
            decode_run(scale, index, bits(&block[32..], 4 * run + 3, 1), small, values);
        }
    }

    #[inline(always)]
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>) {
        let (lows, tops, [_, _, a, b]) = (block.words8(0), block.words4(32), block.words4(40));
        let low = s.or(s.number(a, 12, 4), s.masked(s.shr(a, 24), 0xf0));
        let high = s.or(s.masked(s.shr(b, 4), 0x0f00), s.masked(s.shr(b, 16), 0xf000));
        let scale = s.mul(s.low_f16(s.or(low, high)), s.splat(0.125));
        let indices = for_each_32(
            #[inline(always)]
            |at| four_indices::<S, 2048>(s, lows[at], s.shr(tops[at / 2], at % 2 * 16), 4),
        );
        for at in 0..8 {
            let words = four_runs(s, &indices[at], s.shr(tops[at / 2], at % 2 * 16), [3, 7, 11, 15]);
            let smalls = s.shr([a, b][at / 4], at / 2 % 2 * 16 + at % 2 * 6);
            sink.group(2 * at, &words[..4], odd_multiple(s, scale, s.number(smalls, 0, 3)), s.zero());
            sink.group(2 * at + 1, &words[4..], odd_multiple(s, scale, s.number(smalls, 3, 3)), s.zero());
        }
    }
}
