//! Cached files that are no longer what the hub sent.

use std::fs;
use std::path::Path;

use serde_json::json;
use tare_tests::hub::{COMMIT, Hub, REPOSITORY};

use super::machine::{LATER, Machine, assert_refused, gguf};
use crate::hub::with;
use crate::name;

/// Changes a file in place, through any link, and returns what it held.
pub fn damage(path: &Path, change: fn(&mut Vec<u8>)) -> Vec<u8> {
    let sound = fs::read(path).unwrap();
    let mut damaged = sound.clone();
    change(&mut damaged);
    assert_ne!(damaged, sound);
    fs::write(path, damaged).unwrap();
    sound
}

#[expect(clippy::ptr_arg, reason = "other kinds of damage change the length")]
pub fn zero(bytes: &mut Vec<u8>) {
    let middle = bytes.len() / 2;
    bytes[middle..].iter_mut().take(32_000).for_each(|byte| *byte = 0);
}

fn cut(bytes: &mut Vec<u8>) {
    bytes.truncate(bytes.len() / 2);
}

fn lengthen(bytes: &mut Vec<u8>) {
    bytes.push(b' ');
}

/// A checkpoint in shards, with a template in a file of its own.
fn pulled_checkpoint() -> (Machine, Vec<String>) {
    let machine = Machine::of(Hub::of_fixture("moe-step"));
    machine
        .hub
        .state()
        .files
        .insert("chat_template.jinja".into(), b"{{ messages[0].content }} and more".to_vec().into());
    machine.json(&["pull", REPOSITORY]);
    let files = machine.snapshot().read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let files = Vec::from_iter(files);
    assert!(files.iter().any(|file| file.ends_with(".index.json")), "{files:?}");
    (machine, files)
}

#[test]
fn pull_mends_any_file_of_a_checkpoint_and_fetches_no_other() {
    let (machine, files) = pulled_checkpoint();
    for (file, change) in files.iter().flat_map(|file| [zero, cut].map(|change| (file, change))) {
        let sound = damage(&machine.snapshot().join(file), change);
        machine.hub.state().requests.clear();
        let pulled = machine.json(&["pull", REPOSITORY]);
        assert_eq!([&pulled["fetched"], &pulled["runs"]], [true, true], "{file}");
        assert_eq!(fs::read(machine.snapshot().join(file)).unwrap(), sound, "{file}");
        let requests = machine.hub.state().requests.clone();
        // Headers are read by smaller ranges.
        let downloads = requests.iter().filter(|it| it.range.as_deref() == Some("bytes=0-1073741823"));
        assert_eq!(Vec::from_iter(downloads.map(|it| it.path.rsplit('/').next().unwrap())), [file]);
    }
    assert_eq!(machine.json(&["pull", REPOSITORY])["fetched"], false);
}

#[test]
fn a_wrong_size_is_caught_at_every_load_with_no_network() {
    let (machine, files) = pulled_checkpoint();
    machine.hub.state().requests.clear();
    for (file, change) in files.iter().flat_map(|file| [cut, lengthen].map(|change| (file, change))) {
        let path = machine.snapshot().join(file);
        let sound = damage(&path, change);
        for model in [REPOSITORY, name(&machine.snapshot())] {
            assert_refused(&machine.run(&["run", model, "a"]), &[file, "`tare pull owner/model` mends it"]);
        }
        assert_eq!(machine.json(&["list"])[0]["runs"], false);
        fs::write(path, sound).unwrap();
    }
    assert!(machine.hub.state().requests.is_empty());
}

#[test]
fn the_advice_mends_a_gguf_however_it_was_cached() {
    for (has_record, plain_files, has_checksums) in [(true, "1", true), (false, "0", true), (false, "0", false)] {
        let machine = Machine::of_two_ggufs();
        machine.hub.state().hides_checksums = !has_checksums;
        let run = |arguments: &[&str]| {
            with(&machine.hub, &machine.home, &[("HF_HUB_DISABLE_SYMLINKS", plain_files)], arguments)
        };
        run(&["pull", "owner/model:Q8_0"]);
        if !has_record {
            machine.forget_records();
        }
        let path = machine.snapshot().join("m-Q8_0.gguf");
        damage(&path, cut);
        let advice = "`tare pull owner/model:m-Q8_0.gguf` mends it";
        assert_refused(&machine.offline(&["run", "owner/model:Q8_0", "a"]), &[advice]);
        let mended = run(&["pull", "owner/model:m-Q8_0.gguf"]);
        assert!(mended.stderr.contains("damaged") && mended.stdout.contains("is now"), "{mended:?}");
        assert_eq!(fs::read(path).unwrap(), gguf("qwen2"));
        assert_eq!(machine.stored_bytes(), gguf("qwen2").len() as u64);
    }
}

#[test]
fn a_file_that_failed_its_checksum_does_not_load_until_it_is_replaced() {
    let machine = Machine::of_two_ggufs();
    machine.json(&["pull", REPOSITORY]);
    damage(&machine.snapshot().join("m-Q4_K_M.gguf"), zero);
    machine.hub.state().corrupt_bodies = usize::MAX;
    assert_refused(&machine.run(&["pull", REPOSITORY]), &["corrupt"]);
    assert_refused(&machine.offline(&["kv", REPOSITORY, "a"]), &["checksum", "tare pull"]);

    machine.hub.state().corrupt_bodies = 0;
    machine.hub.state().push(LATER, "README.md", b"new".to_vec());
    let pulled = machine.json(&["pull", REPOSITORY]);
    assert_eq!(fs::read(pulled["path"].as_str().unwrap()).unwrap(), gguf("dense"));
    assert_eq!(machine.offline(&["kv", REPOSITORY, "a"]).status, Some(0));
}

#[test]
fn an_edit_that_pull_replaces_is_kept() {
    let (machine, _) = pulled_checkpoint();
    let template = machine.snapshot().join("chat_template.jinja");
    fs::write(&template, "my own").unwrap();
    let ran = machine.run(&["pull", REPOSITORY]);
    let (_, kept) = ran.stderr.lines().find_map(|line| line.split_once("is kept at ")).unwrap();
    assert_eq!(fs::read_to_string(kept).unwrap(), "my own");
}

#[test]
fn the_sizes_that_huggingface_hub_keeps_are_used() {
    let (machine, files) = pulled_checkpoint();
    machine.forget_records();
    let size = |file: &String| machine.snapshot().join(file).metadata().unwrap().len();
    let entries = files.iter().map(|file| (file.clone(), json!({"size": size(file), "blob_id": "0".repeat(40)})));
    let tree = json!({"format_version": 1, "files": serde_json::Map::from_iter(entries)});
    fs::create_dir(machine.repository().join("trees")).unwrap();
    fs::write(machine.repository().join(format!("trees/{COMMIT}.json")), tree.to_string()).unwrap();
    damage(&machine.snapshot().join("chat_template.jinja"), cut);
    assert_refused(&machine.offline(&["run", REPOSITORY, "a"]), &["chat_template.jinja", "tare pull"]);
    machine.json(&["rm", REPOSITORY, "--yes"]);
    assert!(!machine.repository().exists());
}

#[test]
fn a_broken_record_or_one_of_a_later_version_is_passed_over() {
    let machine = Machine::of_two_ggufs();
    machine.json(&["pull", REPOSITORY]);
    let record =
        |version: u32| json!({"version": version, "is_complete": true, "files": {"m-Q4_K_M.gguf": {"bytes": 1}}});
    for (text, status) in [(record(1).to_string(), 2), (record(2).to_string(), 0), ("{\"vers".into(), 0)] {
        fs::write(machine.repository().join(format!(".tare/{COMMIT}.json")), &text).unwrap();
        assert_eq!(machine.offline(&["inspect", "owner/model:Q4_K_M"]).status, Some(status), "{text}");
    }
}
