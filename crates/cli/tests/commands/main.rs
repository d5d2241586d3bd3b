//! The binary, run as a user would run it, from the fixtures' folder.

mod advice;
mod bad_input;
mod bench;
mod bound;
mod check;
mod choose;
mod collection;
mod draft;
mod eval;
mod eval_weights;
mod families;
mod fit;
mod gpu;
#[cfg(target_os = "linux")]
mod handover;
mod hub;
mod hybrids;
mod images;
mod importance;
mod inspect;
mod kv;
mod logits;
mod newer_types;
mod outputs;
mod quantize;
mod quantizing_on_load;
mod run;
mod settings;
mod streaming;
mod tokenize;
mod usage;

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::{NamedTempFile, TempPath};

fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tare"));
    command.args(arguments).current_dir(tare_tests::fixtures()).env("HF_HUB_OFFLINE", "1").env_remove("CLICOLOR_FORCE");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[derive(Debug)]
struct Ran {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

fn finish(command: &mut Command) -> Ran {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran { status: output.status.code(), stdout, stderr }
}

#[track_caller]
fn succeeds(arguments: &[&str]) -> Ran {
    let ran = finish(&mut command(arguments));
    assert_eq!(ran.status, Some(0), "{arguments:?}: {ran:?}");
    ran
}

#[track_caller]
fn json(arguments: &[&str]) -> Value {
    serde_json::from_str(&succeeds(&[arguments, &["--json"]].concat()).stdout).unwrap()
}

/// Exit 2, nothing on stdout, and a message with each of `words`.
#[track_caller]
fn refuses(arguments: &[&str], words: &[&str]) {
    let ran = finish(&mut command(arguments));
    assert_eq!((ran.status, &*ran.stdout), (Some(2), ""), "{arguments:?}: {ran:?}");
    assert!(words.iter().all(|word| ran.stderr.contains(word)), "{arguments:?} should say {words:?}: {}", ran.stderr);
}

/// It is closed, since Windows may refuse to replace an open one.
fn file(content: impl AsRef<[u8]>) -> TempPath {
    let mut file = NamedTempFile::with_prefix("é ").unwrap();
    file.write_all(content.as_ref()).unwrap();
    file.into_temp_path()
}

fn name(path: &impl AsRef<std::path::Path>) -> &str {
    path.as_ref().to_str().unwrap()
}
