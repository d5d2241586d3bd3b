//! The CUDA kernels in `cu/`, and a safe queue that launches them on Candle's tensors.
//!
//! Only [`gpu`] needs CUDA. The rest works through a [`Driver`], which the tests provide by running the kernels' own
//! source on the host.

#![allow(unsafe_code)]

mod arguments;
mod attention;
mod driver;
mod experts;
#[cfg_attr(not(feature = "cuda"), path = "no_gpu.rs")]
pub mod gpu;
mod matrix;
mod products;
mod queue;

pub use attention::{Fresh, HEAD_SIZES, Run, SPLITS, Side, Tiers};
pub use driver::{Card, Driver, Graph, Kernel, Launch, Unavailable};
pub use experts::{Experts, MOST_EXPERTS, MOST_GROUPED_TOKENS, Routing};
pub use matrix::{Matrix, candle_type};
pub use products::{Input, Product, UNIT};
pub use queue::Queue;

/// The most tokens in a step whose products go through the decode kernels. Each token decodes the weights again, so
/// cuBLAS is faster for more.
pub const FEW_TOKENS: usize = 4;
