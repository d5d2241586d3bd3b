//! The files that an engine's results come from, watched for as long as it runs. Weights are mapped, so a file that is
//! rewritten in place changes the model under it.

use std::io::{self, ErrorKind};
use std::sync::OnceLock;

use tare_files::WatchedFile;
use tare_formats::Spec;

use crate::error::Result;

#[derive(Default)]
pub(crate) struct ModelFiles {
    /// The weights, and then a checkpoint's config.
    files: Vec<WatchedFile>,
    weight_files: usize,
    /// Every pass reads the weights from their files.
    are_mapped: bool,
    /// Putting the file back does not mend what has been computed from it, so the first change is final.
    change: OnceLock<String>,
}

impl ModelFiles {
    /// Call it before any weight is read. Weights that are read and not mapped are checked as they are read.
    pub fn watch(spec: &Spec, are_mapped: bool) -> io::Result<Self> {
        let opened = spec.defining_files().iter().map(|path| WatchedFile::open(path)).collect::<io::Result<Vec<_>>>();
        match opened {
            Ok(files) => Ok(Self { files, weight_files: spec.files.len(), are_mapped, change: OnceLock::new() }),
            // A caller may map a model and then remove its files, which no one can then rewrite.
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Self::default()),
            Err(cause) => Err(cause),
        }
    }

    pub fn all(&self) -> &[WatchedFile] {
        &self.files
    }

    pub fn weights(&self) -> &[WatchedFile] {
        &self.files[..self.weight_files]
    }

    /// Fails if a mapped file has been rewritten, and from then on.
    pub fn check(&self) -> Result<()> {
        if self.are_mapped
            && let Err(error) = self.weights().iter().try_for_each(WatchedFile::check)
        {
            self.change.get_or_init(|| format!("{error}. Load the model again"));
        }
        match self.change.get() {
            Some(change) => Err(io::Error::other(change.clone()).into()),
            None => Ok(()),
        }
    }
}
