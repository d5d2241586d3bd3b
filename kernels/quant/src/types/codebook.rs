//! What IQ1, IQ2 and IQ3 share: an index picks four or eight *codes* from a grid, and a code with a sign bit picks a level.
//!
//! The grids are ggml's; `fixtures/make_blocks.py` reads them off the `gguf` package's decoder. An entry is four
//! nibbles, for values 0, 2, 1 and 3. In a grid of eights, a nibble's upper two bits are for the value four places on.

use crate::{Grid, Vector};

/// Levels as the bytes that stand for them, counted from `zero`.
pub(super) const fn bytes(levels: [i8; 16], zero: i32) -> [u8; 16] {
    let (mut bytes, mut at) = ([0; 16], 0);
    while at < 16 {
        bytes[at] = (levels[at] as i32 + zero) as u8;
        at += 1;
    }
    bytes
}

/// The level of each code, and from 8 on, that of each code with its sign bit set.
pub(super) const fn mirrored(sizes: &[i8]) -> [i8; 16] {
    let (mut levels, mut code) = ([0; 16], 0);
    while code < sizes.len() {
        (levels[code], levels[code + 8]) = (sizes[code], -sizes[code]);
        code += 1;
    }
    levels
}

/// Bits `from..from + count` of little-endian bytes.
pub(super) fn bits(bytes: &[u8], from: usize, count: usize) -> usize {
    let window = bytes[from / 8..(from + count).div_ceil(8)].iter().rev();
    window.fold(0, |word, &byte| word << 8 | usize::from(byte)) >> (from % 8) & ((1 << count) - 1)
}

/// Seven signs, and an eighth that makes the number of negatives even.
pub(super) fn eight_signs(seven: usize) -> usize {
    seven | (seven.count_ones() as usize % 2) << 7
}

/// Decodes a grid's entry into its four or eight values. Bit `i` of `signs` is value `i`'s.
pub(super) fn decode_entry(entry: u16, signs: usize, levels: &[i8; 16], scale: f32, values: &mut [f32]) {
    let mask = if values.len() == 8 { 3 } else { 7 };
    for (i, value) in values.iter_mut().enumerate() {
        let code = usize::from(entry) >> ([0, 8, 4, 12][i % 4] + i / 4 * 2) & mask;
        *value = scale * f32::from(levels[code | (signs >> i & 1) << 3]);
    }
}

/// The nibbles of the two entries that a lane's halves pick, a byte each. The bytes' upper halves are left over.
#[inline(always)]
pub(super) fn two_entries<S: Vector, const N: usize>(s: S, grid: &Grid<N>, indices: S::I) -> [S::I; 2] {
    let both = s.lookup_halves(grid, indices);
    let (low, high) = (s.masked(both, 0xffff), s.shr(both, 16));
    [s.or(low, s.shl(low, 12)), s.or(high, s.shl(high, 12))]
}

/// As [`two_entries`], for four indices: byte `k` of `lows`, topped by the bits of `tops` from `k × step` on.
#[inline(always)]
pub(super) fn four_entries<S: Vector, const N: usize>(
    s: S,
    grid: &Grid<N>,
    lows: S::I,
    tops: S::I,
    step: usize,
) -> [S::I; 4] {
    let (mut even, mut odd) = (s.masked(lows, 0x00ff_00ff), s.masked(s.shr(lows, 8), 0x00ff_00ff));
    if step > 0 {
        let tops = s.number(tops, 0, 4 * step);
        let (tops, mask) = (s.or(s.shl(tops, 8), s.shl(tops, 24 - 2 * step)), (N as u32 - 256) * 0x0001_0001);
        (even, odd) = (s.or(even, s.masked(tops, mask)), s.or(odd, s.masked(s.shr(tops, step), mask)));
    }
    let (even, odd) = (two_entries(s, grid, even), two_entries(s, grid, odd));
    [even[0], odd[0], even[1], odd[1]]
}

/// The codes of four entries of eight, a byte each.
#[inline(always)]
pub(super) fn codes_of_eights<S: Vector>(s: S, entries: [S::I; 4]) -> [S::I; 8] {
    let mut codes = [entries[0]; 8];
    for i in 0..8 {
        codes[i] = s.field(entries[i / 2], i % 2 * 2, 2, 0);
    }
    codes
}

/// The bytes for 32 codes, where bit `i` of `signs` is code `i`'s.
#[inline(always)]
pub(super) fn with_signs<S: Vector>(s: S, mut codes: [S::I; 8], signs: S::I, bytes: &[u8; 16]) -> [S::I; 8] {
    for i in 0..8 {
        codes[i] = s.lookup_bytes(bytes, s.or(codes[i], s.bit_to_each_byte(signs, 4 * i, 3)));
    }
    codes
}

/// [`eight_signs`] of the seven low bits of each byte.
#[inline(always)]
pub(super) fn with_parity<S: Vector>(s: S, sevens: S::I) -> S::I {
    const ODD: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    s.or(sevens, s.lookup_bytes(&ODD, s.field(s.xor(sevens, s.shr(sevens, 4)), 0, 4, 0)))
}

/// The 32 signs that the low 28 bits of a word stand for.
#[inline(always)]
pub(super) fn packed_signs<S: Vector>(s: S, word: S::I) -> S::I {
    let mut sevens = s.masked(word, 0x7f);
    for k in 1..4 {
        sevens = s.or(sevens, s.masked(s.shl(word, k), 0x7f << (8 * k)));
    }
    with_parity(s, sevens)
}

/// `scale × (2 × small + 1)`.
#[inline(always)]
pub(super) fn odd_multiple<S: Vector>(s: S, scale: S::F, small: S::I) -> S::F {
    s.mul(scale, s.to_float(s.or(s.shl(small, 1), s.splat_i(1))))
}
