//! Block formats: how ggml lays out weights, and the scalar code that states each layout.
//!
//! The decoders here are the readable definition of each format and the oracle for the vector kernels.

mod cache_rows;
mod float;
mod k_blocks;
mod small_blocks;

pub use cache_rows::{RowFormat, hadamard, levels, rotation_size, tiers};

use std::fmt;

/// Turns whole blocks into their values.
pub type Decode = fn(&[u8], &mut [f32]);
/// Turns values into whole blocks.
pub type Encode = fn(&[f32], &mut [u8]);

macro_rules! block_types {
    ($($name:ident = $id:literal, $values:literal values in $bytes:literal;)*) => {
        /// A ggml tensor type. Its discriminant is its id in a GGUF.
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
        }
    };
}

block_types! {
    F32 = 0, 1 values in 4;
    F16 = 1, 1 values in 2;
    Q4_0 = 2, 32 values in 18;
    Q4_1 = 3, 32 values in 20;
    Q5_0 = 6, 32 values in 22;
    Q5_1 = 7, 32 values in 24;
    Q8_0 = 8, 32 values in 34;
    Q8_1 = 9, 32 values in 36;
    Q2_K = 10, 256 values in 84;
    Q3_K = 11, 256 values in 110;
    Q4_K = 12, 256 values in 144;
    Q5_K = 13, 256 values in 176;
    Q6_K = 14, 256 values in 210;
    Q8_K = 15, 256 values in 292;
    IQ2_XXS = 16, 256 values in 66;
    IQ2_XS = 17, 256 values in 74;
    IQ3_XXS = 18, 256 values in 98;
    IQ1_S = 19, 256 values in 50;
    IQ4_NL = 20, 32 values in 18;
    IQ3_S = 21, 256 values in 110;
    IQ2_S = 22, 256 values in 82;
    IQ4_XS = 23, 256 values in 136;
    I8 = 24, 1 values in 1;
    I16 = 25, 1 values in 2;
    I32 = 26, 1 values in 4;
    I64 = 27, 1 values in 8;
    F64 = 28, 1 values in 8;
    IQ1_M = 29, 256 values in 56;
    BF16 = 30, 1 values in 2;
    TQ1_0 = 34, 256 values in 54;
    TQ2_0 = 35, 256 values in 66;
    MXFP4 = 39, 32 values in 17;
}

impl BlockType {
    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|kind| kind.id() == id)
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
        values / self.block_values() * self.block_bytes()
    }

    /// The type's decoder. A type runs exactly when it has one.
    pub fn decoder(self) -> Option<Decode> {
        Some(match self {
            Self::F32 => float::decode_f32,
            Self::F16 => float::decode_f16,
            Self::BF16 => float::decode_bf16,
            Self::Q4_0 => small_blocks::decode_q4_0,
            Self::Q5_0 => small_blocks::decode_q5_0,
            Self::Q8_0 => small_blocks::decode_q8_0,
            Self::Q4_K => k_blocks::decode_q4_k,
            Self::Q5_K => k_blocks::decode_q5_k,
            Self::Q6_K => k_blocks::decode_q6_k,
            _ => return None,
        })
    }

    /// The type's encoder, where there is one.
    pub fn encoder(self) -> Option<Encode> {
        Some(match self {
            Self::F32 => float::encode_f32,
            Self::F16 => float::encode_f16,
            Self::BF16 => float::encode_bf16,
            Self::Q4_0 => small_blocks::encode_q4_0,
            Self::Q5_0 => small_blocks::encode_q5_0,
            Self::Q8_0 => small_blocks::encode_q8_0,
            _ => return None,
        })
    }
}

impl fmt::Display for BlockType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
