//! Runs a program's steps. No back end knows a family of models. Internal to tare.
//!
//! [`Reference`] takes each operation alone, and is the one statement of what each computes. [`Cpu`] and [`Cuda`] run
//! fused steps on tare's own kernels, and [`SplitBackend`] shares a pass between two of them.

mod backend;
mod cpu;
mod cuda;
mod image_rows;
mod matrix;
mod model;
mod nodes;
mod packer;
mod profile;
mod reads;
mod reference;
mod rotary;
mod runner;
mod split;
mod threads;

pub use backend::{Backend, Feed, Keep};
pub use cpu::{Cpu, exact_prefix};
pub use cuda::{Cuda, Mismatch, check_products};
pub use image_rows::ImageRows;
pub use model::{LoadError, Model};
pub use packer::Packer;
pub use profile::Profile;
pub use reads::ExpertReads;
pub use reference::{Products, Reference};
pub use runner::Runner;
pub use split::SplitBackend;
pub use threads::{SharedThreads, Threads, measure_bandwidth};
