//! Plans against an amount of memory. `planner.rs` gives the order of the choices, and each choice has a file.

pub mod budget;
pub mod context;
pub mod limits;
pub mod notes;
pub mod planner;
pub mod pools;
pub mod remedies;
pub mod splits;
pub mod streaming;
pub mod swapping;
