//! The one decoder: attention, then a dense or routed feed-forward.

mod decoder;
mod load;

pub use decoder::Model;
pub use load::LoadError;
