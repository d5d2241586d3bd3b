//! What is known of a commit with no network: the names of its files, cached or not, and the sizes that they should have.
//!
//! tare keeps this in `.tare/<commit>.json`, in the repository's folder. `huggingface_hub` keeps the like in
//! `trees/<commit>.json` when it downloads a whole repository. That file is read too, and never written.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::lock;

/// tare's own folder within a repository's.
pub(crate) const OWN_FOLDER: &str = ".tare";
pub(crate) const TREES_FOLDER: &str = "trees";
const VERSION: u32 = 1;
const TREE_VERSION: u32 = 1;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    version: u32,
    /// Whether `files` has every name that the hub lists.
    pub is_complete: bool,
    pub files: BTreeMap<String, Facts>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Facts {
    /// The size of a sound copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    /// The cached copy failed its check, and has not been replaced yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_damaged: bool,
    /// The name in `blobs/` of a download that has begun and not ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partial: Option<String>,
}

#[derive(Deserialize)]
struct Tree {
    format_version: u32,
    files: BTreeMap<String, TreeEntry>,
}

#[derive(Deserialize)]
struct TreeEntry {
    size: u64,
}

impl Facts {
    pub fn sound(bytes: u64) -> Self {
        Self { bytes: Some(bytes), ..Self::default() }
    }
}

impl Record {
    /// A file that is absent, broken or of another version tells nothing.
    pub fn read(repository: &Path, commit: &str) -> Self {
        let own = read_json::<Self>(&path(repository, OWN_FOLDER, commit)).filter(|own| own.version == VERSION);
        let mut record = own.unwrap_or(Self { version: VERSION, is_complete: false, files: BTreeMap::new() });
        let tree = read_json::<Tree>(&path(repository, TREES_FOLDER, commit));
        if let Some(tree) = tree.filter(|tree| tree.format_version == TREE_VERSION) {
            record.is_complete = true;
            for (name, entry) in tree.files {
                record.files.entry(name).or_default().bytes.get_or_insert(entry.size);
            }
        }
        record
    }

    /// Changes the stored record. A cache that cannot be written still serves, so a failure is no error.
    pub fn update(repository: &Path, commit: &str, change: impl FnOnce(&mut Self)) {
        let _lock = lock::take(&lock::path_for(repository, "tare-records"), || {});
        let before = Self::read(repository, commit);
        let mut record = before.clone();
        change(&mut record);
        if record == before {
            return;
        }
        let path = path(repository, OWN_FOLDER, commit);
        let written = serde_json::to_vec(&record).map_err(io::Error::from).and_then(|json| write_whole(&path, &json));
        if let Err(cause) = written {
            log::debug!("{}: {cause}", path.display());
        }
    }

    pub fn add_names(&mut self, names: &[String]) {
        for name in names {
            self.files.entry(name.clone()).or_default();
        }
    }
}

/// Makes or replaces a small file, which no reader sees half written.
pub(crate) fn write_whole(path: &Path, content: &[u8]) -> io::Result<()> {
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    let mut file = AtomicWriteFile::open(path)?;
    file.write_all(content)?;
    file.commit()
}

fn path(repository: &Path, folder: &str, commit: &str) -> PathBuf {
    repository.join(folder).join(format!("{commit}.json"))
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}
