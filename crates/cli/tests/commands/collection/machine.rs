//! A home folder with a hub to pull from.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tare_tests::fixtures;
use tare_tests::hub::{COMMIT, Hub};
use tempfile::{TempDir, tempdir};

use crate::hub::with;
use crate::{Ran, name};

pub const LATER: &str = "fedcba9876543210fedcba9876543210fedcba98";

pub struct Machine {
    pub hub: Hub,
    pub home: TempDir,
}

pub fn gguf(fixture: &str) -> Vec<u8> {
    fs::read(fixtures().join(fixture).join("model.gguf")).unwrap()
}

pub fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.symlink_metadata().unwrap().is_dir() { files(&path) } else { vec![path] }).collect()
}

impl Machine {
    pub fn of(hub: Hub) -> Self {
        Self { hub, home: tempdir().unwrap() }
    }

    pub fn of_two_ggufs() -> Self {
        Self::of(Hub::new([("m-Q4_K_M.gguf", gguf("dense")), ("m-Q8_0.gguf", gguf("qwen2"))]))
    }

    pub fn run(&self, arguments: &[&str]) -> Ran {
        with(&self.hub, &self.home, &[("OLLAMA_MODELS", name(&self.home.path().join("ollama")))], arguments)
    }

    pub fn offline(&self, arguments: &[&str]) -> Ran {
        with(&self.hub, &self.home, &[("HF_HUB_OFFLINE", "1")], arguments)
    }

    /// Leaves the cache as a program that keeps no list of a commit's files would have.
    pub fn forget_records(&self) {
        fs::remove_dir_all(self.repository().join(".tare")).unwrap();
    }

    pub fn snapshot(&self) -> PathBuf {
        self.repository().join("snapshots").join(COMMIT)
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        let ran = self.run(&[arguments, &["--json"]].concat());
        assert_eq!(ran.status, Some(0), "{ran:?}");
        serde_json::from_str(&ran.stdout).unwrap()
    }

    pub fn listed(&self) -> Vec<String> {
        self.json(&["list"]).as_array().unwrap().iter().map(|row| row["model"].as_str().unwrap().into()).collect()
    }

    pub fn repository(&self) -> PathBuf {
        self.home.path().join(".cache/huggingface/hub/models--owner--model")
    }

    /// What the repository's files take, by the file system's count.
    pub fn stored_bytes(&self) -> u64 {
        let all = ["blobs", "snapshots"].into_iter().flat_map(|folder| files(&self.repository().join(folder)));
        all.map(|path| path.symlink_metadata().unwrap()).filter(|it| it.is_file()).map(|it| it.len()).sum()
    }
}

#[track_caller]
pub fn assert_refused(ran: &Ran, words: &[&str]) {
    assert!(ran.status == Some(2) && words.iter().all(|it| ran.stderr.contains(it)), "should say {words:?}: {ran:?}");
}
