use std::fs;

use tare_tests::{copy_of, edit_json, fixtures};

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
    for text in ["Hello there", "Привет, мир"] {
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            let utf16 = file(text.encode_utf16().flat_map(order).collect::<Vec<_>>());
            refuses(&["run", "dense", "--file", name(&utf16)], &[name(&utf16), "NUL", "UTF-16"]);
            refuses(&["eval", "dense", "--text", name(&utf16)], &[name(&utf16), "NUL", "UTF-16"]);
        }
    }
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
    // Wine ends only the thread whose stack has overflowed, so the clock has to end the process.
    let overflow = if cfg!(windows) && std::env::var_os("TARE_EMULATED").is_some() { "10 s" } else { "nested" };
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
        ("{% for i in range(99999) %}sixteen  letters{% endfor %}".into(), "1 MiB"),
        ("{{ '{:99999999999}'.format(1) }}".into(), "digits"),
        (grown("[n.s]", 200, "{{ n.s | tojson }}"), "nested"),
        (grown("[n.s]", 20_000, "{{ n.s ~ '' }}"), overflow),
        (grown("[n.s, n.s]", 60, "{{ n.s | join }}"), "memory"),
        ("{% set n = namespace() %}{% set n.n = [n] %}{{ n ~ '' }}".into(), "template"),
        (format!("{{{{ x{} }}}}", " + x".repeat(200_000)), "template"),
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

#[test]
fn a_template_that_compares_lists_without_end_is_stopped() {
    let model = copy_of("scripted");
    let grow = "{% for i in range(60) %}{% set n.a = [n.a, n.a] %}{% set n.b = [n.b, n.b] %}{% endfor %}";
    let template = format!("{{% set n = namespace(a=1, b=1) %}}{grow}{{{{ n.a == n.b }}}}");
    fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    refuses(&["run", name(&model), "Hi"], &["template", "limit of 10 s"]);
}

#[test]
fn merges_that_do_not_make_the_vocabulary_are_refused() {
    let model = copy_of("dense");
    edit_json(&model.path().join("tokenizer.json"), |file| {
        file["model"]["merges"].as_array_mut().unwrap().truncate(10)
    });
    refuses(&["tokenize", name(&model), "Hi"], &["tokenizer.json", "no merge makes"]);
}

#[test]
fn q8_0_keys_get_the_warning_about_outliers() {
    let said = |cache| succeeds(&["run", "dense", "Hi", "-n", "1", "--kv", cache]).stderr.contains("outlier channels");
    assert_eq!(["q4_0", "q8_0", "f16/q8_0", "t8"].map(said), [true, true, false, false]);
}

#[test]
#[cfg(unix)]
fn a_model_that_is_shortened_while_it_runs_is_named() {
    let model = copy_of("scripted");
    let mut child = crate::command(&["run", name(&model), "--raw", "#", "-c", "1024k"]).spawn().unwrap();
    std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    fs::File::create(model.path().join("model.safetensors")).unwrap();
    let ended = child.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&ended.stderr);
    assert!(ended.status.code() == Some(2) && said.contains("model.safetensors: the file was shortened"), "{said}");
}
