//! Runs Qwen within a memory plan: admit, load, schedule, speculate, sample and score, and set the ledger beside the plan.
//!
//! `examples/answer.rs` goes from a model's name to its answer, and `examples/conversations.rs` serves several at once
//! under a bound on memory. This crate exports all that the second needs.

mod admission;
mod builder;
mod device;
mod disk;
mod draft_tokens;
mod engine;
mod error;
mod eval;
mod generate;
mod ledger;
mod load;
mod machine;
mod model_files;
mod options;
mod packing;
mod pass_key;
mod remedies;
mod sample;
mod scheduler;
mod speculation;
mod speed;
mod target;
mod thinking;
mod trial;

pub use admission::{Admission, AdmissionError, Backing, Memory, Shortfall, Streaming};
pub use builder::Builder;
pub use device::{Device, Kernel};
pub use draft_tokens::check_draft_tokens;
pub use engine::Engine;
pub use error::{Error, Result};
pub use eval::{Progress, Score, Stretch, comparison_bytes};
pub use generate::{Completion, Generation, Pace, Reply, Request, Stop};
pub use ledger::CacheCheck;
pub use machine::{measure_bandwidth, peak_rss_bytes, processor_name, resident_bytes, rss_bytes};
pub use options::Options;
pub use packing::has_room_to_pack;
pub use pass_key::{PassKey, PassKeyTest};
pub use remedies::{Remedy, read_all, remedies};
pub use sample::{Sampler, Sampling};
pub use scheduler::{Answer, Output, Pass, Reuse, Scheduler, Task};
pub use speed::Speeds;
pub use tare_backends::{ExpertReads, Feed, Profile};
pub use tare_cuda::Card;
pub use tare_formats::{Source, Spec};
pub use tare_plan::{CacheFormat, CacheType, Draft, Extras, Offload, Pack, Plan, PoolPlan, Settings, Split, Stream};
pub use tare_state::{LayerKind, LayerLedger, PoolLedger, Sequence};
pub use tare_text::{Chat, Delta, Prompt, Tokenizer};
pub use target::card;
pub use trial::Guesses;
