//! An HTTP server for OpenAI's, Anthropic's and Ollama's APIs, which admits only what its memory plan holds.
//!
//! Four threads share the work. One speaks HTTP; one parses and tokenizes a request at a time; one loads and unloads models;
//! and one runs the scheduler, which alone runs the engines. Templates are rendered and schemas are tried in the helper process
//! of `tare-confine`, so the program's `main` must serve `TryGrammar` and `Render` there.
//!
//! A dialect reads its own JSON into the one typed request, `request::asked::Asked`, and writes its response from the
//! events of a `response::run::Run`.

mod app;
mod batch;
mod buffers;
mod damaged;
mod dialects;
mod error;
mod guard;
mod job;
mod journal;
mod limits;
mod listener;
mod metrics;
mod model;
mod needs;
mod page;
mod refusal;
mod registry;
mod request;
mod response;
mod routes;
mod scheduler;
mod server;

pub use batch::Outcome;
pub use error::{Error, Result};
pub use guard::Access;
pub use needs::{Intake, Needs};
pub use registry::card::Card;
pub use registry::catalog::{Catalog, Listing};
pub use registry::keep_alive::KeepAlive;
pub use registry::offer::{Defaults, Loaded, Loader, Offer, Unloadable};
pub use server::{Config, Server};
