//! Why a grammar cannot be used.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum GrammarError {
    /// It is faulty, or nothing matches it. The cause may quote it.
    #[error("the schema cannot be enforced: {0}")]
    Unsound(String),
    /// It went past a limit of memory or time.
    #[error("the schema cannot be enforced: {0}")]
    Costly(String),
    /// It is past a stated limit of size. The cause goes on from its name.
    #[error("the schema {0}")]
    OverLimit(String),
}
