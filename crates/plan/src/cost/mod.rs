//! What one model takes under given settings. `plan.rs` sums what the other files count.

pub mod audit;
pub mod basis;
pub mod cache;
pub mod draft;
pub mod gpu;
pub mod pack;
pub mod parameters;
pub mod parts;
pub mod placement;
pub mod plan;
pub mod pool;
pub mod residency;
pub mod runtime;
pub mod scratch;
pub mod stream;
pub(crate) mod vision;
