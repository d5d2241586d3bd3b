//! What IQ1, IQ2 and IQ3 share: an index picks four or eight *codes* from a grid, and a code with a sign bit picks a level.
//!
//! The grids are ggml's; `fixtures/make_blocks.py` reads them off the `gguf` package's decoder.

use crate::{Block, Grid, GroupScale, Indices, Vector};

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
pub(super) fn decode_entry(codes: u64, signs: usize, levels: &[i8; 16], scale: f32, values: &mut [f32]) {
    for (i, value) in values.iter_mut().enumerate() {
        let code = usize::from(codes.to_le_bytes()[i]);
        *value = scale * f32::from(levels[code | (signs >> i & 1) << 3]);
    }
}

/// `indices` for each 32 values of a block. They are all made before any is used: a processor that reads them back from
/// memory would otherwise wait for each.
#[inline(always)]
pub(super) fn for_each_32<T>(indices: impl Fn(usize) -> T) -> [T; 8] {
    [indices(0), indices(1), indices(2), indices(3), indices(4), indices(5), indices(6), indices(7)]
}

/// Byte `at` of those from `offset` on, at the bottom of each lane. The lane's upper bits are left over.
#[inline(always)]
pub(super) fn byte_at<S: Vector>(s: S, block: impl Block<S>, offset: usize, at: usize) -> S::I {
    s.shr(block.word(offset + at / 4 * 4), at % 4 * 8)
}

/// Indices 0 and 2, then 1 and 3.
pub(super) type Four<S, const N: usize> = [Indices<S, N>; 2];

/// Index `k` is byte `k` of `lows`, topped by the bits of `tops` from `k × step` on.
#[inline(always)]
pub(super) fn four_indices<S: Vector, const N: usize>(s: S, lows: S::I, tops: S::I, step: usize) -> Four<S, N> {
    let (mut even, mut odd) = (s.masked(lows, 0x00ff_00ff), s.masked(s.shr(lows, 8), 0x00ff_00ff));
    if step > 0 {
        let tops = s.number(tops, 0, 4 * step);
        let (tops, mask) = (s.or(s.shl(tops, 8), s.shl(tops, 24 - 2 * step)), (N as u32 - 256) * 0x0001_0001);
        (even, odd) = (s.or(even, s.masked(tops, mask)), s.or(odd, s.masked(s.shr(tops, step), mask)));
    }
    [Indices::new(s, even), Indices::new(s, odd)]
}

/// The codes of the four entries of eight that [`four_indices`] picks, a byte each.
#[inline(always)]
pub(super) fn four_eights<S: Vector, const N: usize>(s: S, grid: &Grid<N>, [even, odd]: &Four<S, N>) -> [S::I; 8] {
    let ([a, c], [b, d]) = (s.codes_of_eights(grid, even), s.codes_of_eights(grid, odd));
    bytemuck::cast([a, b, c, d])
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

/// `2 × small + 1`.
#[inline(always)]
pub(super) fn odd_scale<S: Vector>(s: S, small: S::I) -> GroupScale<S> {
    GroupScale { bytes: s.or(s.shl(small, 1), s.splat_i(1)), byte: 0 }
}
