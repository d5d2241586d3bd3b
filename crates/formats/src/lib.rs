//! GGUF, safetensors, configs and the hub, read into one description of a model.
//!
//! A [`Source`] says where a model is, a [`Spec`] is what its headers say, and [`Weights`] maps its tensors.
//! Retries, and settings that are passed over, are reported through the `log` crate as warnings.

mod blueprint;
mod checkpoint;
mod choice;
mod conversion;
mod decoder;
mod error;
mod expected;
mod fields;
mod gguf;
mod http;
mod hub;
pub mod limits;
mod location;
mod lost_file;
mod mix;
mod names;
mod ollama;
mod random;
mod rope;
mod runnable;
mod sniff;
mod source;
mod spec;
mod tensor;
mod text;
mod weights;

pub use blueprint::{Blueprint, Family, Layer, Mixer};
pub use conversion::Conversion;
pub use decoder::{DecoderShape, FeedForward, Part, Rope, RopeScaling, Slot};
pub use error::{Error, Result, printable};
pub use expected::Expected;
pub use hub::{HubModel, HubSettings};
pub use location::Location;
pub use lost_file::exit_on_lost_file;
pub use mix::Mix;
pub use source::{Progress, Source};
pub use spec::{Format, ModelFile, Spec};
pub use tensor::{Role, Tensor, TensorType};
pub use text::{SamplingDefaults, TextAssets, TokenizerSource, decode_text, read_text};
pub use weights::{Stored, Weights};
