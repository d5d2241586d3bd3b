//! What keeps the server from starting. A request's own faults are in `refusal.rs`.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Engine(#[from] tare_engine::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("{0}")]
    Batch(String),
    #[error("two models are named {0:?}; give each an --alias")]
    SameName(String),
    #[error("the API key must be printable ASCII without spaces, and not empty")]
    ApiKey,
    #[error("{0:?} is not an origin, such as https://chat.example.com or *")]
    Origin(String),
    #[error("{0:?} is not a host name, such as llm.example.com or *")]
    Host(String),
}
