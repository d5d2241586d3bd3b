//! What can go wrong with a model's files. Every message names the file and the cause.

use std::fmt::Display;
use std::io;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {}", printable(.file), printable(.cause))]
    Missing { file: String, cause: String },
    #[error("{}: {cause}", printable(.file))]
    Io { file: String, cause: io::Error },
    /// The file is not what it should be.
    #[error("{}: {}", printable(.file), printable(.cause))]
    Invalid { file: String, cause: String },
    /// The file is sound, but asks for something that tare does not do.
    #[error("{}: {}", printable(.file), printable(.cause))]
    Unsupported { file: String, cause: String },
    /// A server refused, or could not be reached.
    #[error("{}: {}", printable(.url), printable(.cause))]
    Network { url: String, cause: String },
}

impl Error {
    #[doc(hidden)]
    pub fn io(file: impl Display, cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::NotFound => Self::missing(file, "no such file or folder"),
            _ => cause.downcast().unwrap_or_else(|cause| Self::Io { file: file.to_string(), cause }),
        }
    }

    #[doc(hidden)]
    pub fn missing(file: impl Display, cause: impl Display) -> Self {
        Self::Missing { file: file.to_string(), cause: cause.to_string() }
    }

    #[doc(hidden)]
    pub fn invalid(file: impl Display, cause: impl Display) -> Self {
        Self::Invalid { file: file.to_string(), cause: cause.to_string() }
    }

    #[doc(hidden)]
    pub fn unsupported(file: impl Display, cause: impl Display) -> Self {
        Self::Unsupported { file: file.to_string(), cause: cause.to_string() }
    }
}

/// Turns the absence of a file into `None`.
pub fn optional<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Missing { .. }) => Ok(None),
        other => other.map(Some),
    }
}

/// Text from a file, made safe for a terminal: control and text-direction characters appear as escapes.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}
