//! What the hub's cache holds.
//!
//! A repository's folder has `blobs/`, then `snapshots/<commit>/` with a link to a blob for each file, and `refs/`, whose
//! files each name a commit. Where links cannot be made, a snapshot holds the files themselves.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::checksum::size_mismatch;
use crate::error::{Error, Result};
use crate::names::stays_inside;
use crate::record::{Facts, Record};
use crate::settings::HubSettings;

pub struct CachedRepository {
    /// `owner/model`.
    pub name: String,
    pub folder: PathBuf,
    /// That of `main` first.
    pub snapshots: Vec<Snapshot>,
}

/// What the cache has of one commit.
pub struct Snapshot {
    /// `owner/model`.
    pub repository: String,
    pub commit: String,
    /// The branches and tags that mean it.
    pub revisions: Vec<String>,
    pub folder: PathBuf,
    /// Those that are here.
    pub files: Vec<String>,
    record: Record,
}

/// By name.
pub fn cached_repositories(settings: &HubSettings) -> Result<Vec<CachedRepository>> {
    let entries =
        crate::optional(settings.cache.read_dir().map_err(|cause| Error::io(settings.cache.display(), cause)))?;
    let folders = entries.into_iter().flatten().flatten().map(|entry| entry.path());
    let mut all = Vec::from_iter(folders.filter_map(CachedRepository::at));
    all.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(all)
}

/// The name of the model's repository whose folder this is.
fn name_of(repository: &Path) -> Option<String> {
    Some(repository.file_name()?.to_str()?.strip_prefix("models--")?.replacen("--", "/", 1))
}

impl Snapshot {
    /// `None` for a folder that is not a snapshot.
    pub(crate) fn at(folder: &Path) -> Option<Self> {
        let repository = folder.parent().filter(|parent| parent.ends_with("snapshots"))?.parent()?;
        let name = name_of(repository)?;
        let commit = folder.file_name()?.to_str()?;
        if !folder.is_dir() {
            return None;
        }
        let refs = repository.join("refs");
        let mut revisions = files_under(&refs, 0);
        revisions.retain(|revision| fs::read_to_string(refs.join(revision)).is_ok_and(|it| it.trim() == commit));
        let files = files_under(folder, 0);
        let mut record = Record::read(repository, commit);
        record.add_names(&files);
        // Without any trailing slash.
        let folder = folder.components().collect();
        Some(Self { repository: name, commit: commit.into(), revisions, folder, files, record })
    }

    /// The snapshot that a file lies in, in whichever cache.
    pub fn around(file: &Path) -> Option<Self> {
        std::path::absolute(file).ok()?.ancestors().skip(1).find_map(Self::at)
    }

    /// Whether the file is here.
    pub fn has(&self, file: &str) -> bool {
        self.files.iter().any(|name| name == file)
    }

    /// What the repository calls a file of this snapshot.
    pub fn name_of(&self, file: &Path) -> Option<String> {
        let file = std::path::absolute(file).ok()?;
        let relative = file.strip_prefix(std::path::absolute(&self.folder).ok()?).ok()?;
        Some(relative.to_str()?.replace(std::path::MAIN_SEPARATOR, "/"))
    }

    pub fn is_called(&self, revision: &str) -> bool {
        self.commit == revision || self.revisions.iter().any(|name| name == revision)
    }

    /// Its best name.
    pub fn revision(&self) -> &str {
        self.revisions.iter().min_by_key(|revision| (*revision != "main", *revision)).unwrap_or(&self.commit)
    }

    /// `owner/model`, with the revision unless that is `main`.
    pub fn name(&self) -> String {
        match self.revision() {
            "main" => self.repository.clone(),
            revision => format!("{}@{revision}", self.repository),
        }
    }

    /// The files that the commit is known to have, here or not.
    pub fn known_files(&self) -> Vec<String> {
        self.record.files.keys().cloned().collect()
    }

    /// Whether [`Self::known_files`] has all that the hub lists.
    pub fn knows_all_files(&self) -> bool {
        self.record.is_complete
    }

    /// What is wrong with a file that is here, as far as can be told without reading it.
    pub fn damage(&self, file: &str) -> Option<String> {
        let found_bytes = self.folder.join(file).metadata().ok()?.len();
        let facts = self.facts(file);
        match facts.bytes.and_then(|bytes| size_mismatch(found_bytes, bytes)) {
            None if facts.is_damaged => Some("its checksum is not the hub's".into()),
            mismatch => mismatch,
        }
    }

    /// What an unfinished download of a file has brought so far.
    pub fn partial(&self, file: &str) -> Option<PathBuf> {
        let name = self.facts(file).partial.filter(|name| stays_inside(name) && name.ends_with(".incomplete"))?;
        Some(self.folder.parent()?.with_file_name("blobs").join(name)).filter(|path| path.is_file())
    }

    pub(crate) fn facts(&self, file: &str) -> Facts {
        self.record.files.get(file).cloned().unwrap_or_default()
    }
}

impl CachedRepository {
    pub(crate) fn at(folder: PathBuf) -> Option<Self> {
        let name = name_of(&folder)?;
        let entries = folder.join("snapshots").read_dir().into_iter().flatten().flatten();
        let mut snapshots = Vec::from_iter(entries.filter_map(|entry| Snapshot::at(&entry.path())));
        snapshots.sort_by_key(|it| (it.revision() != "main", it.revisions.is_empty(), it.commit.clone()));
        Some(Self { name, folder, snapshots })
    }

    /// Those of every snapshot.
    pub(crate) fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.snapshots.iter().flat_map(|snapshot| snapshot.files.iter().map(|file| snapshot.folder.join(file)))
    }

    /// The blob of this repository that a snapshot's file links to, if it is such a link.
    pub(crate) fn blob_of(&self, file: &Path) -> Option<PathBuf> {
        let target = file.with_file_name(file.read_link().ok()?);
        let blobs = self.folder.join("blobs");
        same_file::is_same_file(target.parent()?, &blobs).ok()?.then_some(blobs.join(target.file_name()?))
    }

    /// The blobs that no snapshot links to, which downloads that were cut short leave.
    pub fn unfinished(&self) -> Vec<PathBuf> {
        let linked = BTreeSet::from_iter(self.files().filter_map(|file| self.blob_of(&file)));
        let blobs = self.folder.join("blobs");
        files_under(&blobs, 0).iter().map(|name| blobs.join(name)).filter(|blob| !linked.contains(blob)).collect()
    }
}

/// Whether two paths lead to the same bytes on disk, through links of either kind.
pub fn is_same_file(one: &Path, other: &Path) -> bool {
    same_file::is_same_file(one, other).unwrap_or(false)
}

/// Relative names, with `/` between folders as on the hub.
pub fn files_under(folder: &Path, depth: usize) -> Vec<String> {
    let mut files = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let path = entry.path();
        let name = entry.file_name().to_string_lossy().into_owned();
        if path.is_file() {
            files.push(name);
        } else if depth < 6 {
            files.extend(files_under(&path, depth + 1).into_iter().map(|file| format!("{name}/{file}")));
        }
    }
    files
}
