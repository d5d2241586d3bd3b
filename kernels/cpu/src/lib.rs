//! Fast loops over slices, written once over a small vector trait and compiled for each instruction set.
//!
//! Nothing here allocates on a hot path or starts a thread: callers lend scratch and threads.

#![allow(unsafe_code)]
// Index loops with constant bounds are what the compiler unrolls into registers.
#![allow(clippy::needless_range_loop)]

#[macro_use]
mod unroll;
#[macro_use]
mod isa;

pub mod attention;
pub mod delta;
pub mod elementwise;
pub mod input;
pub mod limits;
pub mod logits;
pub mod matmul;
pub mod parts;
mod prefetch;
mod simd;
pub mod thread_pool;
mod trial;
mod warming;

pub use isa::Isa;

/// The largest part of `scratch` that starts on a cache line. Sizes of scratch include the slack for this.
fn aligned(scratch: &mut [f32]) -> &mut [f32] {
    let skip = scratch.as_ptr().align_offset(64);
    &mut scratch[skip..]
}

/// Words that [`aligned`] may drop.
const ALIGNMENT_WORDS: usize = 16;
