//! Every tensor type, with the format of each that runs.

mod codebook;
pub(crate) mod float;
mod fp4;
pub(crate) mod fp8;
mod iq1;
mod iq2;
mod iq3;
mod iq4;
mod k_blocks;
mod low_k_blocks;
mod small_blocks;
mod ternary;

use crate::format::Visitor;
use std::fmt;

macro_rules! block_types {
    ($($name:ident = $id:literal, $values:literal values in $bytes:literal $(, by $format:ty)?;)*) => {
        /// A tensor type. Its discriminant is its id in a GGUF.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum BlockType { $($name = $id),* }

        impl BlockType {
            /// Every type whose layout is known, whether or not it can be decoded.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$name => stringify!($name)),* }
            }

            #[inline(always)]
            pub const fn block_values(self) -> usize {
                match self { $(Self::$name => $values),* }
            }

            #[inline(always)]
            pub const fn block_bytes(self) -> usize {
                match self { $(Self::$name => $bytes),* }
            }

            /// Calls the visitor with the type's format, if it has one.
            #[inline(always)]
            pub fn visit<V: Visitor>(self, visitor: V) -> Option<V::Output> {
                match self {
                    $($(Self::$name => Some(visitor.visit::<$format>()),)?)*
                    _ => None,
                }
            }
        }
    };
}

block_types! {
    F32 = 0, 1 values in 4, by float::F32;
    F16 = 1, 1 values in 2, by float::F16;
    Q4_0 = 2, 32 values in 18, by small_blocks::Q4_0;
    Q4_1 = 3, 32 values in 20, by small_blocks::Q4_1;
    Q5_0 = 6, 32 values in 22, by small_blocks::Q5_0;
    Q5_1 = 7, 32 values in 24, by small_blocks::Q5_1;
    Q8_0 = 8, 32 values in 34, by small_blocks::Q8_0;
    Q8_1 = 9, 32 values in 36;
    Q2_K = 10, 256 values in 84, by low_k_blocks::Q2K;
    Q3_K = 11, 256 values in 110, by low_k_blocks::Q3K;
    Q4_K = 12, 256 values in 144, by k_blocks::Q4K;
    Q5_K = 13, 256 values in 176, by k_blocks::Q5K;
    Q6_K = 14, 256 values in 210, by k_blocks::Q6K;
    Q8_K = 15, 256 values in 292;
    IQ2_XXS = 16, 256 values in 66, by iq2::Iq2Xxs;
    IQ2_XS = 17, 256 values in 74, by iq2::Iq2Xs;
    IQ3_XXS = 18, 256 values in 98, by iq3::Iq3Xxs;
    IQ1_S = 19, 256 values in 50, by iq1::Iq1S;
    IQ4_NL = 20, 32 values in 18, by iq4::Iq4Nl;
    IQ3_S = 21, 256 values in 110, by iq3::Iq3S;
    IQ2_S = 22, 256 values in 82, by iq2::Iq2S;
    IQ4_XS = 23, 256 values in 136, by iq4::Iq4Xs;
    I8 = 24, 1 values in 1;
    I16 = 25, 1 values in 2;
    I32 = 26, 1 values in 4;
    I64 = 27, 1 values in 8;
    F64 = 28, 1 values in 8;
    IQ1_M = 29, 256 values in 56, by iq1::Iq1M;
    BF16 = 30, 1 values in 2, by float::Bf16;
    TQ1_0 = 34, 256 values in 54, by ternary::Tq1;
    TQ2_0 = 35, 256 values in 66, by ternary::Tq2;
    MXFP4 = 39, 32 values in 17, by fp4::Mxfp4;
    NVFP4 = 40, 64 values in 36, by fp4::Nvfp4;
    Q1_0 = 41, 128 values in 18, by ternary::Q1_0;
    Q2_0 = 42, 64 values in 18, by ternary::Q2_0;
    // PrismML's two. Its older files give the first the number and the name of Q2_0.
    PQ2_0 = 142, 128 values in 34, by ternary::Pq2_0;
    PTQ1_0 = 143, 128 values in 28;
    // Only checkpoints have this one, so its number is no GGUF's.
    F8_E4M3 = 255, 1 values in 1, by fp8::E4M3;
}

impl BlockType {
    /// The type that a GGUF means by `id`.
    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|&kind| kind.id() == id && kind != Self::F8_E4M3)
    }

    pub const fn id(self) -> u32 {
        self as u32
    }

    /// Bytes that hold `values`, or `None` when they are not whole blocks or the size overflows.
    pub fn checked_bytes(self, values: u64) -> Option<u64> {
        let block = self.block_values() as u64;
        values.is_multiple_of(block).then(|| (values / block).checked_mul(self.block_bytes() as u64))?
    }

    /// Bytes that hold `values`, which the caller knows to be whole blocks.
    #[inline(always)]
    pub const fn bytes(self, values: usize) -> usize {
        // Every block has a power of two of values, and a shift takes far less time than a division.
        (values >> self.block_values().trailing_zeros()) * self.block_bytes()
    }
}

impl fmt::Display for BlockType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
