//! The keys that most families spell alike, in each format. A family reads its own keys beside these.

mod config;
mod config_rope;
mod gguf;

pub use self::config::Config;
pub use self::gguf::{GgufHeader, UsualScaling};
