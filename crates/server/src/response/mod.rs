//! From the scheduler's events to a client: what the dialects share in writing.

pub mod blocks;
pub mod non_streaming;
pub mod record;
pub mod run;
pub mod stream;
pub mod wire;
