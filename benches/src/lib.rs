//! What the benchmarks share with their tests, and with each other.

pub mod habits;
mod ratio;

pub use ratio::{FEWEST_TURNS, Ratio, median};
