//! What a sequence remembers: for each layer that declares them, keys and values that grow or that fill a ring, or a
//! recurrent state with its snapshots. Sequences can share one pool of pages, and keep prefixes on disk.
//!
//! [`Sequence`], [`LayerKind`], [`LayerLedger`] and [`PoolLedger`] are part of the library, through `tare-engine`. The rest is
//! internal to tare.

mod disk;
pub mod host;
mod layer;
mod ledger;
mod pages;
mod part;
mod pool;
mod sequence;
mod snapshots;

pub use disk::{Disk, Trail};
pub use layer::aside::Aside;
pub use layer::index_keys::{IndexKeys, IndexReader};
pub use layer::kind::LayerKind;
pub use layer::read::LayerReader;
pub use layer::recurrent::RecurrentLayer;
pub use layer::store::{Pages, Store, Tiers};
pub use layer::write::Projected;
pub use layer::{Destination, Layer};
pub use ledger::LayerLedger;
pub use pool::{Pool, PoolLedger, Prefix};
pub use sequence::Sequence;
pub use snapshots::demand::{CutCost, Fork, Outline};
