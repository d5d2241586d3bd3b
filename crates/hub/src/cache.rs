//! What the hub's cache holds, and taking files out of it.
//!
//! A repository's folder has `blobs/`, then `snapshots/<commit>/` with a link to a blob for each file, and `refs/`, whose
//! files each name a commit. Where links cannot be made, a snapshot holds the files themselves.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::repository::files_under;
use crate::settings::HubSettings;

pub struct CachedRepository {
    /// `owner/model`.
    pub name: String,
    pub folder: PathBuf,
    /// That of `main` first.
    pub snapshots: Vec<Snapshot>,
}

pub struct Snapshot {
    pub commit: String,
    /// The branches and tags that mean it.
    pub revisions: Vec<String>,
    pub folder: PathBuf,
    pub files: Vec<String>,
}

/// Files that are to be deleted, all within one repository's folder.
pub struct Removal<'a> {
    repository: &'a CachedRepository,
    /// A link comes before its blob, so that a removal that is cut short leaves no link to nothing.
    paths: Vec<PathBuf>,
}

/// By name.
pub fn cached_repositories(settings: &HubSettings) -> Result<Vec<CachedRepository>> {
    let entries =
        crate::optional(settings.cache.read_dir().map_err(|cause| Error::io(settings.cache.display(), cause)))?;
    let mut all = Vec::from_iter(entries.into_iter().flatten().flatten().filter_map(|entry| {
        let name = entry.file_name().to_str()?.strip_prefix("models--")?.replacen("--", "/", 1);
        Some(CachedRepository { name, snapshots: snapshots(&entry.path()), folder: entry.path() })
    }));
    all.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(all)
}

fn snapshots(repository: &Path) -> Vec<Snapshot> {
    let refs = repository.join("refs");
    let revisions = files_under(&refs, 0);
    let entries = repository.join("snapshots").read_dir().into_iter().flatten().flatten();
    let mut all = Vec::from_iter(entries.filter(|entry| entry.path().is_dir()).filter_map(|entry| {
        let commit = entry.file_name().into_string().ok()?;
        let means = |revision: &&String| fs::read_to_string(refs.join(revision)).is_ok_and(|it| it.trim() == commit);
        let revisions = revisions.iter().filter(means).cloned().collect();
        Some(Snapshot { revisions, files: files_under(&entry.path(), 0), folder: entry.path(), commit })
    }));
    all.sort_by_key(|it| (it.revision() != "main", it.revisions.is_empty(), it.commit.clone()));
    all
}

impl Snapshot {
    /// Its best name.
    pub fn revision(&self) -> &str {
        self.revisions.iter().min_by_key(|revision| (*revision != "main", *revision)).unwrap_or(&self.commit)
    }
}

impl CachedRepository {
    /// The blob of this repository that a snapshot's file links to, if it is such a link.
    pub fn blob_of(&self, file: &Path) -> Option<PathBuf> {
        let target = file.with_file_name(file.read_link().ok()?);
        let blobs = self.folder.join("blobs");
        same_file::is_same_file(target.parent()?, &blobs).ok()?.then_some(blobs.join(target.file_name()?))
    }

    /// What downloads that were cut short have left.
    pub fn unfinished(&self) -> Vec<PathBuf> {
        let blobs = self.folder.join("blobs");
        files_under(&blobs, 0)
            .iter()
            .filter(|name| name.ends_with(".incomplete"))
            .map(|name| blobs.join(name))
            .collect()
    }

    /// Of some files in its folder, with the blobs that no other file links to.
    pub fn removal(&self, files: &BTreeSet<PathBuf>) -> Removal<'_> {
        let all = self.snapshots.iter().flat_map(|it| it.files.iter().map(|file| it.folder.join(file)));
        let kept = BTreeSet::from_iter(all.filter(|file| !files.contains(file)).filter_map(|file| self.blob_of(&file)));
        let blobs = BTreeSet::from_iter(files.iter().filter_map(|file| self.blob_of(file)));
        // A folder of a snapshot may itself be a link to somewhere else.
        let inside = self.folder.canonicalize().ok();
        let is_inside = |path: &&PathBuf| {
            let parent = path.parent().and_then(|parent| parent.canonicalize().ok());
            parent.zip(inside.as_ref()).is_some_and(|(parent, inside)| parent.starts_with(inside))
        };
        Removal {
            repository: self,
            paths: files.iter().chain(blobs.difference(&kept)).filter(is_inside).cloned().collect(),
        }
    }
}

impl Removal<'_> {
    /// What it frees.
    pub fn bytes(&self) -> u64 {
        let files = self.paths.iter().filter_map(|path| path.symlink_metadata().ok()).filter(|it| it.is_file());
        files.map(|it| it.len()).sum()
    }

    /// Deletes the files, and then the folders and the names of revisions that are left with none.
    pub fn carry_out(self) -> Result<()> {
        let CachedRepository { folder, snapshots, .. } = self.repository;
        for path in &self.paths {
            fs::remove_file(path).map_err(|cause| Error::io(path.display(), cause))?;
            let between = path.ancestors().skip(1).take_while(|parent| parent.parent() != Some(folder));
            between.into_iter().try_for_each(fs::remove_dir).ok();
        }
        for revision in snapshots.iter().filter(|it| !it.folder.exists()).flat_map(|it| &it.revisions) {
            let path = folder.join("refs").join(revision);
            fs::remove_file(&path).map_err(|cause| Error::io(path.display(), cause))?;
        }
        // `huggingface_hub` marks there, with empty files, those that a commit lacks.
        let is_spent = |name: &String| name.starts_with(".no_exist/") || name.starts_with("refs/");
        if files_under(folder, 0).iter().all(is_spent) {
            fs::remove_dir_all(folder).map_err(|cause| Error::io(folder.display(), cause))?;
        }
        Ok(())
    }
}
