//! Eight lanes: AVX2 with FMA and F16C, and optionally AVX-VNNI.

use super::{MAX_LANES, Simd, Strided, intrinsics};
use std::arch::x86_64::*;
use tare_quant::{Grid, GroupScale, Indices, Vector};

#[derive(Clone, Copy)]
pub(crate) struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let base = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        (base && is_x86_feature_detected!("f16c") && (!VNNI || is_x86_feature_detected!("avxvnni"))).then_some(Self(()))
    }
}

impl<const VNNI: bool> Vector for Avx2<VNNI> {
    type F = __m256;
    type I = __m256i;

    const SIGNED_BIAS: i32 = if VNNI { 128 } else { 0 };

    intrinsics! {
        fn splat(self, value: f32) -> __m256 = _mm256_set1_ps(value);
        fn splat_i(self, value: u32) -> __m256i = _mm256_set1_epi32(value as i32);
        fn add(self, a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn sub(self, a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
        fn mul(self, a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn and(self, a: __m256i, b: __m256i) -> __m256i = _mm256_and_si256(a, b);
        fn or(self, a: __m256i, b: __m256i) -> __m256i = _mm256_or_si256(a, b);
        fn add_i(self, a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        fn mul_i(self, a: __m256i, b: __m256i) -> __m256i = _mm256_mullo_epi32(a, b);
        fn shl(self, a: __m256i, bits: usize) -> __m256i = _mm256_sllv_epi32(a, self.splat_i(bits as u32));
        fn shr(self, a: __m256i, bits: usize) -> __m256i = _mm256_srlv_epi32(a, self.splat_i(bits as u32));
        fn shr_signed(self, a: __m256i, bits: usize) -> __m256i = _mm256_srav_epi32(a, self.splat_i(bits as u32));
        fn to_float(self, a: __m256i) -> __m256 = _mm256_cvtepi32_ps(a);
        fn float_from_bits(self, a: __m256i) -> __m256 = _mm256_castsi256_ps(a);
        fn bits(self, a: __m256) -> __m256i = _mm256_castps_si256(a);
        fn low_f16(self, a: __m256i) -> __m256 = {
            let low = self.masked(a, 0xffff);
            _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low)))
        };
        fn xor(self, a: __m256i, b: __m256i) -> __m256i = _mm256_xor_si256(a, b);
        fn lookup_bytes(self, table: &[u8; 16], index: __m256i) -> __m256i =
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), index);
    }

    intrinsics! {
        fn f16_pair(self, a: __m256i) -> [__m256; 2] = {
            let lows_then_highs = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
            let sorted = _mm256_shuffle_epi8(a, _mm256_broadcastsi128_si256(lows_then_highs));
            let sorted = _mm256_permute4x64_epi64::<0b11_01_10_00>(sorted);
            [_mm256_cvtph_ps(_mm256_castsi256_si128(sorted)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(sorted))]
        };
        fn bit_to_each_byte(self, a: __m256i, from: usize, to: usize) -> __m256i = {
            let firsts = _mm_setr_epi8(0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12);
            let picks = _mm256_add_epi8(_mm256_broadcastsi128_si256(firsts), _mm256_set1_epi8((from / 8) as i8));
            let kept = self.masked(_mm256_shuffle_epi8(a, picks), 0x0804_0201 << (from % 8));
            let bit = _mm256_set1_epi8(1 << to);
            // A bit of the low nibble is positive, and one of the high nibble is no smaller than `bit`.
            if from.is_multiple_of(8) { _mm256_sign_epi8(bit, kept) } else { _mm256_min_epu8(bit, kept) }
        };
    }

    // An entry takes two loads here. A gather takes longer on Zen, and far longer under Intel's Downfall microcode.
    #[inline(always)]
    fn codes_of_fours<const N: usize>(self, grid: &Grid<N>, indices: &Indices<Self, N>) -> [__m256i; 2] {
        let mut codes = [[0u32; 8]; 2];
        for half in 0..2 {
            for lane in 0..8 {
                codes[half][lane] = *picked(grid, indices, 2 * lane + half) as u32;
            }
        }
        bytemuck::cast(codes)
    }

    #[inline(always)]
    fn codes_of_eights<const N: usize>(self, grid: &Grid<N>, indices: &Indices<Self, N>) -> [[__m256i; 2]; 2] {
        let mut codes = [[self.splat_i(0); 2]; 2];
        for half in 0..2 {
            let mut pairs = [<__m128 as bytemuck::Zeroable>::zeroed(); 4];
            for (pair, at) in pairs.iter_mut().zip([half, half + 4, half + 8, half + 12]) {
                // SAFETY: `self` proves the instructions present.
                *pair = unsafe { load_pair(picked(grid, indices, at), picked(grid, indices, at + 2)) };
            }
            // SAFETY: likewise.
            codes[half] = bytemuck::cast(unsafe {
                let (a, b) = (_mm256_set_m128(pairs[2], pairs[0]), _mm256_set_m128(pairs[3], pairs[1]));
                [_mm256_shuffle_ps::<0x88>(a, b), _mm256_shuffle_ps::<0xdd>(a, b)]
            });
        }
        codes
    }
}

/// The codes that one of a vector's sixteen halves picks.
#[inline(always)]
fn picked<'a, S: Vector, const N: usize>(grid: &'a Grid<N>, indices: &Indices<S, N>, half: usize) -> &'a u64 {
    let halves: &[u16; 16] = bytemuck::cast_ref(indices.halves());
    // SAFETY: the read is of a reference, and `Indices` keeps each half under `N`. Only a volatile read stops the
    // compiler from taking the vector apart instead.
    unsafe { grid.codes.get_unchecked(usize::from(std::ptr::read_volatile(&halves[half]))) }
}

/// In two instructions, where the compiler would take three.
#[target_feature(enable = "avx2")]
#[inline]
fn load_pair(low: &u64, high: &u64) -> __m128 {
    let mut pair = _mm_set_sd(f64::from_bits(*low));
    // SAFETY: there are no instructions.
    unsafe { std::arch::asm!("/* {} */", inout(xmm_reg) pair, options(pure, nomem, nostack, preserves_flags)) };
    _mm_castpd_ps(_mm_unpacklo_pd(pair, _mm_set_sd(f64::from_bits(*high))))
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const NAME: &str = if VNNI { "avx2-vnni" } else { "avx2" };
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;
    const FAST_I16: bool = true;
    const NARROW_DOT: bool = !VNNI;

    fn for_floats(self) -> impl Simd {
        Avx2::<false>(())
    }

    #[inline(always)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn plain<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        #[inline(never)]
        fn vnni<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        // SAFETY: `self` proves the instructions present.
        unsafe { if VNNI { vnni(f) } else { plain(f) } }
    }

    #[inline(always)]
    unsafe fn transpose4(self, from: Strided) -> [__m256i; 4] {
        // SAFETY: `self` proves the instructions present, and the caller vouches for the rows.
        unsafe {
            let mut rows = [_mm256_setzero_si256(); 4];
            for r in 0..4 {
                rows[r] = _mm256_loadu2_m128i(from.row(r + 4).cast(), from.row(r).cast());
            }
            let (a, b) = (_mm256_unpacklo_epi32(rows[0], rows[1]), _mm256_unpacklo_epi32(rows[2], rows[3]));
            let (c, d) = (_mm256_unpackhi_epi32(rows[0], rows[1]), _mm256_unpackhi_epi32(rows[2], rows[3]));
            [
                _mm256_unpacklo_epi64(a, b),
                _mm256_unpackhi_epi64(a, b),
                _mm256_unpacklo_epi64(c, d),
                _mm256_unpackhi_epi64(c, d),
            ]
        }
    }

    intrinsics! {
        fn dot(self, are_signed: bool, run: __m256i, weights: __m256i, inputs: __m256i) -> __m256i = if VNNI {
            _mm256_dpbusd_avx_epi32(run, weights, inputs)
        } else if are_signed {
            let flipped = _mm256_sign_epi8(inputs, weights);
            self.add_runs(run, _mm256_maddubs_epi16(_mm256_abs_epi8(weights), flipped))
        } else {
            self.add_runs(run, _mm256_maddubs_epi16(weights, inputs))
        };
        fn add_runs(self, a: __m256i, b: __m256i) -> __m256i = if VNNI { self.add_i(a, b) } else { _mm256_add_epi16(a, b) };
        fn halve_run(self, run: __m256i, bits: usize) -> __m256i =
            if VNNI { self.shr_signed(run, bits) } else { _mm256_sra_epi16(run, _mm_cvtsi32_si128(bits as i32)) };
        fn widen_scale(self, scale: GroupScale<Self>, is_signed: bool) -> __m256i = if VNNI {
            self.scale_for_wide_runs(scale)
        } else {
            let firsts = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12));
            let picks = self.add_i(firsts, self.splat_i(scale.byte as u32 * 0x0101_0101));
            let repeated = _mm256_shuffle_epi8(scale.bytes, picks);
            if is_signed { _mm256_srai_epi16::<8>(repeated) } else { self.masked(repeated, 0x00ff_00ff) }
        };
        fn dot_i16(self, total: __m256i, a: __m256i, b: __m256i) -> __m256i =
            if VNNI { _mm256_dpwssd_avx_epi32(total, a, b) } else { self.add_i(total, _mm256_madd_epi16(a, b)) };
        fn pin(self, value: __m256i) -> __m256i = pinned(value);
        fn splat_f16(self, value: [u8; 2]) -> __m256 = _mm256_cvtph_ps(_mm_set1_epi16(i16::from_le_bytes(value)));
        fn load(self, from: &[f32]) -> __m256 = _mm256_loadu_ps(from[..8].as_ptr());
        fn store(self, value: __m256, to: &mut [f32]) = _mm256_storeu_ps(to[..8].as_mut_ptr(), value);
        fn load_words(self, from: &[u8]) -> __m256i = _mm256_loadu_si256(from[..32].as_ptr().cast());
        fn load_u16(self, from: &[u8]) -> __m256i = _mm256_cvtepu16_epi32(_mm_loadu_si128(from[..16].as_ptr().cast()));
        fn load_i8(self, from: &[u8]) -> __m256i = _mm256_cvtepi8_epi32(_mm_loadu_si64(from[..8].as_ptr()));
        fn load_f16(self, from: &[u8]) -> __m256 = _mm256_cvtph_ps(_mm_loadu_si128(from[..16].as_ptr().cast()));
        fn store_i8(self, value: __m256i, to: &mut [u8]) = {
            let halves = _mm_packs_epi32(_mm256_castsi256_si128(value), _mm256_extracti128_si256::<1>(value));
            _mm_storeu_si64(to[..8].as_mut_ptr(), _mm_packs_epi16(halves, halves))
        };
        fn store_f16(self, value: __m256, to: &mut [u8]) =
            _mm_storeu_si128(to[..16].as_mut_ptr().cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value));
        fn div(self, a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
        fn mul_add(self, a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn max(self, a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        fn min(self, a: __m256, b: __m256) -> __m256 = _mm256_min_ps(a, b);
        fn where_at_least(self, keys: __m256, floor: __m256, values: __m256) -> __m256 =
            _mm256_and_ps(_mm256_cmp_ps::<_CMP_GE_OQ>(keys, floor), values);
        fn sum(self, a: __m256) -> f32 = {
            let four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        };
        fn largest(self, a: __m256) -> f32 = {
            let four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        };
        fn sums(self, v: &[__m256; MAX_LANES]) -> __m256 = {
            let low = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
            let high = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
            _mm256_add_ps(_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high))
        };
        fn spread(self, word: u32, step: usize) -> __m256i = {
            let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            _mm256_srlv_epi32(self.splat_i(word), self.mul_i(lanes, self.splat_i(step as u32)))
        };
        fn lookup(self, bits: usize, table: &[f32; 16], index: __m256i) -> __m256 = {
            let low = _mm256_permutevar8x32_ps(self.load(table), index);
            let high = _mm256_permutevar8x32_ps(self.load(&table[8..]), index);
            if bits < 4 { low } else { _mm256_blendv_ps(low, high, self.float_from_bits(self.shl(index, 28))) }
        };
        fn round(self, a: __m256) -> __m256i = _mm256_cvtps_epi32(a);
    }
}

#[target_feature(enable = "avx2")]
#[inline]
fn pinned(mut value: __m256i) -> __m256i {
    // SAFETY: there are no instructions.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}
