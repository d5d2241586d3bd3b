//! GGUF, safetensors, configs and the hub, read into one description of a model.

mod decoder;

pub use decoder::{DecoderShape, FeedForward, Part, Rope, RopeScaling, Slot};
