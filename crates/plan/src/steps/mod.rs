//! A program as the list of steps that a back end runs and that the plan prices.
//!
//! A *step* is a run of operations that one kernel does, or a single operation. A *pass* takes some tokens through every
//! step.

mod fuse;
mod gpu_kernels;
mod list;
mod places;
mod step;

pub use self::fuse::Fusion;
pub use self::gpu_kernels::{GpuLimits, NoKernel};
pub use self::list::Steps;
pub use self::step::{Gated, Place, Product, Projections, Rotation, Shared, Step, Work};
