//! Block formats: how ggml lays out weights.
//!
//! Each type states its layout twice, side by side in `types/`: a scalar decoder, which is its readable definition and
//! the test of the other, and an unpacking of several rows' blocks into vector lanes, which the CPU kernels compile for each instruction set.

// Index loops with constant bounds are what the compiler unrolls into registers.
#![allow(clippy::needless_range_loop)]

/// Repeats a block for each listed value, so that everything derived from it is a constant.
macro_rules! unrolled {
    ($name:ident in [$($value:literal),*] $body:block) => { $({ let $name: usize = $value; $body })* };
}

/// A closure of one index that is compiled into its caller, and so for the caller's instruction set.
macro_rules! inlined {
    (|$i:ident| $word:expr) => {
        std::convert::identity(
            #[inline(always)]
            |$i: usize| $word,
        )
    };
}

mod cache_rows;
mod format;
pub mod pages;
mod rounding;
mod types;
mod vector;

pub use cache_rows::{RowFormat, hadamard, levels, rotation_size, store_levels, tiers};
pub use format::{Decode, Encode, Fit, Form, Format, GroupScale, Scales, Sink, Unpacking, Visitor};
pub use rounding::largest_size;
pub use types::BlockType;
pub use types::float::{Bf16Pairs, F32};
pub use types::fp8::BlockScales;
pub use vector::{Block, Grid, Indices, Vector};
