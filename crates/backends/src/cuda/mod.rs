//! The back end on tare's CUDA kernels.
//!
//! A pass of up to 16 tokens only queues launches on buffers that never move, so the queue can replay it as one graph.
//! The queue is started when the pass ends, if not before, so none of it waits while others use a sequence's state.
//! A step that no kernel takes goes by the portable path.

mod borrowing;
mod check;
mod expert_layer;
mod experts;
mod launches;
mod state;
mod steps;
mod trial;

pub use self::check::{Mismatch, check_products};
pub use self::steps::Cuda;
