//! From what is asked for to an engine: the device, the plan and its admission.

pub mod admission;
pub mod builder;
pub mod draft_tokens;
pub mod machine;
pub mod remedies;
pub mod target;
