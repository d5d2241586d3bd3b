//! What a sequence remembers: for each layer that declares them, keys and values that grow or that fill a ring, or a
//! recurrent state with its snapshots.
//!
//! [`Sequence`], [`LayerKind`] and [`LayerLedger`] are part of the library, through `tare-engine`. The rest is internal to tare.

pub mod host;
mod kind;
mod layer;
mod ledger;
mod portable;
mod read;
mod recurrent;
mod sequence;
mod snapshots;
mod store;
mod write;

pub use kind::LayerKind;
pub use layer::{Layer, Room};
pub use ledger::LayerLedger;
pub use read::LayerReader;
pub use recurrent::RecurrentLayer;
pub use sequence::Sequence;
pub use store::{Store, Tiers};
pub use write::Projected;
