//! `tare serve`, driven over HTTP on a loopback port of its own choosing.

mod api;
mod batching;
mod bound;
mod clients;
mod guards;
mod hybrids;
mod load;
mod log;
mod plan;
mod server;
mod structured;
mod tokens;
mod xml_calls;
