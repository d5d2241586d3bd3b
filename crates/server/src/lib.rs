//! An OpenAI-compatible HTTP server that admits only what its memory plan holds.
//!
//! Three threads share the work. One speaks HTTP; one parses and tokenizes a request at a time; and one runs
//! the scheduler, which alone touches the engines. Templates are rendered and schemas are tried in the helper process
//! of `tare-confine`, so the program's `main` must serve `TryGrammar` and `Render` there.
//!
//! A dialect reads its own JSON into the one typed request, `request::asked::Asked`, and writes its response from the
//! events of a `response::run::Run`.

mod app;
mod buffers;
mod dialects;
mod error;
mod guard;
mod job;
mod journal;
mod limits;
mod metrics;
mod model;
mod needs;
mod page;
mod refusal;
mod request;
mod response;
mod routes;
mod scheduler;
mod server;

pub use error::{Error, Result};
pub use guard::Access;
pub use needs::{Intake, Needs};
pub use server::{Config, Loaded, Server};
