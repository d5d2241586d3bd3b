//! Noticing that a file has been rewritten while it is in use.

use std::fs::{File, Metadata};
use std::io;
use std::path::Path;
use std::time::SystemTime;

use tare_hub::{Error, Result};

/// An open file, and how it stood when it was opened. Moving, replacing or removing its name leaves it as it is.
pub struct WatchedFile {
    name: String,
    file: File,
    opened: Stamp,
}

/// A writer sets a file's times before it changes a byte, so the same stamp now vouches for all that has been read.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    bytes: u64,
    modified: Option<SystemTime>,
    /// No program can set this time back. But a new name, link or mode moves it too.
    status_changed: Option<(i64, i64)>,
}

impl Stamp {
    fn of(file: &File) -> io::Result<Self> {
        let facts = file.metadata()?;
        Ok(Self { bytes: facts.len(), modified: facts.modified().ok(), status_changed: status_changed(&facts) })
    }
}

#[cfg(unix)]
fn status_changed(facts: &Metadata) -> Option<(i64, i64)> {
    use std::os::unix::fs::MetadataExt;
    Some((facts.ctime(), facts.ctime_nsec()))
}

#[cfg(not(unix))]
fn status_changed(_: &Metadata) -> Option<(i64, i64)> {
    None
}

impl WatchedFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self { name: path.display().to_string(), opened: Stamp::of(&file)?, file })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Its size when it was opened.
    pub fn bytes(&self) -> u64 {
        self.opened.bytes
    }

    /// Fails if its size or its time of writing has changed.
    pub fn check(&self) -> Result<()> {
        let now = Stamp::of(&self.file).map_err(|cause| Error::io(&self.name, cause))?;
        let cause = if now.bytes < self.opened.bytes {
            "the file was shortened, and so has changed since the model was loaded"
        } else if now.bytes > self.opened.bytes || now.modified != self.opened.modified {
            "the file has changed since the model was loaded"
        } else {
            return Ok(());
        };
        Err(Error::invalid(&self.name, cause))
    }

    /// Stricter than [`Self::check`]: it is also false after a writer that has put the time back, and after some changes that
    /// do no harm.
    pub fn is_untouched(&self) -> bool {
        Stamp::of(&self.file).is_ok_and(|now| now == self.opened)
    }
}
