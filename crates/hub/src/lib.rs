//! HTTP, downloads and the Hugging Face hub's cache. It moves bytes, and parses no model. Internal to tare.

mod cache;
mod checksum;
mod download;
mod error;
mod http;
mod lock;
mod names;
mod record;
mod removal;
mod repository;
mod settings;
mod shared_blobs;
mod transfer;

pub use cache::{CachedRepository, Snapshot, cached_repositories, files_under, is_same_file};
pub use download::{Check, Progress};
pub use error::{Error, Result, optional, printable};
pub use http::{Client, Patience, RemoteFile, new_agent};
pub use names::{stays_inside, without_query};
pub use removal::Removal;
pub use repository::{Listing, Repository};
pub use settings::HubSettings;
