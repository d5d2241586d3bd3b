//! Holding a reply to a JSON schema or another grammar, through llguidance.

pub mod constraint;
pub mod error;
pub mod lark;
pub mod schema;
