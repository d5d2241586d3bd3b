//! What keeps a plan from being made.

use crate::config::cache_type::CacheTypeError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{model}: {cause}")]
    Cache { model: String, cause: CacheTypeError },
    #[error("{model}: its memory cannot be planned: {cause}")]
    Unknown { model: String, cause: String },
    #[error("{setting} is {value}, but must be from 1 to {most}")]
    Setting { setting: &'static str, value: usize, most: usize },
}
