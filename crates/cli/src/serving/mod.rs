//! From names, folders and a config file to the models that a server offers.

pub mod config;
pub mod found;
pub mod on_disk;
pub mod together;
pub mod turns;
pub mod wanted;
