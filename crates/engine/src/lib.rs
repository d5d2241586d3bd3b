//! Runs Qwen3 within a memory plan: load, prefill, decode, sample, batch, and set the ledger beside the plan.
//!
//! `examples/answer.rs` goes from a model's name to its answer.

mod engine;
mod error;
mod eval;
mod generate;
mod ledger;
mod load;
mod machine;
mod options;
mod pass_key;
mod sample;
mod target;

pub use engine::Engine;
pub use error::{Error, Result};
pub use eval::{Progress, Score, comparison_bytes};
pub use generate::{Completion, Generation, Pace, Reply, Request, Stop};
pub use ledger::CacheCheck;
pub use machine::{measure_bandwidth, peak_rss_bytes, resident_bytes};
pub use options::{Device, Kernel, Options};
pub use pass_key::{PassKey, PassKeyTest};
pub use sample::{Sampler, Sampling};
pub use tare_cuda::Card;
pub use tare_kv::{LayerLedger, Sequence};
pub use tare_ops::{Feed, Profile};
pub use target::{card, check_gpu_types};
