//! The values of the settings that are not numbers.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use tare_formats::Spec;

/// Whether matrices are kept in the layout that the CPU kernels read fastest. No bit of a result depends on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pack {
    /// As long as the system has room for the whole plan.
    #[default]
    Auto,
    On,
    /// They stay in the mapped file, which processes share.
    Off,
}

impl FromStr for Pack {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "on" => Ok(Self::On),
            "off" => Ok(Self::Off),
            _ => Err("expected auto, on or off".into()),
        }
    }
}

/// Whether a mixture's experts stay on disk, with a cache in the memory that is left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Streaming {
    #[default]
    Off,
    /// Where the model fits only so.
    Auto,
    On,
}

/// What proposes the next tokens, so that one pass can verify several.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Draft {
    #[default]
    Off,
    /// `Ngram` and the prediction layer, as far as the model has one and they fit. Off on all but the CPU kernels.
    Auto,
    /// What followed the last few tokens earlier in the conversation.
    Ngram,
    /// A hybrid's own.
    PredictionLayer,
    /// A small model with the same tokens.
    Model(Arc<Spec>),
}

impl PartialEq for Draft {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Model(own), Self::Model(other)) => Arc::ptr_eq(own, other),
            _ => std::mem::discriminant(self) == std::mem::discriminant(other),
        }
    }
}

/// Where an engine's weights come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// The model's files, from which the system can read a dropped page again.
    #[default]
    File,
    /// Random values in the model's shapes and types. They stay in main memory even after a GPU has its copy.
    Random,
}

/// A folder in which prefixes are kept, which other models and processes may share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheDir {
    pub folder: PathBuf,
    pub limit_bytes: u64,
}
