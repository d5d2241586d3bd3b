//! What each family of models computes, as plain data. It holds no tensor and knows no device. Internal to tare.
//!
//! A [`Family`] reads a model's headers into a [`Shape`], and writes from that its [`Description`]: the weights, the
//! state that each layer keeps, and the [`Program`]. `families/qwen3.rs` is the one to read first.

mod blocks;
mod counted;
mod description;
mod export;
pub mod families;
mod family;
mod headers;
pub mod image_ids;
pub mod names;
mod ngrams;
mod positions;
mod program;
mod rope;
mod shape;
mod state;
mod tower_shape;
pub mod towers;
mod vision;
mod weight;
mod writer;

pub use description::Description;
pub use export::{Export, Key, Origin};
pub use family::Family;
pub use headers::{Config, GgufHeader};
pub use ngrams::{Hashing, Ngrams};
pub use positions::{Axes, Patches, Position};
pub use program::{
    Attention, Channels, Convolution, DeltaRule, Experts, Focus, Head, Index, Linear, Node, Norm, Op, Program, Rotary,
    Router, Value, WeightId,
};
pub use rope::{Rope, RopeScaling, yarn_scale};
pub use shape::{
    Activation, Biases, DeltaHeads, DeltaLayout, FeedForward, Gating, Heads, IndexHeads, Layer, Mixer, Pooling, Shape,
    Streams,
};
pub use state::{Memory, Recurrent, State};
pub use tower_shape::{Design, Tower};
pub use weight::{Change, Interleaving, Merged, Weight};
