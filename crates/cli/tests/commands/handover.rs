//! `tare` beside a script that stands for `tare-cuda`. `scripts/check-platforms packages` tries the real one.

#![cfg(not(feature = "cuda"))]

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use crate::{Ran, finish};

const RUN: [&str; 6] = ["run", "scripted", "a b", "-n", "1", "--json"];
const NO_LIBRARY: &str = "cannot open shared object file: No such file or directory";

/// It is started through a link in another folder, as pipx has it.
fn beside(script: &str, arguments: &[&str]) -> Ran {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let [installed, link] = ["installed", "tare"].map(|name| folder.path().join(name));
    fs::create_dir(&installed).unwrap();
    fs::hard_link(env!("CARGO_BIN_EXE_tare"), installed.join("tare")).unwrap();
    symlink(installed.join("tare"), &link).unwrap();
    // A file that this process wrote could still be open in another test's child, and so not be run.
    let write = "printf '#!/bin/sh\\n%s\\n' \"$1\" >tare-cuda && chmod +x tare-cuda";
    assert!(Command::new("sh").args(["-c", write, "sh", script]).current_dir(&installed).status().unwrap().success());
    finish(Command::new(link).args(arguments).current_dir(tare_tests::fixtures()))
}

fn lacking(library: &str) -> String {
    format!("echo 'tare-cuda: error while loading shared libraries: {library}: {NO_LIBRARY}' >&2; exit 127")
}

fn ran_on_the_cpu(ran: &Ran) -> bool {
    ran.status == Some(0) && ran.stdout.contains(r#""device":"cpu""#)
}

#[test]
fn one_that_starts_gets_the_command_and_gives_its_status() {
    let script = r#"[ "$1" = --version ] || { printf '%s,' "$@"; exit 1; }"#;
    let ran = beside(script, &RUN);
    assert_eq!((ran.status, &*ran.stdout), (Some(1), "run,scripted,a b,-n,1,--json,"));
    for flags in [["--device", "cpu"], ["--kernel", "scalar"]] {
        assert!(ran_on_the_cpu(&beside(script, &[&RUN[..], &flags].concat())), "{flags:?}");
    }
    assert_eq!(beside(script, &["tokenize", "scripted", "a"]).status, Some(0));
}

#[test]
fn with_no_driver_the_cpu_answers_and_only_a_card_that_is_there_is_spoken_of() {
    let ran = beside(&lacking("libcuda.so.1"), &RUN);
    assert!(ran_on_the_cpu(&ran) && ran.stderr.contains("GPU") == tare_system::has_nvidia_gpu(), "{ran:?}");
    for flags in [&["--device", "cuda"][..], &["--cpu-moe"]] {
        let ran = beside(&lacking("libcuda.so.1"), &[&RUN[..], flags].concat());
        assert!(
            ran.status == Some(2) && ran.stderr.contains("error: cuda:0 cannot be used: NVIDIA's driver"),
            "{ran:?}"
        );
    }
}

#[test]
fn any_other_reason_not_to_start_is_a_warning() {
    for (script, words) in [(lacking("libcublas.so.13"), "libcublas.so.13"), ("kill -SEGV $$".into(), "SIGSEGV")] {
        let ran = beside(&script, &RUN);
        assert!(ran_on_the_cpu(&ran) && ran.stderr.contains(words) && ran.stderr.contains("using the CPU"), "{ran:?}");
    }
}
