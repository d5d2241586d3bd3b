//! Reading the same bytes from as many rows as a vector has lanes.

use super::Simd;
use std::marker::PhantomData;

/// A place in each of up to sixteen evenly spaced rows.
#[derive(Clone, Copy)]
pub(crate) struct Strided {
    /// Every fourth row. Four pointers and three small multiples of the stride fit in registers; left to itself,
    /// the compiler keeps sixteen pointers on the stack and advances them all.
    pub(super) fourths: [*const u8; 4],
    pub(super) stride: usize,
    pub(super) offset: usize,
}

impl Strided {
    #[inline(always)]
    pub fn row(self, row: usize) -> *const u8 {
        self.fourths[row / 4].wrapping_add(row % 4 * self.stride).wrapping_add(self.offset)
    }
}

/// The same pointer, which the optimiser can no longer relate to any other.
#[inline(always)]
#[allow(unused_mut, clippy::pointers_in_nomem_asm_block)]
fn opaque(mut pointer: *const u8) -> *const u8 {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there are no instructions.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) pointer, options(pure, nomem, nostack, preserves_flags));
    }
    pointer
}

/// The same run of bytes in each of `S::LANES` rows, checked once so that reads need no check.
#[derive(Clone, Copy)]
pub(crate) struct Lanes<'a, S> {
    s: S,
    first: *const u8,
    stride: usize,
    length: usize,
    rows: PhantomData<&'a [u8]>,
}

impl<'a, S: Simd> Lanes<'a, S> {
    /// `length` bytes at the start of each row.
    #[inline(always)]
    pub fn new(s: S, rows: &'a [u8], stride: usize, length: usize) -> Self {
        assert!(length <= rows.len() && (S::LANES - 1).saturating_mul(stride) <= rows.len() - length);
        Self { s, first: rows.as_ptr(), stride, length, rows: PhantomData }
    }

    #[inline(always)]
    pub fn part(self, offset: usize, length: usize) -> Self {
        assert!(length <= self.length && offset <= self.length - length);
        Self { first: self.first.wrapping_add(offset), length, ..self }
    }

    #[inline(always)]
    fn place(self, offset: usize, length: usize) -> Strided {
        assert!(length <= self.length && offset <= self.length - length);
        let mut fourths = [opaque(self.first); 4];
        for i in 1..4 {
            fourths[i] = opaque(fourths[i - 1].wrapping_add(4 * self.stride));
        }
        Strided { fourths, stride: self.stride, offset }
    }

    /// Some bytes of one row.
    #[inline(always)]
    pub fn bytes(self, row: usize, offset: usize, length: usize) -> &'a [u8] {
        assert!(row < S::LANES);
        // SAFETY: `new`, `part` and `place` checked these bytes of every row.
        unsafe { std::slice::from_raw_parts(self.place(offset, length).row(row), length) }
    }

    /// Four little-endian words from byte `offset` on: lane `r` of vector `i` is word `i` of row `r`.
    #[inline(always)]
    pub fn words4(self, offset: usize) -> [S::I; 4] {
        // SAFETY: `new`, `part` and `place` checked these 16 bytes of every row.
        unsafe { self.s.transpose4(self.place(offset, 16)) }
    }

    #[inline(always)]
    pub fn words8(self, offset: usize) -> [S::I; 8] {
        // SAFETY: `new`, `part` and `place` checked these 32 bytes of every row.
        unsafe { self.s.transpose8(self.place(offset, 32)) }
    }
}
