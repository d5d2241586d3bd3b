//! Where a model's bytes are kept, and how they are read.

pub(crate) mod arena;
pub(crate) mod disk;
pub(crate) mod lost_file;
pub(crate) mod map;
pub(crate) mod scatter;
pub(crate) mod stored;
pub(crate) mod watch;
