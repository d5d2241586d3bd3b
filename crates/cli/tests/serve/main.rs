//! `tare serve`, driven over HTTP on a loopback port of its own choosing.

mod api;
mod batching;
mod guards;
mod load;
mod plan;
mod server;
mod structured;
