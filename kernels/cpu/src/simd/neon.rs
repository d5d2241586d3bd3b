//! Four lanes: NEON, and optionally its dot product.
//!
//! The dot product and the f16 conversions are inline assembly, since stable Rust lacks some of their intrinsics.

use super::{MAX_LANES, Simd, Strided, intrinsics};
use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use tare_quant::Vector;

#[derive(Clone, Copy)]
pub(crate) struct Neon<const DOT: bool>(());

impl<const DOT: bool> Neon<DOT> {
    pub fn detect() -> Option<Self> {
        (is_aarch64_feature_detected!("neon") && (!DOT || is_aarch64_feature_detected!("dotprod"))).then_some(Self(()))
    }

    intrinsics! {
        fn widen_f16(self, halves: uint16x4_t) -> float32x4_t = {
            let wide;
            asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) wide, in(vreg) halves, options(pure, nomem, nostack));
            wide
        };
    }
}

#[target_feature(enable = "dotprod")]
#[inline]
fn signed_dot(mut total: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: registers only, and the function is compiled for the dot product.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) total, in(vreg) a, in(vreg) b, options(pure, nomem, nostack)
        );
    }
    total
}

impl<const DOT: bool> Vector for Neon<DOT> {
    type F = float32x4_t;
    type I = int32x4_t;

    intrinsics! {
        fn splat(self, value: f32) -> float32x4_t = vdupq_n_f32(value);
        fn splat_i(self, value: u32) -> int32x4_t = vdupq_n_s32(value as i32);
        fn add(self, a: float32x4_t, b: float32x4_t) -> float32x4_t = vaddq_f32(a, b);
        fn sub(self, a: float32x4_t, b: float32x4_t) -> float32x4_t = vsubq_f32(a, b);
        fn mul(self, a: float32x4_t, b: float32x4_t) -> float32x4_t = vmulq_f32(a, b);
        fn and(self, a: int32x4_t, b: int32x4_t) -> int32x4_t = vandq_s32(a, b);
        fn or(self, a: int32x4_t, b: int32x4_t) -> int32x4_t = vorrq_s32(a, b);
        fn add_i(self, a: int32x4_t, b: int32x4_t) -> int32x4_t = vaddq_s32(a, b);
        fn mul_i(self, a: int32x4_t, b: int32x4_t) -> int32x4_t = vmulq_s32(a, b);
        fn shl(self, a: int32x4_t, bits: usize) -> int32x4_t = vshlq_s32(a, vdupq_n_s32(bits as i32));
        fn shr(self, a: int32x4_t, bits: usize) -> int32x4_t =
            vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a), vdupq_n_s32(-(bits as i32))));
        fn shr_signed(self, a: int32x4_t, bits: usize) -> int32x4_t = vshlq_s32(a, vdupq_n_s32(-(bits as i32)));
        fn to_float(self, a: int32x4_t) -> float32x4_t = vcvtq_f32_s32(a);
        fn float_from_bits(self, a: int32x4_t) -> float32x4_t = vreinterpretq_f32_s32(a);
        fn bits(self, a: float32x4_t) -> int32x4_t = vreinterpretq_s32_f32(a);
        fn low_f16(self, a: int32x4_t) -> float32x4_t = self.widen_f16(vmovn_u32(vreinterpretq_u32_s32(a)));
        fn xor(self, a: int32x4_t, b: int32x4_t) -> int32x4_t = veorq_s32(a, b);
        fn lookup_bytes(self, table: &[u8; 16], index: int32x4_t) -> int32x4_t =
            vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_s32(index)));
    }
}

impl<const DOT: bool> Simd for Neon<DOT> {
    const NAME: &str = if DOT { "neon-dot" } else { "neon" };
    const LANES: usize = 4;
    const TILE_VECTORS: usize = 4;

    fn for_floats(self) -> impl Simd {
        Neon::<false>(())
    }

    #[inline(always)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        #[inline(never)]
        fn plain<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn dot<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        // SAFETY: `self` proves the instructions present.
        if DOT { unsafe { dot(f) } } else { plain(f) }
    }

    #[inline(always)]
    unsafe fn transpose4(self, from: Strided) -> [int32x4_t; 4] {
        // SAFETY: `self` proves the instructions present, and the caller vouches for the rows.
        unsafe {
            let mut rows = [self.splat_i(0); 4];
            for r in 0..4 {
                rows[r] = vreinterpretq_s32_u8(vld1q_u8(from.row(r)));
            }
            let (a, b) = (vzip1q_s32(rows[0], rows[2]), vzip1q_s32(rows[1], rows[3]));
            let (c, d) = (vzip2q_s32(rows[0], rows[2]), vzip2q_s32(rows[1], rows[3]));
            [vzip1q_s32(a, b), vzip2q_s32(a, b), vzip1q_s32(c, d), vzip2q_s32(c, d)]
        }
    }

    intrinsics! {
        // Unsigned weights are under 128, so each is a signed product.
        fn dot(self, _are_signed: bool, run: int32x4_t, weights: int32x4_t, inputs: int32x4_t) -> int32x4_t = {
            let (a, b) = (vreinterpretq_s8_s32(weights), vreinterpretq_s8_s32(inputs));
            if DOT {
                signed_dot(run, a, b)
            } else {
                vpadalq_s16(run, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)))
            }
        };
        fn dot_i16(self, total: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t = {
            let (a, b) = (vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b));
            vaddq_s32(total, vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)))
        };
        fn splat_f16(self, value: [u8; 2]) -> float32x4_t = self.widen_f16(vdup_n_u16(u16::from_le_bytes(value)));
        fn load(self, from: &[f32]) -> float32x4_t = vld1q_f32(from[..4].as_ptr());
        fn store(self, value: float32x4_t, to: &mut [f32]) = vst1q_f32(to[..4].as_mut_ptr(), value);
        fn load_words(self, from: &[u8]) -> int32x4_t = vreinterpretq_s32_u8(vld1q_u8(from[..16].as_ptr()));
        fn load_u16(self, from: &[u8]) -> int32x4_t =
            vreinterpretq_s32_u32(vmovl_u16(vreinterpret_u16_u8(vld1_u8(from[..8].as_ptr()))));
        fn load_i8(self, from: &[u8]) -> int32x4_t = {
            let bytes = vreinterpret_s8_u32(vdup_n_u32(from[..4].as_ptr().cast::<u32>().read_unaligned()));
            vmovl_s16(vget_low_s16(vmovl_s8(bytes)))
        };
        fn load_f16(self, from: &[u8]) -> float32x4_t = self.widen_f16(vreinterpret_u16_u8(vld1_u8(from[..8].as_ptr())));
        fn store_i8(self, value: int32x4_t, to: &mut [u8]) = {
            let halves = vmovn_s32(value);
            let bytes = vreinterpret_u32_s8(vmovn_s16(vcombine_s16(halves, halves)));
            to[..4].copy_from_slice(&vget_lane_u32::<0>(bytes).to_le_bytes())
        };
        fn store_f16(self, value: float32x4_t, to: &mut [u8]) = {
            let halves: uint8x8_t;
            asm!("fcvtn {0:v}.4h, {1:v}.4s", lateout(vreg) halves, in(vreg) value, options(pure, nomem, nostack));
            vst1_u8(to[..8].as_mut_ptr(), halves)
        };
        fn div(self, a: float32x4_t, b: float32x4_t) -> float32x4_t = vdivq_f32(a, b);
        fn mul_add(self, a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t = vfmaq_f32(c, a, b);
        fn max(self, a: float32x4_t, b: float32x4_t) -> float32x4_t = vbslq_f32(vcgtq_f32(a, b), a, b);
        fn min(self, a: float32x4_t, b: float32x4_t) -> float32x4_t = vminq_f32(a, b);
        fn where_at_least(self, keys: float32x4_t, floor: float32x4_t, values: float32x4_t) -> float32x4_t =
            vbslq_f32(vcgeq_f32(keys, floor), values, self.zero());
        fn sum(self, a: float32x4_t) -> f32 = vaddvq_f32(a);
        fn largest(self, a: float32x4_t) -> f32 = vmaxvq_f32(a);
        fn sums(self, v: &[float32x4_t; MAX_LANES]) -> float32x4_t =
            vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3]));
        fn spread(self, word: u32, step: usize) -> int32x4_t = {
            let shifts = vmulq_n_s32(vld1q_s32([0, -1, -2, -3].as_ptr()), step as i32);
            vreinterpretq_s32_u32(vshlq_u32(vdupq_n_u32(word), shifts))
        };
        fn lookup(self, _bits: usize, table: &[f32; 16], index: int32x4_t) -> float32x4_t = {
            let bytes = vmlaq_n_s32(self.splat_i(0x0302_0100), self.masked(index, 15), 0x0404_0404);
            vreinterpretq_f32_u8(vqtbl4q_u8(vld1q_u8_x4(table.as_ptr().cast()), vreinterpretq_u8_s32(bytes)))
        };
        fn round(self, a: float32x4_t) -> int32x4_t = vcvtnq_s32_f32(a);
    }
}
