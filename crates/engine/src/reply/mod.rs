//! Writing a reply: `generation.rs` is one request's state, and `generate.rs` the loop that drives it alone.

pub mod generate;
pub mod generation;
pub mod logprobs;
pub mod sample;
pub mod thinking;
pub mod verify;
