//! What a sequence remembers: for each layer that declares them, keys and values that grow or that fill a ring, or a
//! recurrent state with its snapshots. Sequences can share one pool of pages, and keep prefixes on disk.
//!
//! [`Sequence`], [`LayerKind`], [`LayerLedger`] and [`PoolLedger`] are part of the library, through `tare-engine`. The rest is
//! internal to tare.

mod copies;
mod demand;
mod disk;
pub mod host;
mod index_keys;
mod kind;
mod layer;
mod ledger;
mod pages;
mod part;
mod pool;
mod portable;
mod read;
mod recurrent;
mod sequence;
mod snapshots;
mod store;
mod write;

pub use demand::{CutCost, Fork, Outline};
pub use disk::{Disk, Trail};
pub use index_keys::{IndexKeys, IndexReader};
pub use kind::LayerKind;
pub use layer::{Destination, Layer};
pub use ledger::LayerLedger;
pub use pool::{Pool, PoolLedger, Prefix};
pub use read::LayerReader;
pub use recurrent::RecurrentLayer;
pub use sequence::Sequence;
pub use store::{Pages, Store, Tiers};
pub use write::Projected;
