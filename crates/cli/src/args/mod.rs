//! The flags that commands share. Each group writes its part of the engine's settings, once.

pub mod bound;
pub mod cache;
pub mod disk;
pub mod draft;
pub mod each_model;
pub mod flags;
pub mod home;
pub mod images;
pub mod numbers;
pub mod prompt;
pub mod quant;
pub mod sampling;
pub mod schema;
pub mod server_size;
pub mod serving;
pub mod text_file;
pub mod usage;
