//! Reading and writing GGUF.

pub mod header;
mod shards;
mod writer;

pub use self::shards::{Gguf, Shard};
pub use self::writer::{ALIGNMENT, Writer};
