//! Taking files out of the hub's cache.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::cache::files_under;
use crate::cache::{CachedRepository, is_same_file};
use crate::error::{Error, Result};
use crate::record::{OWN_FOLDER, Record, TREES_FOLDER};
use crate::shared_blobs::Payload;

/// The folders of a repository that only describe its files. `huggingface_hub` marks in `.no_exist` those that a commit lacks.
const BOOKKEEPING: [&str; 4] = ["refs", ".no_exist", TREES_FOLDER, OWN_FOLDER];

/// Files of one repository that are to be deleted.
pub struct Removal<'a> {
    repository: &'a CachedRepository,
    /// A link comes before its blob, so that a removal that is cut short leaves no link to nothing.
    paths: Vec<PathBuf>,
    /// Those of the shared store that only `paths` link to.
    payloads: BTreeSet<Payload>,
}

impl<'a> Removal<'a> {
    /// Of some files in the repository's folder, with the content that no other file links to.
    pub fn new(repository: &'a CachedRepository, files: &BTreeSet<PathBuf>) -> Self {
        let staying = repository.files().filter(|file| !files.contains(file));
        let kept = BTreeSet::from_iter(staying.filter_map(|file| repository.blob_of(&file)));
        let blobs = BTreeSet::from_iter(files.iter().filter_map(|file| repository.blob_of(file)));
        let mut paths = Vec::from_iter(files.iter().chain(blobs.difference(&kept)).cloned());
        // A folder of a snapshot may itself be a link to somewhere else.
        paths.retain(|path| lies_in(path, &repository.folder));
        let mut payloads = BTreeSet::from_iter(paths.iter().filter_map(|path| Payload::of(path)));
        payloads.retain(|payload| !payload.is_used_beyond(&paths));
        Self { repository, paths, payloads }
    }

    /// What it frees. A file with several names counts once, and not at all if one of them stays.
    pub fn bytes(&self) -> u64 {
        let sized = |path: PathBuf| Some((path.symlink_metadata().ok().filter(|it| it.is_file())?.len(), path));
        let folder = &self.repository.folder;
        let all = files_under(folder, 0).into_iter().map(|file| folder.join(file));
        let staying = all.filter(|file| !self.paths.contains(file));
        let mut seen = Vec::from_iter(staying.filter_map(sized));
        let going = self.paths.iter().chain(self.payloads.iter().map(|payload| &payload.path));
        let mut freed_bytes = 0;
        for (bytes, path) in going.cloned().filter_map(sized) {
            if !seen.iter().any(|(other_bytes, other)| *other_bytes == bytes && is_same_file(other, &path)) {
                freed_bytes += bytes;
                seen.push((bytes, path));
            }
        }
        freed_bytes
    }

    /// Deletes the files, and then the folders and the names of revisions that are left with none.
    pub fn carry_out(self) -> Result<()> {
        let CachedRepository { folder, snapshots, .. } = self.repository;
        // A name that meant one of these files must not come to mean another.
        for snapshot in snapshots {
            Record::update(folder, &snapshot.commit, |record| record.add_names(&snapshot.files));
        }
        for path in &self.paths {
            fs::remove_file(path).map_err(|cause| Error::io(path.display(), cause))?;
            let between = path.ancestors().skip(1).take_while(|parent| parent.parent() != Some(folder));
            between.into_iter().try_for_each(fs::remove_dir).ok();
        }
        for payload in &self.payloads {
            payload.delete_if_unused().map_err(|cause| Error::io(payload.path.display(), cause))?;
        }
        for revision in snapshots.iter().filter(|it| !it.folder.exists()).flat_map(|it| &it.revisions) {
            let path = folder.join("refs").join(revision);
            fs::remove_file(&path).map_err(|cause| Error::io(path.display(), cause))?;
        }
        let is_bookkeeping = |name: &String| BOOKKEEPING.iter().any(|kind| Path::new(name).starts_with(kind));
        if files_under(folder, 0).iter().all(is_bookkeeping) {
            fs::remove_dir_all(folder).map_err(|cause| Error::io(folder.display(), cause))?;
        }
        Ok(())
    }
}

fn lies_in(path: &Path, folder: &Path) -> bool {
    match (path.parent().map(Path::canonicalize), folder.canonicalize()) {
        (Some(Ok(parent)), Ok(folder)) => parent.starts_with(folder),
        _ => false,
    }
}
