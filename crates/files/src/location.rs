//! Where a file is, on disk or behind a URL.

use std::fmt;
use std::path::{Path, PathBuf};

use tare_hub::{Error, Result, stays_inside, without_query};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Path(PathBuf),
    Url(String),
}

impl Location {
    pub fn file_name(&self) -> String {
        match self {
            Self::Path(path) => path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            Self::Url(url) => without_query(url).rsplit('/').next().unwrap_or_default().into(),
        }
    }

    /// A file of the same folder. `name` may come from a file, so it must stay inside.
    #[doc(hidden)]
    pub fn sibling(&self, name: &str) -> Result<Self> {
        if !stays_inside(name) {
            return Err(Error::invalid(self, format!("the file name `{name}` leaves the model's folder")));
        }
        Ok(match self {
            Self::Path(path) => Self::Path(path.with_file_name(name)),
            Self::Url(url) => {
                let bare = without_query(url);
                let folder = bare.rsplit_once('/').map_or(bare, |(folder, _)| folder);
                Self::Url(format!("{folder}/{name}{}", &url[bare.len()..]))
            }
        })
    }

    pub fn local(&self) -> Result<&Path> {
        match self {
            Self::Path(path) => Ok(path),
            Self::Url(_) => Err(Error::unsupported(self, "only headers are read from a URL; download the file")),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Url(url) => without_query(url).fmt(f),
        }
    }
}
