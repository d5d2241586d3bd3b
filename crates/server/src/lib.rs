//! An OpenAI-compatible HTTP server that admits only what its memory plan holds.
//!
//! Three threads share the work. One speaks HTTP; one parses, renders and tokenizes a request at a time; and the
//! caller's runs the scheduler, which alone touches the engines.

mod api;
mod buffers;
mod error;
mod grammar;
mod guard;
mod job;
mod limits;
mod metrics;
mod model;
mod page;
mod plan;
mod scheduler;
mod server;

pub use error::{Error, Result};
pub use guard::Access;
pub use plan::{ServerPlan, Wishes};
pub use server::{Config, Loaded, Server};
