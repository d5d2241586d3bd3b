//! Help, and mistakes on the command line.

use crate::{refuses, succeeds};

#[test]
fn a_commands_help_lists_only_the_flags_that_it_uses_but_it_takes_them_all() {
    let lists = |command, flag: &str| {
        let help = succeeds(&[command, "--help"]).stdout;
        help.lines().any(|line| line.trim_start().starts_with('-') && line.split_whitespace().any(|word| word == flag))
    };
    for (command, used, unused) in [
        ("run", "--kv", "--markdown"),
        ("rm", "--json", "--kv"),
        ("quantize", "--threads", "--device"),
        ("inspect", "--ctx", "--gpu-layers"),
    ] {
        assert!(lists(command, used) && !lists(command, unused), "{command}");
    }
    let plain = succeeds(&["tokenize", "dense", "a"]).stdout;
    assert_eq!(succeeds(&["--kv", "t4", "tokenize", "dense", "a", "-c", "8", "-t", "1"]).stdout, plain);
}

#[test]
fn a_mistake_is_named_in_the_users_words() {
    refuses(&["choose", "--least-speed", "0"], &["--least-speed", "at least 1"]);
    refuses(&["run", "dense", "--top-k", "many"], &["--top-k", "whole number"]);
    refuses(&["run", "dense", "--temp", "0,7"], &["--temp", "0.7"]);
    refuses(&["run", "dense", "-ngl", "99"], &["-ngl", "--gpu-layers"]);
    refuses(&["run", "dense", "-fa"], &["-fa", "llama.cpp"]);
    refuses(&["run", "qwen3:8b", "Hi"], &["`tare list` shows"]);
}
