//! One revision of a repository: its files on the hub, and those in the cache.

use std::path::PathBuf;

use serde_json::Value;

use crate::cache::{CachedRepository, Snapshot, files_under};
use crate::download::{Check, Download, Progress};
use crate::error::{Error, Result};
use crate::http::{Client, Patience, network};
use crate::names::stays_inside;
use crate::record::{Record, write_whole};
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
        let endpoint = &self.settings.endpoint;
        let revision = self.revision.replace('/', "%2F");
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

    /// Downloads a file unless the cache has a copy that passes `check`, and returns where it is.
    pub fn fetch(
        &self,
        client: &Client,
        commit: &str,
        file: &str,
        check: Check,
        progress: &mut Progress,
    ) -> Result<PathBuf> {
        if !stays_inside(file) {
            return Err(Error::invalid(&self.shown, format!("the file name `{file}` leaves the model's folder")));
        }
        let download = self.download(client, commit, file);
        download.run(check, progress)?;
        Ok(download.pointer())
    }

    /// Keeps a commit's list of files in the cache, so that a name means the same with no network.
    pub fn remember(&self, listing: &Listing) {
        Record::update(&self.folder(), &listing.commit, |record| {
            record.add_names(&listing.files);
            record.is_complete = true;
        });
    }

    /// Gives `listing`'s commit those files of the revision's earlier one that have not changed, so that its other models
    /// are still found. It downloads nothing, and a file that cannot be asked about stays behind.
    pub fn carry_over(&self, client: &Client, listing: &Listing) {
        let Some(earlier) = self.snapshot() else { return };
        for file in earlier.files.iter().filter(|file| listing.files.contains(file)) {
            self.download(client, &listing.commit, file).take_from(&earlier);
        }
    }

    /// Makes the revision mean `commit` in the cache.
    pub fn point_at(&self, commit: &str) -> Result<()> {
        if self.snapshot().is_some_and(|snapshot| snapshot.commit == commit) {
            return Ok(());
        }
        let path = self.folder().join("refs").join(self.revision);
        write_whole(&path, commit.as_bytes()).map_err(|cause| Error::io(path.display(), cause))
    }

    /// What the cache has of this revision.
    pub fn snapshot(&self) -> Option<Snapshot> {
        self.cached()?.snapshots.into_iter().find(|snapshot| snapshot.is_called(self.revision))
    }

    /// What the cache has of a commit.
    pub fn snapshot_of(&self, commit: &str) -> Option<Snapshot> {
        Snapshot::at(&self.folder().join("snapshots").join(commit))
    }

    /// What the cache has of all revisions.
    pub fn cached(&self) -> Option<CachedRepository> {
        CachedRepository::at(self.folder())
    }

    /// Every file that the cache holds of any revision, and the stored token.
    pub fn files_at_hand(&self) -> Vec<PathBuf> {
        let folder = self.folder();
        files_under(&folder, 0).into_iter().map(|file| folder.join(file)).chain([token_file()]).collect()
    }

    fn download<'a>(&self, client: &'a Client, commit: &'a str, file: &'a str) -> Download<'a> {
        Download { client, url: self.url(commit, file), repository: self.folder(), commit, file }
    }

    fn folder(&self) -> PathBuf {
        self.settings.cache.join(format!("models--{}", self.name.replace('/', "--")))
    }
}
