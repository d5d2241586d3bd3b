//! Sixteen lanes: AVX-512 F, BW, DQ and VL, and optionally VNNI and BF16.

use super::{MAX_LANES, Simd, Strided, intrinsics};
use std::arch::x86_64::*;
use std::mem::transmute;
use tare_quant::{Grid, GroupScale, Vector};

/// Repeats a block for each listed value, so that everything derived from it is a constant.
macro_rules! unrolled {
    ($name:ident in [$($value:literal),*] $body:block) => { $({ let $name: usize = $value; $body })* };
}

#[derive(Clone, Copy)]
pub(crate) struct Avx512<const VNNI: bool, const BF16: bool>(());

impl<const VNNI: bool, const BF16: bool> Avx512<VNNI, BF16> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!(VNNI || BF16) || is_x86_feature_detected!("avx512vnni"))
            && (!BF16 || is_x86_feature_detected!("avx512bf16"));
        present.then_some(Self(()))
    }

    intrinsics! {
        // Transposes the 4 × 4 words within each 128-bit quarter.
        fn transpose_quarters(self, rows: [__m512i; 4]) -> [__m512i; 4] = {
            let (a, b) = (_mm512_unpacklo_epi32(rows[0], rows[1]), _mm512_unpacklo_epi32(rows[2], rows[3]));
            let (c, d) = (_mm512_unpackhi_epi32(rows[0], rows[1]), _mm512_unpackhi_epi32(rows[2], rows[3]));
            [
                _mm512_unpacklo_epi64(a, b),
                _mm512_unpackhi_epi64(a, b),
                _mm512_unpacklo_epi64(c, d),
                _mm512_unpackhi_epi64(c, d),
            ]
        };
        // Word `i` of each quarter is the sum of that quarter of vector `i`.
        fn quarter_sums(self, v: &[__m512]) -> __m512 = {
            let a = self.add(_mm512_unpacklo_ps(v[0], v[1]), _mm512_unpackhi_ps(v[0], v[1]));
            let b = self.add(_mm512_unpacklo_ps(v[2], v[3]), _mm512_unpackhi_ps(v[2], v[3]));
            self.add(_mm512_shuffle_ps::<0x44>(a, b), _mm512_shuffle_ps::<0xee>(a, b))
        };
        // Adds neighbouring quarters: those of `a` give the low half, those of `b` the high one.
        fn fold_quarters(self, a: __m512, b: __m512) -> __m512 =
            self.add(_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0xdd>(a, b));
    }
}

impl<const VNNI: bool, const BF16: bool> Vector for Avx512<VNNI, BF16> {
    type F = __m512;
    type I = __m512i;

    const SIGNED_BIAS: i32 = if VNNI { 128 } else { 0 };

    intrinsics! {
        fn splat(self, value: f32) -> __m512 = _mm512_set1_ps(value);
        fn splat_i(self, value: u32) -> __m512i = _mm512_set1_epi32(value as i32);
        fn add(self, a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn sub(self, a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn mul(self, a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn and(self, a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        fn or(self, a: __m512i, b: __m512i) -> __m512i = _mm512_or_si512(a, b);
        fn add_i(self, a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        fn mul_i(self, a: __m512i, b: __m512i) -> __m512i = _mm512_mullo_epi32(a, b);
        fn shl(self, a: __m512i, bits: usize) -> __m512i = _mm512_sllv_epi32(a, self.splat_i(bits as u32));
        fn shr(self, a: __m512i, bits: usize) -> __m512i = _mm512_srlv_epi32(a, self.splat_i(bits as u32));
        fn shr_signed(self, a: __m512i, bits: usize) -> __m512i = _mm512_srav_epi32(a, self.splat_i(bits as u32));
        fn to_float(self, a: __m512i) -> __m512 = _mm512_cvtepi32_ps(a);
        fn float_from_bits(self, a: __m512i) -> __m512 = _mm512_castsi512_ps(a);
        fn bits(self, a: __m512) -> __m512i = _mm512_castps_si512(a);
        fn low_f16(self, a: __m512i) -> __m512 = _mm512_cvtph_ps(_mm512_cvtepi32_epi16(a));
        fn xor(self, a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        fn lookup_bytes(self, table: &[u8; 16], index: __m512i) -> __m512i =
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), index);
    }

    /// A permute picks from 64 entries, and the index's higher bits choose among the permutes.
    #[inline(always)]
    fn lookup_halves<const N: usize>(self, grid: &Grid<N>, index: __m512i) -> __m512i {
        // SAFETY: `self` proves the instructions present, and each load is of half a part.
        unsafe {
            let mut picked = [index; 32];
            for (picked, part) in picked.iter_mut().zip(grid.entries.as_chunks::<64>().0) {
                let [low, high] = [part.as_ptr(), part[32..].as_ptr()];
                *picked =
                    _mm512_permutex2var_epi16(_mm512_loadu_si512(low.cast()), index, _mm512_loadu_si512(high.cast()));
            }
            unrolled!(level in [0, 1, 2, 3, 4] {
                let upper = _mm512_test_epi16_mask(index, _mm512_set1_epi16(64 << level));
                for i in 0..N >> (7 + level) {
                    picked[i] = _mm512_mask_blend_epi16(upper, picked[2 * i], picked[2 * i + 1]);
                }
            });
            picked[0]
        }
    }
}

impl<const VNNI: bool, const BF16: bool> Simd for Avx512<VNNI, BF16> {
    const NAME: &str = match (VNNI, BF16) {
        (_, true) => "avx512-bf16",
        (true, _) => "avx512-vnni",
        _ => "avx512",
    };
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    const BF16: bool = BF16;
    const FAST_I16: bool = VNNI;
    const NARROW_DOT: bool = !VNNI;
    /// With bf16, this type multiplies blocks only beside AMX.
    const WHOLE_TOTALS: bool = !VNNI || BF16;

    fn without_bf16(self) -> impl Simd {
        Avx512::<VNNI, false>(())
    }

    fn for_floats(self) -> impl Simd {
        Avx512::<false, false>(())
    }

    #[inline(always)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        #[inline(never)]
        fn plain<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        #[inline(never)]
        fn vnni<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")]
        #[inline(never)]
        fn bf16<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        // SAFETY: `self` proves the instructions present.
        unsafe {
            if BF16 {
                bf16(f)
            } else if VNNI {
                vnni(f)
            } else {
                plain(f)
            }
        }
    }

    #[inline(always)]
    unsafe fn transpose4(self, from: Strided) -> [__m512i; 4] {
        // SAFETY: `self` proves the instructions present, and the caller vouches for the rows.
        unsafe {
            let mut rows = [_mm512_setzero_si512(); 4];
            for r in 0..4 {
                let low = _mm256_loadu2_m128i(from.row(r + 4).cast(), from.row(r).cast());
                let high = _mm256_loadu2_m128i(from.row(r + 12).cast(), from.row(r + 8).cast());
                rows[r] = _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high);
            }
            self.transpose_quarters(rows)
        }
    }

    #[inline(always)]
    unsafe fn transpose8(self, from: Strided) -> [__m512i; 8] {
        // SAFETY: `self` proves the instructions present, and the caller vouches for the rows.
        unsafe {
            let (mut front, mut back) = ([_mm512_setzero_si512(); 4], [_mm512_setzero_si512(); 4]);
            for r in 0..4 {
                let mut pairs = [_mm512_setzero_si512(); 2];
                for half in 0..2 {
                    let low = _mm512_castsi256_si512(_mm256_loadu_si256(from.row(r + 8 * half).cast()));
                    pairs[half] = _mm512_inserti64x4::<1>(low, _mm256_loadu_si256(from.row(r + 8 * half + 4).cast()));
                }
                front[r] = _mm512_shuffle_i32x4::<0x88>(pairs[0], pairs[1]);
                back[r] = _mm512_shuffle_i32x4::<0xdd>(pairs[0], pairs[1]);
            }
            let (a, b) = (self.transpose_quarters(front), self.transpose_quarters(back));
            [a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]]
        }
    }

    intrinsics! {
        fn dot(self, are_signed: bool, run: __m512i, weights: __m512i, inputs: __m512i) -> __m512i = if VNNI {
            _mm512_dpbusd_epi32(run, weights, inputs)
        } else if are_signed {
            let flipped = _mm512_mask_sub_epi8(inputs, _mm512_movepi8_mask(weights), self.splat_i(0), inputs);
            self.add_runs(run, _mm512_maddubs_epi16(_mm512_abs_epi8(weights), flipped))
        } else {
            self.add_runs(run, _mm512_maddubs_epi16(weights, inputs))
        };
        fn add_runs(self, a: __m512i, b: __m512i) -> __m512i = if VNNI { self.add_i(a, b) } else { _mm512_add_epi16(a, b) };
        fn halve_run(self, run: __m512i, bits: usize) -> __m512i =
            if VNNI { self.shr_signed(run, bits) } else { _mm512_sra_epi16(run, _mm_cvtsi32_si128(bits as i32)) };
        fn widen_scale(self, scale: GroupScale<Self>, is_signed: bool) -> __m512i = if VNNI {
            self.scale_for_wide_runs(scale)
        } else {
            let firsts = _mm512_broadcast_i32x4(_mm_setr_epi8(0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12));
            let picks = self.add_i(firsts, self.splat_i(scale.byte as u32 * 0x0101_0101));
            let repeated = _mm512_shuffle_epi8(scale.bytes, picks);
            if is_signed { _mm512_srai_epi16::<8>(repeated) } else { self.masked(repeated, 0x00ff_00ff) }
        };
        fn dot_bf16(self, total: __m512, a: __m512i, b: __m512i) -> __m512 = {
            assert!(BF16, "bf16 inputs need the bf16 instructions");
            _mm512_dpbf16_ps(total, transmute::<__m512i, __m512bh>(a), transmute::<__m512i, __m512bh>(b))
        };
        fn dot_i16(self, total: __m512i, a: __m512i, b: __m512i) -> __m512i =
            if VNNI { fused_dot_i16(total, a, b) } else { self.add_i(total, _mm512_madd_epi16(a, b)) };
        fn pin(self, value: __m512i) -> __m512i = pinned(value);
        fn splat_f16(self, value: [u8; 2]) -> __m512 = _mm512_cvtph_ps(_mm256_set1_epi16(i16::from_le_bytes(value)));
        fn load(self, from: &[f32]) -> __m512 = _mm512_loadu_ps(from[..16].as_ptr());
        fn store(self, value: __m512, to: &mut [f32]) = _mm512_storeu_ps(to[..16].as_mut_ptr(), value);
        fn load_words(self, from: &[u8]) -> __m512i = _mm512_loadu_si512(from[..64].as_ptr().cast());
        fn load_u16(self, from: &[u8]) -> __m512i = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from[..32].as_ptr().cast()));
        fn load_i8(self, from: &[u8]) -> __m512i = _mm512_cvtepi8_epi32(_mm_loadu_si128(from[..16].as_ptr().cast()));
        fn load_f16(self, from: &[u8]) -> __m512 = _mm512_cvtph_ps(_mm256_loadu_si256(from[..32].as_ptr().cast()));
        fn store_i8(self, value: __m512i, to: &mut [u8]) =
            _mm_storeu_si128(to[..16].as_mut_ptr().cast(), _mm512_cvtepi32_epi8(value));
        fn store_f16(self, value: __m512, to: &mut [u8]) =
            _mm256_storeu_si256(to[..32].as_mut_ptr().cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value));
        fn div(self, a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn max(self, a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn min(self, a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        fn where_at_least(self, keys: __m512, floor: __m512, values: __m512) -> __m512 =
            _mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_GE_OQ>(keys, floor), values);
        fn sum(self, a: __m512) -> f32 = _mm512_reduce_add_ps(a);
        fn largest(self, a: __m512) -> f32 = _mm512_reduce_max_ps(a);
        fn sums(self, v: &[__m512; MAX_LANES]) -> __m512 = self.fold_quarters(
            self.fold_quarters(self.quarter_sums(&v[..4]), self.quarter_sums(&v[4..8])),
            self.fold_quarters(self.quarter_sums(&v[8..12]), self.quarter_sums(&v[12..])),
        );
        fn spread(self, word: u32, step: usize) -> __m512i = {
            let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            _mm512_srlv_epi32(self.splat_i(word), self.mul_i(lanes, self.splat_i(step as u32)))
        };
        fn lookup(self, _bits: usize, table: &[f32; 16], index: __m512i) -> __m512 =
            _mm512_permutexvar_ps(index, self.load(table));
        fn lookup_apart(self, table: &[f32; 16], low: __m512i, high: &[u8; 4], at: usize) -> __m512 = {
            let is_upper = u16::from_le_bytes(high.as_chunks().0[at / 16]);
            let lower = _mm512_broadcast_f32x4(_mm_loadu_ps(table.as_ptr()));
            let upper = _mm512_broadcast_f32x4(_mm_loadu_ps(table[4..].as_ptr()));
            _mm512_mask_permutevar_ps(_mm512_permutevar_ps(lower, low), is_upper, upper, low)
        };
        fn round(self, a: __m512) -> __m512i = _mm512_cvtps_epi32(a);
    }
}

#[target_feature(enable = "avx512f")]
#[inline]
fn pinned(mut value: __m512i) -> __m512i {
    // SAFETY: there are no instructions.
    unsafe { std::arch::asm!("/* {} */", inout(zmm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

/// In assembly because the compiler splits the intrinsic into a multiply and an add, which halves its rate on Intel.
#[target_feature(enable = "avx512f,avx512vnni")]
#[inline]
fn fused_dot_i16(mut total: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: registers only, and the function is compiled for VNNI.
    unsafe {
        std::arch::asm!(
            "vpdpwssd {}, {}, {}",
            inout(zmm_reg) total, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags)
        );
    }
    total
}
