//! The models: those that are offered, those that are loaded, and the swapping between the two.

pub mod card;
pub mod catalog;
pub mod keep_alive;
pub mod offer;
pub mod state;
pub mod swapper;
