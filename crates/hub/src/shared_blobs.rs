//! The store in which `huggingface_hub` keeps large files once for all repositories.
//!
//! A *payload* lies at `blobs/<two digits>/<hash>` in the cache, and each repository that has it links to it from its own
//! `blobs/`. Beside it are `<hash>.lock`, and `<hash>.refs`, which lists those links but may be out of date.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::lock::{self, Lock};

/// Holds the layout's version. A folder without it is someone else's.
const MARKER: &str = ".huggingface-shared-blobs";
const VERSION: &str = "1";

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Payload {
    cache: PathBuf,
    pub path: PathBuf,
}

impl Payload {
    /// What a repository's blob links to, if that is in the store.
    pub fn of(blob: &Path) -> Option<Self> {
        let cache = blob.ancestors().nth(3)?;
        let target = blob.with_file_name(blob.read_link().ok()?);
        let hash = target.file_name()?.to_str()?;
        let store = cache.join("blobs");
        let folder = store.join(hash.get(..2)?);
        let is_payload = hash.len() == 64
            && hash.chars().all(|c| c.is_ascii_hexdigit())
            && !folder.is_symlink()
            && same_file::is_same_file(target.parent()?, &folder).ok()?
            && fs::read_to_string(store.join(MARKER)).ok()?.trim() == VERSION;
        is_payload.then(|| Self { cache: cache.into(), path: folder.join(hash) })
    }

    /// Whether a blob other than those of `going` links here, from a model, a data set or any other repository. One
    /// that cannot be read may, so it counts.
    pub fn is_used_beyond(&self, going: &[PathBuf]) -> bool {
        match self.links() {
            Ok(links) => links.iter().any(|link| !going.contains(link)),
            Err(_) => true,
        }
    }

    pub fn delete_if_unused(&self) -> io::Result<()> {
        let _lock = self.lock();
        if self.is_used_beyond(&[]) {
            return Ok(());
        }
        fs::remove_file(&self.path)?;
        let _ = fs::remove_file(self.path.with_extension("refs"));
        Ok(())
    }

    /// Moves a sound copy into the payload's place, which mends it for every repository.
    pub fn replace_with(&self, sound: &Path) -> io::Result<()> {
        let _lock = self.lock();
        let permissions = self.path.metadata()?.permissions();
        fs::rename(sound, &self.path)?;
        fs::set_permissions(&self.path, permissions)
    }

    fn lock(&self) -> Option<Lock> {
        lock::take(&self.path.with_extension("lock"), || {})
    }

    fn links(&self) -> io::Result<Vec<PathBuf>> {
        let mut links = Vec::new();
        for repository in self.cache.read_dir()? {
            let repository = repository?;
            if !repository.file_name().to_string_lossy().contains("--") {
                continue;
            }
            let blobs = match repository.path().join("blobs").read_dir() {
                Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => continue,
                blobs => blobs?,
            };
            for blob in blobs {
                let blob = blob?.path();
                if blob.read_link().is_ok_and(|target| target.file_name() == self.path.file_name()) {
                    links.push(blob);
                }
            }
        }
        Ok(links)
    }
}
