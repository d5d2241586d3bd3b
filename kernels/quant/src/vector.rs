//! The lane arithmetic that formats are unpacked with. `tare-cpu` implements it for each instruction set.

use bytemuck::Pod;

/// Vectors of 32-bit lanes.
pub trait Vector: Copy {
    type F: Copy;
    type I: Pod;

    /// What the processor's products of bytes want added to each signed weight.
    const SIGNED_BIAS: i32 = 0;

    fn splat(self, value: f32) -> Self::F;
    fn splat_i(self, value: u32) -> Self::I;

    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;

    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    fn add_i(self, a: Self::I, b: Self::I) -> Self::I;
    fn mul_i(self, a: Self::I, b: Self::I) -> Self::I;
    fn shl(self, a: Self::I, bits: usize) -> Self::I;
    fn shr(self, a: Self::I, bits: usize) -> Self::I;
    fn shr_signed(self, a: Self::I, bits: usize) -> Self::I;

    /// The entry that each byte, which is under 16, picks.
    fn lookup_bytes(self, table: &[u8; 16], index: Self::I) -> Self::I;

    fn to_float(self, a: Self::I) -> Self::F;
    fn float_from_bits(self, a: Self::I) -> Self::F;
    fn bits(self, a: Self::F) -> Self::I;
    /// The f16 in the low half of each lane.
    fn low_f16(self, a: Self::I) -> Self::F;

    /// The entry that each 16-bit half picks, counting modulo `N`.
    #[inline(always)]
    fn lookup_halves<const N: usize>(self, grid: &Grid<N>, mut index: Self::I) -> Self::I {
        for half in bytemuck::cast_slice_mut::<_, u16>(std::slice::from_mut(&mut index)) {
            *half = grid.entries[usize::from(*half) % N];
        }
        index
    }

    /// The four codes of the entry that each half picks, a byte each.
    #[inline(always)]
    fn codes_of_fours<const N: usize>(self, grid: &Grid<N>, indices: &Indices<Self, N>) -> [Self::I; 2] {
        let [low, high] = nibbles(self, grid, indices.0);
        [self.field(low, 0, 3, 0), self.field(high, 0, 3, 0)]
    }

    /// The eight codes of the entry that each half picks, a byte each.
    #[inline(always)]
    fn codes_of_eights<const N: usize>(self, grid: &Grid<N>, indices: &Indices<Self, N>) -> [[Self::I; 2]; 2] {
        let [low, high] = nibbles(self, grid, indices.0);
        [[self.field(low, 0, 2, 0), self.field(low, 2, 2, 0)], [self.field(high, 0, 2, 0), self.field(high, 2, 2, 0)]]
    }

    /// Adds [`Self::SIGNED_BIAS`], which is 0 or 128, to each byte.
    #[inline(always)]
    fn signed_bytes(self, weights: Self::I) -> Self::I {
        self.xor(weights, self.splat_i(Self::SIGNED_BIAS as u32 * 0x0101_0101))
    }

    #[inline(always)]
    fn f16_pair(self, a: Self::I) -> [Self::F; 2] {
        [self.low_f16(a), self.low_f16(self.shr(a, 16))]
    }

    #[inline(always)]
    fn bf16_pair(self, a: Self::I) -> [Self::F; 2] {
        [self.float_from_bits(self.shl(a, 16)), self.float_from_bits(self.masked(a, 0xffff_0000))]
    }

    #[inline(always)]
    fn zero(self) -> Self::F {
        self.splat(0.0)
    }

    #[inline(always)]
    fn masked(self, a: Self::I, mask: u32) -> Self::I {
        self.and(a, self.splat_i(mask))
    }

    /// Bits `from..from + count` of each lane, as a number.
    #[inline(always)]
    fn number(self, a: Self::I, from: usize, count: usize) -> Self::I {
        self.masked(self.shr(a, from), (1 << count) - 1)
    }

    /// Bits `from..from + count` of each byte, moved to start at bit `to`.
    #[inline(always)]
    fn field(self, a: Self::I, from: usize, count: usize, to: usize) -> Self::I {
        let moved = if from >= to { self.shr(a, from - to) } else { self.shl(a, to - from) };
        self.masked(moved, (((1 << count) - 1) << to) * 0x0101_0101)
    }

    /// Bit `from + k` of each lane, moved to bit `to` of byte `k`, for the four bytes. `from` is a multiple of 4,
    /// and `to` is at most 4.
    #[inline(always)]
    fn bit_to_each_byte(self, a: Self::I, from: usize, to: usize) -> Self::I {
        self.masked(self.mul_i(self.number(a, from, 4), self.splat_i(0x0020_4081 << to)), 0x0101_0101 << to)
    }
}

/// Two indices a lane into a grid of `N` entries, a half each. All are under `N`.
#[derive(Clone, Copy)]
pub struct Indices<S: Vector, const N: usize>(S::I);

impl<S: Vector, const N: usize> Indices<S, N> {
    /// Counts modulo `N`.
    #[inline(always)]
    pub(crate) fn new(s: S, halves: S::I) -> Self {
        Self(s.masked(halves, (N as u32 - 1) * 0x0001_0001))
    }

    #[inline(always)]
    pub fn halves(&self) -> &S::I {
        &self.0
    }
}

/// The nibbles of the two entries that a lane's halves pick, a byte each. The bytes' upper halves are left over.
#[inline(always)]
fn nibbles<S: Vector, const N: usize>(s: S, grid: &Grid<N>, indices: S::I) -> [S::I; 2] {
    let both = s.lookup_halves(grid, indices);
    let (low, high) = (s.masked(both, 0xffff), s.shr(both, 16));
    [s.or(low, s.shl(low, 12)), s.or(high, s.shl(high, 12))]
}

/// The same block of as many rows as a vector has lanes. Offsets are those of one row's block, as the file has it.
pub trait Block<S: Vector>: Copy {
    /// The little-endian word at `offset`.
    fn word(self, offset: usize) -> S::I;
    /// The f16 that is in no word: see [`crate::Format::ODD_OFFSET`].
    fn odd_f16(self, offset: usize) -> S::F;
    /// Likewise a byte, in the low bits of each lane.
    fn odd_byte(self, offset: usize) -> S::I;
}

/// A table of `N` entries of four or eight *codes*, where `N` is a power of two from 64 to 2,048.
#[repr(C, align(64))]
pub struct Grid<const N: usize> {
    /// Four nibbles, for values 0, 2, 1 and 3. In a grid of eights, a nibble's upper two bits are for the value four
    /// places on.
    pub entries: [u16; N],
    /// The same with a byte for each code, from the lowest on.
    pub codes: [u64; N],
}

impl<const N: usize> Grid<N> {
    /// From little-endian entries of `values` codes.
    pub(crate) const fn new(bytes: &[u8], values: usize) -> Self {
        assert!(N.is_power_of_two() && N >= 64 && N <= 2048 && bytes.len() == 2 * N);
        let mut grid = Self { entries: [0; N], codes: [0; N] };
        let mask = if values == 8 { 3 } else { 7 };
        let mut at = 0;
        while at < N {
            let entry = u16::from_le_bytes([bytes[2 * at], bytes[2 * at + 1]]);
            grid.entries[at] = entry;
            let mut i = 0;
            while i < values {
                grid.codes[at] |= (entry as u64 >> ([0, 8, 4, 12][i % 4] + i / 4 * 2) & mask) << (8 * i);
                i += 1;
            }
            at += 1;
        }
        grid
    }
}
