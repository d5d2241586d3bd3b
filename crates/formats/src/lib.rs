//! Opens a model by its name, and writes one as a GGUF.
//!
//! A [`Source`] says where a model is, a [`Spec`] is what its headers say, and [`Weights`] maps its tensors.
//! Retries, and settings that are passed over, are reported through the `log` crate as warnings.

mod checkpoint;
mod conversion;
mod gguf;
mod hub_model;
mod mix;
mod sampling;
mod source;
mod spec;
mod text;
mod weights;

pub use conversion::Conversion;
pub use conversion::importance::Importance;
pub use conversion::mmproj::Mmproj;
pub use hub_model::kept::Kept;
pub use hub_model::{HubModel, Latest};
pub use mix::Mix;
pub use sampling::SamplingDefaults;
pub use source::Source;
pub use source::collection::Collection;
#[doc(hidden)]
pub use source::short_name::meant_by;
pub use spec::{Format, Spec};
#[doc(hidden)]
pub use tare_files::{Arena, Finished, Room, room_bytes};
pub use tare_files::{
    Location, ModelFile, Role, Stored, Tensor, TensorType, decode_text, exit_on_lost_file, limits, read_text,
};
pub use tare_hub::{Error, HubSettings, Progress, Result, printable};
pub use text::{TextAssets, TokenizerSource};
pub use weights::Weights;
#[doc(hidden)]
pub use weights::table::Table;
