//! What each family of models computes, as plain data. It holds no tensor and knows no device. Internal to tare.
//!
//! A [`Family`] reads a model's headers into a [`Shape`], and writes from that its [`Description`]: the weights, the
//! state that each layer keeps, and the [`Program`]. `families/qwen3.rs` is the one to read first.

mod blocks;
mod counted;
mod description;
pub mod families;
mod family;
mod headers;
pub mod names;
mod program;
mod rope;
mod shape;
mod state;
mod vision;
mod writer;

pub use description::Description;
pub use family::{Export, Family};
pub use headers::{Config, GgufHeader};
pub use program::{Attention, Experts, Head, Linear, Node, Norm, Op, Program, Rotary, Router, Value, Weight, WeightId};
pub use rope::{Rope, RopeScaling, yarn_scale};
pub use shape::{Biases, FeedForward, Heads, Layer, Mixer, Shape};
pub use state::{Memory, State};
