//! Runs Qwen within a memory plan: admit, load, schedule, speculate, sample and score, and set the ledger beside the plan.
//!
//! `examples/answer.rs` goes from a model's name to its answer, and `examples/conversations.rs` serves several at once
//! under a bound on memory. This crate exports all that the second needs.

mod backend;
mod check;
mod device;
mod disk;
mod engine;
mod error;
mod eval;
mod grammar;
mod ledger;
mod loading;
mod model_files;
mod options;
mod packing;
mod pass_key;
mod reply;
mod scheduler;
mod sight;
mod speculation;
mod speed;
mod system;

#[doc(hidden)]
pub use check::{Case, Check, Comparison, FullSize};
pub use device::{Device, Kernel};
pub use engine::Engine;
pub use error::{Error, Result, Shortfall};
pub use eval::{Baseline, Progress, Score, Stretch, comparison_bytes};
pub use grammar::constraint::{Grammar, Grammars};
pub use grammar::error::GrammarError;
#[doc(hidden)]
pub use grammar::{lark, schema};
pub use ledger::CacheCheck;
pub use loading::admission::Admission;
pub use loading::builder::Builder;
pub use loading::draft_tokens::check_draft_tokens;
pub use loading::machine::{Machine, Origin};
pub use loading::remedies::{read_all, remedies};
pub use loading::target::{card, measure_gpu_bandwidth};
pub use options::Options;
pub use pass_key::{PassKey, PassKeyTest};
pub use reply::generate::{Completion, Pace};
pub use reply::generation::{Drawing, Generation, Reply, Request, Stop};
pub use reply::logprobs::Logprobs;
pub use reply::sample::{Sampler, Sampling};
pub use reply::verify::Guesses;
pub use scheduler::{Answer, Output, Pass, Reuse, Scheduler, Task};
pub use speed::Speeds;
pub use system::{Busyness, measure_bandwidth, peak_rss_bytes, processor_name, resident_bytes, rss_bytes};
pub use tare_backends::{ExpertReads, Feed, Profile};
pub use tare_cuda::Card;
pub use tare_formats::{Source, Spec};
pub use tare_images::{Image, MAX_FILE_BYTES as MAX_IMAGE_BYTES, USUAL_IMAGE_TOKENS};
pub use tare_models::image_ids::ImageSpan;
pub use tare_plan::{
    Auto, Backing, Budget, CacheDir, CacheType, Choice, ContextLimit, CpuExperts, Draft, Limits, Note, Pack, Part,
    PartName, Plan, PoolPlan, Remedy, Residency, Settings, Split, Streaming,
};
pub use tare_state::{LayerKind, LayerLedger, PoolLedger, Sequence};
pub use tare_text::{Chat, Delta, Prompt, Tokenizer};
