//! The back end on tare's CUDA kernels.
//!
//! A pass of a few tokens only queues launches on buffers that never move, so the queue can replay it as one graph. A
//! step that no kernel takes goes to the portable path: any single operation, attention over a ring, and the dense
//! products of a longer pass.

mod check;
mod steps;

pub use self::check::Mismatch;
pub use self::steps::Cuda;
