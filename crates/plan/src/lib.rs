//! Fusing, parameter counts, the cache formula and memory budgets: pure arithmetic on a model's description.
//!
//! [`Settings`], [`CacheType`] and [`Plan`] are part of the library, through `tare-engine`. The rest is internal to tare.

mod audit;
mod basis;
mod budget;
mod cache;
mod cache_format;
mod cache_type;
mod cgroup;
mod draft;
mod error;
mod gpu;
mod memory;
mod pack;
mod parameters;
mod placement;
mod plan;
mod pool;
mod runtime;
mod scratch;
mod settings;
mod split;
pub mod steps;
mod stream;
mod stream_budget;

pub use audit::{Audit, Claim, FileSum, Tally};
pub use basis::Basis;
pub use budget::{Advice, Budget};
pub use cache::{CacheFormula, Held, Term, are_rings_saved};
pub use cache_format::CacheFormat;
pub use cache_type::{CacheType, CacheTypeError, HeadBytes, Side};
pub use cgroup::cpu_quota;
pub use draft::{Draft, DraftPlan, GuesserPlan};
pub use error::{Error, Result};
pub use gpu::{DRIVER_BYTES, GpuPlan, GpuScratch};
pub use memory::FreeMemory;
pub use parameters::Parameters;
pub use placement::Placement;
pub use plan::Plan;
pub use pool::PoolPlan;
pub use scratch::Scratch;
pub use settings::{Extras, Offload, Own, Pack, Settings, Stream};
pub use split::Split;
pub use stream::{ExpertLayer, READERS, StreamPlan};
