//! What commands print, draw and save.

pub mod advice;
pub mod hints;
pub mod notes;
pub mod plan;
pub mod plot;
pub mod progress;
pub mod saving;
pub mod streaming;
pub mod table;
mod terminal;

pub use terminal::*;
