//! HTTP, downloads and the Hugging Face hub's cache. It moves bytes, and parses no model. Internal to tare.

mod cache;
mod checksum;
mod download;
mod error;
mod http;
mod names;
mod repository;
mod settings;

pub use cache::{CachedRepository, Removal, Snapshot, cached_repositories};
pub use download::Progress;
pub use error::{Error, Result, optional, printable};
pub use http::{Client, Patience, RemoteFile};
pub use names::{stays_inside, without_query};
pub use repository::{Listing, Repository, files_under};
pub use settings::HubSettings;
