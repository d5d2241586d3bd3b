//! A sequence's cache: one key and one value tensor a layer, allocated once.

pub mod host;
mod ledger;
mod read;
mod sequence;
mod stock;
mod store;
mod write;

pub use ledger::LayerLedger;
pub use read::LayerReader;
pub use sequence::{Layer, Sequence};
pub use store::{Store, Tiers};
pub use write::Projected;
