//! Parameter counts, the cache formula and memory budgets: pure arithmetic on a model's headers.

mod audit;
mod budget;
mod cache;
mod cache_type;
mod cgroup;
mod gpu;
mod memory;
mod parameters;
mod plan;
mod scratch;

pub use audit::{Audit, Claim, FileSum, Tally};
pub use budget::{Advice, Budget};
pub use cache::{CacheFormula, Held, Term};
pub use cache_type::{CacheType, CacheTypeError, HeadBytes, Side};
pub use cgroup::cpu_quota;
pub use gpu::{DRIVER_BYTES, GpuPlan, GpuScratch, Offload};
pub use memory::FreeMemory;
pub use parameters::Parameters;
pub use plan::{Basis, Error, Plan, Result, Settings};
pub use scratch::Scratch;
