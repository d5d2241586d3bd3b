//! The lane arithmetic that formats are unpacked with. `tare-cpu` implements it for each instruction set.

use bytemuck::Pod;

/// Vectors of 32-bit lanes.
pub trait Vector: Copy {
    type F: Copy;
    type I: Pod;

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

    /// Readies signed bytes to be the weights of an 8-bit product.
    #[inline(always)]
    fn signed_bytes(self, weights: Self::I) -> Self::I {
        weights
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

    /// Bit `from + k` of each lane, moved to bit `to` of byte `k`, for the four bytes.
    #[inline(always)]
    fn bit_to_each_byte(self, a: Self::I, from: usize, to: usize) -> Self::I {
        self.masked(self.mul_i(self.number(a, from, 4), self.splat_i(0x0020_4081 << to)), 0x0101_0101 << to)
    }
}

/// The same block of as many rows as a vector has lanes.
pub trait Block<S: Vector>: Copy {
    /// Four little-endian words from byte `offset` on: lane `r` of vector `i` is word `i` of row `r`.
    fn words4(self, offset: usize) -> [S::I; 4];
    fn words8(self, offset: usize) -> [S::I; 8];
}

/// A table of `N` 16-bit entries, where `N` is a power of two from 64 to 2,048.
#[repr(C, align(64))]
pub struct Grid<const N: usize> {
    pub entries: [u16; N],
}

impl<const N: usize> Grid<N> {
    /// From little-endian entries.
    pub(crate) const fn new(bytes: &[u8]) -> Self {
        assert!(N.is_power_of_two() && N >= 64 && N <= 2048 && bytes.len() == 2 * N);
        let (mut entries, mut at) = ([0; N], 0);
        while at < N {
            entries[at] = u16::from_le_bytes([bytes[2 * at], bytes[2 * at + 1]]);
            at += 1;
        }
        Self { entries }
    }
}
