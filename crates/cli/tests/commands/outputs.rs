//! Which paths may be written, and what survives a reader that leaves.

use std::fs;
use std::path::Path;

use crate::{command, finish, name, refuses};
#[cfg(unix)]
use {crate::succeeds, tare_tests::copy_of};

fn contents(folder: &Path) -> Vec<(std::path::PathBuf, Option<Vec<u8>>)> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = paths.map(|path| (path.clone(), fs::read(path).ok())).collect();
    files.sort();
    files
}

#[test]
#[cfg(unix)]
fn no_command_writes_over_a_file_that_it_reads() {
    let (dense, sharded) = (copy_of("dense"), copy_of("moe-step"));
    let at = |file: &str| dense.path().join(file).to_str().unwrap().to_owned();
    fs::copy(at("tokens.txt"), at("text.svg")).unwrap();
    fs::copy(at("config.json"), at("config.svg")).unwrap();
    fs::hard_link(at("model.gguf"), at("hard.svg")).unwrap();
    std::os::unix::fs::symlink("tokenizer.json", at("soft.svg")).unwrap();
    let before = [contents(dense.path()), contents(sharded.path())];

    let (gguf, ids, text) = (at("model.gguf"), at("tokens.txt"), at("text.svg"));
    for out in [&gguf, &ids, &at("./hard.svg")] {
        refuses(&["logits", &gguf, "--tokens", &ids, "--out", out], &[out, "reads it"]);
    }
    for file in [
        "config.json",
        "tokenizer.json",
        "generation_config.json",
        "model.safetensors.index.json",
        "model-00002-of-00003.safetensors",
    ] {
        let out = sharded.path().join(file);
        refuses(&["quantize", name(&sharded), name(&out), "--type", "f16"], &[file, "reads it"]);
        refuses(&["logits", name(&sharded), "--tokens", &ids, "--out", name(&out)], &[file, "reads it"]);
    }
    for plot in [&text, &at("soft.svg")] {
        refuses(&["eval", name(&dense), "--text", &text, "--plot", plot], &[plot, "reads it"]);
    }
    refuses(&["fit", "moe", &at("config.svg"), "--memory", "1GB", "--plot", &at("config.svg")], &["reads it"]);
    assert!(before == [contents(dense.path()), contents(sharded.path())]);
}

#[test]
fn a_read_only_file_or_a_folders_name_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let locked = folder.path().join("locked.svg");
    fs::write(&locked, "old").unwrap();
    let mut permissions = locked.metadata().unwrap().permissions();
    permissions.set_readonly(true);
    fs::set_permissions(&locked, permissions).unwrap();
    let [slash, dot] = ["new.svg/", "new.svg/."].map(|file| format!("{}/{file}", name(&folder)));
    for (out, cause) in [(name(&locked), "read-only"), (&slash, "folder"), (&dot, "folder")] {
        refuses(&["logits", "dense", "--tokens", "dense/tokens.txt", "--out", out], &[out, cause]);
        refuses(&["quantize", "dense", out, "--type", "f16"], &[out, cause]);
        refuses(&["fit", "dense", "--memory", "1GB", "--plot", out], &[out, cause]);
        refuses(&["eval", "dense", "--text", "dense/tokens.txt", "--plot", out], &[out, cause]);
    }
    assert_eq!(contents(folder.path()), [(locked, Some(b"old".into()))]);
}

#[test]
#[cfg(unix)]
fn a_link_to_a_file_that_is_not_there_yet_stays_a_link() {
    let folder = tempfile::tempdir().unwrap();
    let link = folder.path().join("link");
    std::os::unix::fs::symlink("logits.f32", &link).unwrap();
    succeeds(&["logits", "dense", "--tokens", "dense/tokens.txt", "--out", name(&link)]);
    assert!(link.is_symlink() && folder.path().join("logits.f32").is_file());
}

#[test]
fn a_reader_that_has_left_changes_neither_the_files_nor_the_status() {
    let unread = |arguments: &[&str]| {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        finish(command(arguments).stdout(writer)).status
    };
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("p.svg");
    assert_eq!(unread(&["eval", "dense", "--text", "dense/tokens.txt", "--plot", name(&plot)]), Some(0));
    assert!(fs::read_to_string(plot).unwrap().ends_with("</svg>\n"));
    assert_eq!(unread(&["fit", "dense", "--memory", "1MB"]), Some(1));
    assert_eq!(unread(&["run", "scripted", "--raw", "#", "-c", "1024k"]), Some(0));
}
