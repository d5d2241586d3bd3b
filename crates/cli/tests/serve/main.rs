//! `tare serve`, driven over HTTP on a loopback port of its own choosing.

mod api;
mod batching;
mod bound;
mod clients;
mod dialects;
mod draft;
mod guards;
mod harmony;
mod histories;
mod hybrids;
mod infill;
mod load;
mod log;
mod messages;
mod page;
mod plan;
mod pool;
mod responses;
mod retrieval;
mod saying;
mod server;
mod settings;
mod streaming;
mod structured;
mod tokens;
mod xml_calls;
