//! What a model costs and what fits: arithmetic on its description, with no call to the operating system.
//!
//! [`Settings`] say what is wanted of a model, and a [`Plan`] prices them. The planner, [`choose`], settles what the settings
//! leave open so that the plans fit their [`Limits`].
//!
//! What `tare-engine` exports from here is part of the library. The rest is internal to tare.

mod config;
mod cost;
mod error;
mod fit;
pub mod steps;

pub use config::cache_type::{CacheType, CacheTypeError, HeadBytes, Side};
pub use config::choices::{Backing, CacheDir, Draft, Pack, Streaming};
pub use config::settings::{Auto, Settings};
pub use config::split::{CpuExperts, Split};
pub use cost::audit::{Audit, Claim, FileSum, Tally};
pub use cost::basis::Basis;
pub use cost::cache::{CacheFormula, Held, StateShape, Term, are_rings_saved};
pub use cost::draft::{DraftPlan, DrafterPlan};
pub use cost::gpu::{DRIVER_BYTES, GpuPlan, GpuScratch};
pub use cost::parameters::Parameters;
pub use cost::parts::{Part, PartName};
pub use cost::placement::Placement;
pub use cost::plan::Plan;
pub use cost::pool::PoolPlan;
pub use cost::residency::Residency;
pub use cost::runtime::{GRAMMAR_BYTES, GRAMMAR_COMPILE_BYTES, grammars_bytes};
pub use cost::scratch::Scratch;
pub use cost::stream::{ExpertLayer, READERS, StreamPlan};
#[doc(hidden)]
pub use cost::vision::VisionPlan;
pub use error::{Error, Result};
pub use fit::budget::Budget;
pub use fit::limits::Limits;
pub use fit::notes::{ContextLimit, Note};
pub use fit::planner::{Choice, choose};
pub use fit::remedies::Remedy;
