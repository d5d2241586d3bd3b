//! A sequence's cache: one key and one value tensor a layer, allocated once.

pub mod host;
mod ledger;
mod sequence;
mod store;

pub use ledger::LayerLedger;
pub use sequence::{Layer, Sequence};
pub use store::Store;
