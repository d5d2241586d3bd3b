//! Reading and writing GGUF.

pub mod header;
mod other_types;
mod shards;
mod writer;

pub use self::other_types::other_type;
pub use self::shards::{Gguf, Shard};
pub use self::writer::{ALIGNMENT, Writer};
