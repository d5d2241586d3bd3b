//! What a sequence remembers: for each layer that declares them, keys and values that grow or that fill a ring.
//!
//! [`Sequence`] and [`LayerLedger`] are part of the library, through `tare-engine`. The rest is internal to tare.

pub mod host;
mod layer;
mod ledger;
mod portable;
mod read;
mod sequence;
mod store;
mod write;

pub use layer::Layer;
pub use ledger::LayerLedger;
pub use read::LayerReader;
pub use sequence::Sequence;
pub use store::{Store, Tiers};
pub use write::Projected;
