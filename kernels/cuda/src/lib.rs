//! The CUDA kernels in `cu/`, and a safe queue that launches them on Candle's tensors.
//!
//! Only [`gpu`] needs CUDA. The rest works through a [`Driver`], which the tests provide by running the kernels' own
//! source on the host.

#![allow(unsafe_code)]

mod arguments;
mod attention;
mod attention_tiles;
mod cache;
mod delta;
mod driver;
mod elementwise;
mod experts;
#[cfg_attr(not(feature = "cuda"), path = "no_gpu.rs")]
pub mod gpu;
mod loans;
mod matrix;
mod products;
mod queue;
mod unavailable;

pub use attention::{Attention, Chosen, HEAD_SIZES, SPLITS};
pub use cache::{Run, Side, Tiers};
pub use delta::{DeltaLayer, MOST_KEY_CHANNELS, MOST_TAPS, Recurrence};
pub use driver::{Card, Driver, Graph, Kernel, Launch, MOST_LAUNCH_SHARED_BYTES, Multiplication, Transfer};
pub use elementwise::{Activation, Operation, Rows, RunNorm};
pub use experts::{Clamp, Experts, MOST_EXPERTS, Router, Stacks};
pub use loans::Loans;
pub use matrix::{Gated, Matrix, Stored};
pub use products::{Input, Product, UNIT};
pub use queue::{Queue, Workspace};
pub use unavailable::Unavailable;

/// The most tokens in a step whose products are all in f32.
pub const FEW_TOKENS: usize = 4;
/// The most tokens in a step that takes only the fused kernels, and so is replayed as a graph. cuBLAS multiplies more.
pub const BATCH_TOKENS: usize = 16;
