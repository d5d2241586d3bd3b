//! All that a user can say about one model.

pub mod cache_type;
pub mod choices;
pub mod settings;
pub mod split;
