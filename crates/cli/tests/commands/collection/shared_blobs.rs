//! A cache whose large files are in the store that `huggingface_hub` 2.9 shares among repositories.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use tare_tests::hub::{COMMIT, REPOSITORY, etag};

use super::damage::{damage, zero};
use super::machine::{Machine, gguf};

const FILE: &str = "m-Q4_K_M.gguf";
const MARKER: &str = ".huggingface-shared-blobs";

/// Gives each of these folders of the cache the same GGUF, and returns where its bytes are.
fn share(machine: &Machine, folders: &[&str]) -> PathBuf {
    let cache = machine.repository().with_file_name("");
    let payload = format!("blobs/ab/{}", "ab".repeat(32));
    let blob = format!("blobs/{}", etag(FILE, &gguf("dense")));
    fs::create_dir_all(cache.join("blobs/ab")).unwrap();
    fs::write(cache.join("blobs").join(MARKER), "1\n").unwrap();
    fs::write(cache.join(&payload), gguf("dense")).unwrap();
    let manifest = String::from_iter(folders.iter().map(|folder| format!("{folder}/{blob}\n")));
    fs::write(cache.join(&payload).with_extension("refs"), manifest).unwrap();
    for folder in folders.iter().map(|folder| cache.join(folder)) {
        let snapshot = folder.join("snapshots").join(COMMIT);
        for inner in [&folder.join("blobs"), &folder.join("refs"), &snapshot] {
            fs::create_dir_all(inner).unwrap();
        }
        fs::write(folder.join("refs/main"), COMMIT).unwrap();
        symlink(format!("../../{payload}"), folder.join(&blob)).unwrap();
        symlink(format!("../../{blob}"), snapshot.join(FILE)).unwrap();
    }
    cache.join(payload)
}

#[test]
fn rm_frees_shared_bytes_with_the_last_repository_that_uses_them() {
    let machine = Machine::of_two_ggufs();
    let payload = share(&machine, &["models--owner--model", "models--owner--twin"]);
    assert_eq!(machine.listed(), ["owner/model:Q4_K_M", "owner/twin:Q4_K_M"]);
    assert_eq!(machine.json(&["rm", REPOSITORY, "--yes"])["freed_bytes"], 0);
    assert_eq!(machine.offline(&["kv", "owner/twin", "a"]).status, Some(0));
    assert_eq!(machine.json(&["rm", "owner/twin", "--yes"])["freed_bytes"], gguf("dense").len());
    assert!(!payload.exists() && !payload.with_extension("refs").exists());
}

#[test]
fn rm_leaves_bytes_that_a_data_set_uses_though_the_manifest_omits_it() {
    let machine = Machine::of_two_ggufs();
    let payload = share(&machine, &["models--owner--model", "datasets--owner--set"]);
    fs::write(payload.with_extension("refs"), "").unwrap();
    assert_eq!(machine.json(&["rm", REPOSITORY, "--yes"])["freed_bytes"], 0);
    assert!(payload.exists());
}

#[test]
fn rm_leaves_a_store_of_another_version() {
    let machine = Machine::of_two_ggufs();
    let payload = share(&machine, &["models--owner--model"]);
    fs::write(machine.repository().with_file_name("blobs").join(MARKER), "2\n").unwrap();
    assert_eq!(machine.json(&["rm", REPOSITORY, "--yes"])["freed_bytes"], 0);
    assert!(payload.exists());
}

#[test]
fn pull_mends_shared_bytes_for_every_repository() {
    let machine = Machine::of_two_ggufs();
    let payload = share(&machine, &["models--owner--model", "models--owner--twin"]);
    let sound = damage(&payload, zero);
    assert_eq!(machine.json(&["pull", REPOSITORY])["fetched"], true);
    assert_eq!(fs::read(payload).unwrap(), sound);
    assert_eq!(machine.stored_bytes(), 0);
}
