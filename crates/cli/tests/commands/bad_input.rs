use std::fs;

use tare_tests::{copy_of, fixtures};

use crate::{file, name, refuses, succeeds};

#[test]
fn a_file_that_is_not_a_model_says_what_it_is() {
    let whole = fs::read(fixtures().join("dense/model.gguf")).unwrap();
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 396705472\n";
    for (content, cause) in
        [(&pointer[..], "LFS"), (b"<!DOCTYPE html><html>", "HTML"), (&whole[..whole.len() / 2], "download")]
    {
        let model = file(content);
        refuses(&["run", name(&model), "Hi"], &[name(&model), cause]);
    }
    refuses(&["run", "./absent.gguf", "Hi"], &["absent.gguf"]);
}

#[test]
fn a_missing_shard_is_named() {
    let (model, shard) = (copy_of("moe-step"), "model-00002-of-00003.safetensors");
    fs::remove_file(model.path().join(shard)).unwrap();
    refuses(&["run", name(&model), "Hi"], &[shard]);
}

#[test]
fn a_config_that_cannot_run_is_refused_at_load() {
    for (fixture, old, new, cause) in [
        ("dense", "\"tie_word_embeddings\": true", "\"tie_word_embeddings\": false", "lm_head"),
        ("dense", "\"qwen3\"", "\"mamba\"", "mamba"),
        ("dense", "\"head_dim\": 32", "\"head_dim\": 16", "layers.0"),
        ("yarn", "\"yarn\"", "\"spiral\"", "spiral"),
    ] {
        let model = copy_of(fixture);
        let config = model.path().join("config.json");
        fs::write(&config, fs::read_to_string(&config).unwrap().replace(old, new)).unwrap();
        refuses(&["run", name(&model), "Hi"], &[name(&model), cause]);
    }
}

#[test]
fn each_command_needs_only_the_text_files_that_it_uses() {
    let model = copy_of("scripted");
    fs::write(model.path().join("tokenizer_config.json"), "{}").unwrap();
    refuses(&["run", name(&model), "Hi"], &[name(&model), "template", "--raw"]);
    assert_eq!(succeeds(&["run", name(&model), "--raw", "\n\n"]).stdout, "ok END!\n");
    fs::remove_file(model.path().join("tokenizer.json")).unwrap();
    refuses(&["run", name(&model), "--raw", "Hi"], &[name(&model), "tokenizer"]);
    succeeds(&["bench", name(&model), "-p", "1", "-n", "1"]);
}

#[test]
fn a_bad_prompt_names_its_source() {
    let latin1 = file(b"caf\xE9");
    refuses(&["run", "dense", "--file", name(&latin1)], &[name(&latin1), "UTF-8"]);
    refuses(&["run", "dense", "--file", "absent.txt"], &["absent.txt"]);
    refuses(&["run", "dense"], &["stdin", "empty"]);
    refuses(&["kv", "dense", ""], &["empty"]);
}

#[test]
fn a_bad_setting_is_named() {
    for (flags, cause) in [
        (["--temp", "-1"], "temperature"),
        (["--top-p", "1.5"], "top-p"),
        (["--min-p", "NaN"], "min-p"),
        (["--kv", "q3"], "q3"),
        (["--kernel", "mmx"], "mmx"),
        (["--device", "cuda:99"], "cuda"),
        (["-c", "0"], "--ctx"),
        (["-c", "99999999999k"], "--ctx"),
        (["-t", "0"], "--threads"),
        (["--chunk", "0"], "--chunk"),
    ] {
        refuses(&[&["run", "dense", "Hi"], &flags[..]].concat(), &[cause]);
    }
}

#[test]
fn a_template_that_takes_all_the_memory_or_all_the_time_is_stopped() {
    let grown = |step: &str, rounds: u32, end: &str| {
        format!(
            "{{% set n = namespace(s='ab') %}}{{% for i in range({rounds}) %}}{{% set n.s = {step} %}}{{% endfor %}}{end}"
        )
    };
    for (template, cause) in [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}".into(), "steps"),
        (grown("n.s ~ n.s", 60, ""), "steps"),
        (grown("n.s ~ n.s", 20, "{{ n.s.replace('a', n.s) }}"), "template"),
        (grown("[n.s, n.s]", 60, "{{ n.s | tojson }}"), "steps"),
        (grown("[n.s, n.s]", 60, "{{ n.s }}"), "steps"),
        (grown("n.s ~ n.s", 26, "{{ n.s.split('a') | length }}"), "steps"),
        (grown("n.s ~ n.s", 21, "{{ n.s }}"), "1 MiB"),
        ("{{ '{:99999999999}'.format(1) }}".into(), "digits"),
        (grown("[n.s]", 200, "{{ n.s | tojson }}"), "nested"),
    ] {
        let model = copy_of("scripted");
        fs::write(model.path().join("chat_template.jinja"), template).unwrap();
        refuses(&["run", name(&model), "Hi"], &["template", cause]);
    }
}

#[test]
fn completions_name_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = succeeds(&["completions", shell]).stdout;
        assert!(["quantize", "random-weights", "ctx-size"].iter().all(|word| script.contains(word)), "{shell}");
    }
    refuses(&["completions", "csh"], &["csh", "bash"]);
}
