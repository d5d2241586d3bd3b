//! HTTP: requests, their retries and proxies, and reading a remote file by ranges.

mod client;
mod proxy;
mod ranges;
mod response;
mod retry;

pub(crate) use self::client::Ask;
pub use self::client::{Client, new_agent};
pub use self::ranges::RemoteFile;
pub(crate) use self::ranges::{Extent, TRIES};
pub(crate) use self::response::{Response, header, network};
pub use self::retry::Patience;
pub(crate) use self::retry::pause_after;
