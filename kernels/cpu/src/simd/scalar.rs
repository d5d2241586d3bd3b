//! One lane in plain Rust: the meaning of each vector operation.

use super::{MAX_LANES, Simd, Strided};
use half::f16;
use tare_quant::Vector;

#[derive(Clone, Copy)]
pub(crate) struct Scalar;

macro_rules! plain {
    ($(fn $name:ident($this:ident, $($argument:ident: $kind:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name($this, $($argument: $kind),*) $(-> $result)? {
            $body
        }
    )*};
}

impl Vector for Scalar {
    type F = f32;
    type I = u32;

    plain! {
        fn splat(self, value: f32) -> f32 = value;
        fn splat_i(self, value: u32) -> u32 = value;
        fn add(self, a: f32, b: f32) -> f32 = a + b;
        fn sub(self, a: f32, b: f32) -> f32 = a - b;
        fn mul(self, a: f32, b: f32) -> f32 = a * b;
        fn and(self, a: u32, b: u32) -> u32 = a & b;
        fn or(self, a: u32, b: u32) -> u32 = a | b;
        fn add_i(self, a: u32, b: u32) -> u32 = a.wrapping_add(b);
        fn mul_i(self, a: u32, b: u32) -> u32 = a.wrapping_mul(b);
        fn shl(self, a: u32, bits: usize) -> u32 = a << bits;
        fn shr(self, a: u32, bits: usize) -> u32 = a >> bits;
        fn shr_signed(self, a: u32, bits: usize) -> u32 = (a as i32 >> bits) as u32;
        fn to_float(self, a: u32) -> f32 = a as i32 as f32;
        fn float_from_bits(self, a: u32) -> f32 = f32::from_bits(a);
        fn bits(self, a: f32) -> u32 = a.to_bits();
        fn low_f16(self, a: u32) -> f32 = f16::from_bits(a as u16).to_f32();
        fn xor(self, a: u32, b: u32) -> u32 = a ^ b;
        fn lookup_bytes(self, table: &[u8; 16], index: u32) -> u32 =
            u32::from_le_bytes(index.to_le_bytes().map(|byte| table[usize::from(byte) % 16]));
    }
}

impl Simd for Scalar {
    const NAME: &str = "scalar";
    const LANES: usize = 1;
    const TILE_VECTORS: usize = 1;

    #[inline(never)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        f()
    }

    #[inline(always)]
    unsafe fn transpose4(self, from: Strided) -> [u32; 4] {
        // SAFETY: the caller vouches for 16 bytes.
        unsafe { from.row(0).cast::<[u32; 4]>().read_unaligned() }.map(u32::from_le)
    }

    #[inline(always)]
    fn dot(self, are_signed: bool, run: u32, weights: u32, inputs: u32) -> u32 {
        let mut total = run as i32;
        for (weight, input) in weights.to_le_bytes().into_iter().zip(inputs.to_le_bytes()) {
            let weight = if are_signed { i32::from(weight as i8) } else { i32::from(weight) };
            total += weight * i32::from(input as i8);
        }
        total as u32
    }

    plain! {
        fn splat_f16(self, value: [u8; 2]) -> f32 = f16::from_le_bytes(value).to_f32();
        fn load(self, from: &[f32]) -> f32 = from[0];
        fn store(self, value: f32, to: &mut [f32]) = to[0] = value;
        fn load_words(self, from: &[u8]) -> u32 = u32::from_le_bytes([from[0], from[1], from[2], from[3]]);
        fn load_u16(self, from: &[u8]) -> u32 = u16::from_le_bytes([from[0], from[1]]).into();
        fn load_i8(self, from: &[u8]) -> u32 = from[0] as i8 as u32;
        fn load_f16(self, from: &[u8]) -> f32 = f16::from_le_bytes([from[0], from[1]]).to_f32();
        fn store_i8(self, value: u32, to: &mut [u8]) = to[0] = value as u8;
        fn store_f16(self, value: f32, to: &mut [u8]) = to[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
        fn div(self, a: f32, b: f32) -> f32 = a / b;
        fn mul_add(self, a: f32, b: f32, c: f32) -> f32 = a * b + c;
        fn max(self, a: f32, b: f32) -> f32 = if a > b { a } else { b };
        fn min(self, a: f32, b: f32) -> f32 = if a < b { a } else { b };
        fn where_at_least(self, keys: f32, floor: f32, values: f32) -> f32 =
            if keys >= floor { values } else { 0.0 };
        fn sum(self, a: f32) -> f32 = a;
        fn largest(self, a: f32) -> f32 = a;
        fn sums(self, vectors: &[f32; MAX_LANES]) -> f32 = vectors[0];
        fn spread(self, word: u32, _step: usize) -> u32 = word;
        fn lookup(self, _bits: usize, table: &[f32; 16], index: u32) -> f32 = table[index as usize % 16];
        fn round(self, a: f32) -> u32 = a.round_ties_even() as i32 as u32;
    }
}
