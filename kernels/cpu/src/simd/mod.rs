//! The vector trait. A value of a type that implements it proves that its instructions are present.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod lanes;
#[cfg(target_arch = "aarch64")]
mod neon;
mod scalar;

#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use scalar::Scalar;
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};

pub(crate) use lanes::{Lanes, Strided};
use tare_quant::{GroupScale, Vector};

/// The most lanes that any instruction set has.
pub(crate) const MAX_LANES: usize = 16;

/// What kernels need of vectors beyond unpacking. Loads and stores use the start of their slice and panic when it is short.
pub(crate) trait Simd: Vector {
    const NAME: &str;
    const LANES: usize;
    /// Vectors side by side in a tile of accumulators: 4 with 32 registers, 2 with 16.
    const TILE_VECTORS: usize;
    /// Whether [`Self::dot_bf16`] is one instruction.
    const BF16: bool = false;

    /// Whether [`Self::dot_i16`] does more multiply-adds a cycle than [`Self::mul_add`].
    const FAST_I16: bool = false;

    /// Whether a *run* of [`Self::dot`] adds up in each lane's two 16-bit halves, which wrap. Otherwise it has all 32 bits.
    const NARROW_DOT: bool = false;

    /// Whether the total of a block of 256 is kept as a whole number, which is exact, and not as a float.
    const WHOLE_TOTALS: bool = Self::NARROW_DOT;

    /// The same instructions less those for bf16, so that kernels which use none need no second copy.
    fn without_bf16(self) -> impl Simd {
        self
    }

    /// Likewise less those for products of integers too.
    fn for_floats(self) -> impl Simd {
        self
    }

    /// Runs `f` in a function compiled for this instruction set; `f` must inline into it.
    fn enter<R>(self, f: impl FnOnce() -> R) -> R;

    fn splat_f16(self, value: [u8; 2]) -> Self::F;
    fn load(self, from: &[f32]) -> Self::F;
    fn store(self, value: Self::F, to: &mut [f32]);
    /// A vector of little-endian words.
    fn load_words(self, from: &[u8]) -> Self::I;
    /// One little-endian 16-bit number a lane, zero-extended.
    fn load_u16(self, from: &[u8]) -> Self::I;
    /// One byte a lane, sign-extended.
    fn load_i8(self, from: &[u8]) -> Self::I;
    fn load_f16(self, from: &[u8]) -> Self::F;
    /// Stores each lane, which must fit, as one signed byte.
    fn store_i8(self, value: Self::I, to: &mut [u8]);
    fn store_f16(self, value: Self::F, to: &mut [u8]);

    /// Four words from each of `LANES` rows, transposed: lane `r` of vector `i` is word `i` of row `r`.
    ///
    /// # Safety
    /// 16 bytes are readable in the row of each lane.
    unsafe fn transpose4(self, from: Strided) -> [Self::I; 4];

    /// As [`Self::transpose4`], for eight words.
    ///
    /// # Safety
    /// 32 bytes are readable in the row of each lane.
    #[inline(always)]
    unsafe fn transpose8(self, from: Strided) -> [Self::I; 8] {
        // SAFETY: the two reads cover the 32 bytes that the caller vouches for.
        let (a, b) = unsafe { (self.transpose4(from), self.transpose4(Strided { offset: from.offset + 16, ..from })) };
        [a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]]
    }

    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a × b + c`.
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// The larger; `b` when either is NaN.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// The smaller; NaN when `b` is NaN.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// `values` in the lanes where `keys` is at least `floor`, and zero in the others and where it is NaN.
    fn where_at_least(self, keys: Self::F, floor: Self::F, values: Self::F) -> Self::F;
    fn sum(self, a: Self::F) -> f32;
    fn largest(self, a: Self::F) -> f32;
    /// Lane `i` is the sum of `vectors[i]`.
    fn sums(self, vectors: &[Self::F; MAX_LANES]) -> Self::F;

    /// Lane `i` is `word >> (i × step)`; the last lane's shift is under 32.
    fn spread(self, word: u32, step: usize) -> Self::I;
    /// The entry that the low four bits of each lane pick from a table that repeats every `2^bits` entries.
    fn lookup(self, bits: usize, table: &[f32; 16], index: Self::I) -> Self::F;

    /// The same for three bits that are kept apart: the two lowest of each lane of `low`, and those of `high` from `at` on.
    #[inline(always)]
    fn lookup_apart(self, table: &[f32; 16], low: Self::I, high: &[u8; 4], at: usize) -> Self::F {
        let high = self.shr(self.spread(u32::from_le_bytes(*high), 1), at);
        self.lookup(3, table, self.or(self.masked(low, 3), self.shl(high, 2)))
    }

    /// The nearest integer, ties to even.
    fn round(self, a: Self::F) -> Self::I;

    /// Adds to a run each lane's four products of a weight byte and a signed input byte within ±127. Weights are under 128,
    /// or `are_signed` and have [`Vector::SIGNED_BIAS`] added.
    fn dot(self, are_signed: bool, run: Self::I, weights: Self::I, inputs: Self::I) -> Self::I;

    #[inline(always)]
    fn add_runs(self, a: Self::I, b: Self::I) -> Self::I {
        self.add_i(a, b)
    }

    /// A run divided by `2^bits`, of which it is a multiple.
    #[inline(always)]
    fn halve_run(self, run: Self::I, bits: usize) -> Self::I {
        self.shr_signed(run, bits)
    }

    /// A group's scale, in the form that multiplies a run: in both halves of a lane if that is narrow, and else as the total is.
    #[inline(always)]
    fn widen_scale(self, scale: GroupScale<Self>, _is_signed: bool) -> Self::I {
        self.scale_for_wide_runs(scale)
    }

    #[inline(always)]
    fn scale_for_wide_runs(self, scale: GroupScale<Self>) -> Self::I {
        let whole = self.shr_signed(self.shl(scale.bytes, 24 - 8 * scale.byte), 24);
        if Self::WHOLE_TOTALS { whole } else { self.bits(self.to_float(whole)) }
    }

    /// Adds each lane's two products of signed 16-bit halves.
    #[inline(always)]
    fn dot_i16(self, total: Self::I, a: Self::I, b: Self::I) -> Self::I {
        let lows = self.mul_i(self.shr_signed(self.shl(a, 16), 16), self.shr_signed(self.shl(b, 16), 16));
        self.add_i(total, self.add_i(lows, self.mul_i(self.shr_signed(a, 16), self.shr_signed(b, 16))))
    }

    /// Adds each lane's two products of bf16 halves.
    #[inline(always)]
    fn dot_bf16(self, total: Self::F, a: Self::I, b: Self::I) -> Self::F {
        let ([a_low, a_high], [b_low, b_high]) = (self.bf16_pair(a), self.bf16_pair(b));
        self.mul_add(a_low, b_low, self.mul_add(a_high, b_high, total))
    }

    /// The same value, but the compiler keeps it in its place. Left free, it gathers a block's prefetches into one
    /// burst, which stalls the core and then leaves memory idle; and it regroups chains of integer sums until they
    /// no longer fit in registers.
    #[inline(always)]
    fn pin(self, value: Self::I) -> Self::I {
        value
    }

    #[inline(always)]
    fn abs(self, a: Self::F) -> Self::F {
        self.float_from_bits(self.masked(self.bits(a), 0x7fff_ffff))
    }

    /// `2^x` to about one part in five million; exactly zero from −127 down. `x` is at most 127.
    #[inline(always)]
    fn exp2(self, x: Self::F) -> Self::F {
        let x = self.max(self.splat(-127.0), x);
        let whole = self.round(x);
        let rest = self.sub(x, self.to_float(whole));
        // A minimax fit on [−½, ½] that is exactly 1 at 0.
        let mut power = self.splat(1.326_472_7e-3);
        for coefficient in [9.671_513e-3, 5.550_733_6e-2, 0.240_222_42, std::f32::consts::LN_2, 1.0] {
            power = self.mul_add(power, rest, self.splat(coefficient));
        }
        self.mul(power, self.float_from_bits(self.shl(self.add_i(whole, self.splat_i(127)), 23)))
    }
}

/// Defines methods that are one expression of register-only or length-checked intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($this:ident, $($argument:ident: $kind:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name($this, $($argument: $kind),*) $(-> $result)? {
            // SAFETY: `self` proves the instructions present, and each pointer comes from a slice cut to the
            // length that is read or written.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
