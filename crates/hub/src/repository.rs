//! One revision of a repository: its files on the hub, and those in the cache.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use hf_hub::{Cache, Repo, RepoType};
use serde_json::Value;

use crate::download::{self, Progress};
use crate::error::{Error, Result};
use crate::http::{Client, Patience, network};
use crate::names::stays_inside;
use crate::settings::{HubSettings, token_file};

pub struct Repository<'a> {
    /// `owner/model`.
    pub name: &'a str,
    pub revision: &'a str,
    pub settings: &'a HubSettings,
    /// What errors call it.
    pub shown: String,
}

/// A repository's files at one commit.
pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

impl Repository<'_> {
    pub fn list(&self, client: &Client, patience: Patience) -> Result<Listing> {
        let (endpoint, revision) = (&self.settings.endpoint, self.revision.replace('/', "%2F"));
        let url = format!("{endpoint}/api/models/{}/revision/{revision}", self.name);
        let body = client.body(&url, patience).map_err(|error| match error {
            Error::Missing { cause, .. } => {
                Error::missing(&self.shown, format!("no such path, nor model on the hub: {cause}"))
            }
            Error::Network { cause, .. } => network(&self.shown, format!("no such path, and from {endpoint}: {cause}")),
            other => other,
        })?;
        let info: Value = serde_json::from_slice(&body).unwrap_or_default();
        let commit =
            info["sha"].as_str().filter(|sha| !sha.is_empty() && sha.chars().all(|c| c.is_ascii_alphanumeric()));
        let (Some(commit), Some(files)) = (commit, info["siblings"].as_array()) else {
            return Err(network(&url, "the answer is not a hub's list of files"));
        };
        let files = files.iter().filter_map(|file| file["rfilename"].as_str()).map(String::from).collect();
        Ok(Listing { commit: commit.into(), files })
    }

    pub fn url(&self, commit: &str, file: &str) -> String {
        let file = file.replace('%', "%25").replace('#', "%23").replace('?', "%3F");
        format!("{}/{}/resolve/{commit}/{file}", self.settings.endpoint, self.name)
    }

    /// Downloads a file unless the cache has it, and returns where it is.
    pub fn fetch(&self, client: &Client, commit: &str, file: &str, progress: &mut Progress) -> Result<PathBuf> {
        if !stays_inside(file) {
            return Err(Error::invalid(&self.shown, format!("the file name `{file}` leaves the model's folder")));
        }
        let folder = self.folder();
        download::into_cache(client, &self.url(commit, file), &folder, commit, file, progress)?;
        Ok(self.snapshot_of(commit).join(file))
    }

    /// Gives `listing`'s commit those files of the revision's earlier one that have not changed, so that its other models
    /// are still found. It downloads nothing, and a file that cannot be asked about stays behind.
    pub fn carry_over(&self, client: &Client, listing: &Listing) {
        let Some(earlier) = self.snapshot() else { return };
        for file in files_under(&earlier, 0).iter().filter(|file| listing.files.contains(file)) {
            let url = self.url(&listing.commit, file);
            download::link_if_same(client, &url, &earlier.join(file), &self.folder(), &listing.commit, file);
        }
    }

    /// The cache's folder for a commit, whether or not it exists.
    pub fn snapshot_of(&self, commit: &str) -> PathBuf {
        self.folder().join("snapshots").join(commit)
    }

    /// Makes the revision mean `commit` in the cache.
    pub fn point_at(&self, commit: &str) -> Result<()> {
        let path = self.folder().join("refs").join(self.revision);
        let write = || -> io::Result<()> {
            path.parent().map(fs::create_dir_all).transpose()?;
            let mut file = AtomicWriteFile::open(&path)?;
            file.write_all(commit.as_bytes())?;
            file.commit()
        };
        write().map_err(|cause| Error::io(self.folder().display(), cause))
    }

    /// The cache's folder for this revision, if it has one.
    pub fn snapshot(&self) -> Option<PathBuf> {
        let cache = Cache::new(self.settings.cache.clone()).repo(self.repo());
        cache.get("").or_else(|| Some(cache.pointer_path(self.revision)).filter(|path| path.is_dir()))
    }

    /// The names of the files in [`Self::snapshot`].
    pub fn cached_files(&self) -> Option<Vec<String>> {
        Some(files_under(&self.snapshot()?, 0))
    }

    /// Every file that the cache holds of any revision, and the stored token.
    pub fn files_at_hand(&self) -> Vec<PathBuf> {
        let folder = self.folder();
        files_under(&folder, 0).into_iter().map(|file| folder.join(file)).chain([token_file()]).collect()
    }

    fn folder(&self) -> PathBuf {
        self.settings.cache.join(self.repo().folder_name())
    }

    fn repo(&self) -> Repo {
        Repo::with_revision(self.name.into(), RepoType::Model, self.revision.into())
    }
}

/// Relative names, with `/` between folders as on the hub.
pub fn files_under(folder: &Path, depth: usize) -> Vec<String> {
    let mut files = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        if path.is_file() {
            files.push(name);
        } else if depth < 6 {
            files.extend(files_under(&path, depth + 1).into_iter().map(|file| format!("{name}/{file}")));
        }
    }
    files
}
