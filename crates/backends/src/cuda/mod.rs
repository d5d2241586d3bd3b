//! The back end on tare's CUDA kernels.
//!
//! A pass of up to 16 tokens only queues launches on buffers that never move, so the queue can replay it as one graph.
//! The queue is started when the pass ends, if not before, so none of it waits while others use a sequence's state.
//! An operation that no fusion covers and no kernel takes goes to the portable path.

mod check;
mod state;
mod steps;

pub use self::check::{Mismatch, check_products};
pub use self::steps::Cuda;
