//! Runs Qwen3 within a memory plan: load, prefill, decode, sample, batch, and set the ledger beside the plan.
//!
//! `examples/answer.rs` goes from a model's name to its answer.

mod engine;
mod error;
mod generate;
mod ledger;
mod load;
mod machine;
mod options;
mod sample;
mod target;

pub use engine::Engine;
pub use error::{Error, Result};
pub use generate::{Completion, Generation, Pace, Reply, Request, Stop};
pub use ledger::CacheCheck;
pub use machine::{measure_bandwidth, peak_rss_bytes};
pub use options::{Device, Kernel, Options};
pub use sample::{Sampler, Sampling};
pub use tare_cuda::Card;
pub use tare_kv::{LayerLedger, Sequence};
pub use tare_ops::{Feed, Profile};
pub use target::card;
