use std::io::Read;

use crate::{command, file, finish, json, name, refuses, succeeds};

#[test]
fn the_answer_goes_to_stdout_and_the_rest_to_stderr() {
    let ran = succeeds(&["run", "scripted", "3 + 4?"]);
    assert_eq!(ran.stdout, "7🦀\n");
    assert_eq!(ran.stderr.lines().nth(1), Some("sum"), "{ran:?}");
    let last = ran.stderr.lines().last().unwrap();
    assert!(["reply 9 tokens at", "planned", "peak"].iter().all(|word| last.contains(word)), "{last}");
}

#[test]
fn json_has_the_contracts_keys() {
    let run = json(&["run", "scripted", "ok", "--kernel", "SCALAR", "--device", "CPU"]);
    assert_eq!([&run["text"], &run["reasoning"], &run["stop"]], ["7🦀", "sum", "end_token"]);
    assert_eq!([&run["device"], &run["kernel"]], ["cpu", "scalar"]);
    assert_eq!(run["tokens"].as_array().unwrap().len(), 9);
    let rendered = json(&["tokenize", "scripted", "<|im_start|>user\nok<|im_end|>\n<|im_start|>assistant\n"]);
    assert_eq!(run["prompt_tokens"], rendered["tokens"].as_array().unwrap().len());
    assert!(["load_s", "prefill_tokens_per_s", "decode_tokens_per_s"].iter().all(|key| run[key].as_f64() > Some(0.0)));
    assert!(["planned_bytes", "peak_rss_bytes"].iter().all(|key| run[key].as_u64() > Some(0)));
}

#[test]
fn without_thinking_all_output_is_content() {
    let run = json(&["run", "scripted", "Hi", "--no-think"]);
    assert_eq!([&run["text"], &run["reasoning"], &run["stop"]], ["ok END!", "", "end_token"]);
    let run = json(&["run", "scripted", "Hi", "--no-think", "--stop", "zzz", "--stop", "END"]);
    assert_eq!([&run["text"], &run["stop"]], ["ok ", "stop_string"]);
}

#[test]
fn a_system_message_joins_the_prompt() {
    let run = json(&["run", "scripted", "ok", "--system", "sum"]);
    let text = "<|im_start|>system\nsum<|im_end|>\n<|im_start|>user\nok<|im_end|>\n<|im_start|>assistant\n";
    assert_eq!(run["prompt_tokens"], json(&["tokenize", "scripted", text])["tokens"].as_array().unwrap().len());
}

#[test]
fn sampling_takes_the_models_defaults_and_a_seed() {
    let tokens =
        |flags: &[&str]| json(&[&["run", "dense", "--raw", "The cache", "-n", "16"], flags].concat())["tokens"].take();
    let (seeded, greedy) = (tokens(&["--seed", "1"]), tokens(&["--temp", "0"]));
    assert_eq!(seeded, tokens(&["--seed", "1", "--temp", "0.6", "--top-k", "20", "--top-p", "0.95"]));
    assert_ne!(seeded, tokens(&["--seed", "2"]));
    assert_ne!(seeded, greedy);
    for narrow in [["--top-k", "1"], ["--top-p", "0"], ["--min-p", "1"]] {
        assert_eq!(tokens(&narrow), greedy, "{narrow:?}");
    }
    for penalty in [["--repeat-penalty", "0.1"], ["--presence-penalty", "-9"], ["--frequency-penalty", "-9"]] {
        assert_ne!(tokens(&[&["--temp", "0"], &penalty[..]].concat()), greedy, "{penalty:?}");
    }
}

#[test]
fn a_prompt_is_the_same_from_an_argument_a_saved_file_and_a_pipe() {
    let base = ["run", "dense/model.gguf", "--raw", "--temp", "0", "-n", "6"];
    let expected = json(&[&base[..], &["one\nkey"]].concat());
    let saved = file("\u{FEFF}one\r\nkey\r\n");
    let piped = finish(command(&base).arg("--json").stdin(std::fs::File::open(&saved).unwrap())).stdout;
    for run in [json(&[&base[..], &["--file", name(&saved)]].concat()), serde_json::from_str(&piped).unwrap()] {
        assert_eq!((&run["prompt_tokens"], &run["tokens"]), (&expected["prompt_tokens"], &expected["tokens"]));
    }
}

#[test]
fn a_prompt_past_the_context_is_refused_before_any_output() {
    refuses(&["run", "scripted", "--raw", &"#".repeat(65), "-c", "64"], &["65", "64"]);
}

#[test]
fn the_default_context_follows_the_models_window_and_is_said() {
    for (window, context, words) in
        [(128, 128, "whole window"), (8192, 8192, "whole window"), (1 << 20, 32_768, "32,768")]
    {
        let model = tare_tests::copy_of("scripted");
        let path = model.path().join("config.json");
        let mut config: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        config["max_position_embeddings"] = window.into();
        std::fs::write(path, config.to_string()).unwrap();
        assert_eq!(json(&["run", name(&model), "hi"])["context"], context);
        assert!(succeeds(&["run", name(&model), "hi"]).stderr.lines().next().unwrap().contains(words));
        assert!(!succeeds(&["run", name(&model), "hi", "-c", "64"]).stderr.contains("context:"));
    }
}

#[test]
fn a_full_cache_is_a_stated_stop() {
    assert_eq!(json(&["run", "scripted", "--raw", "#", "--ctx-size", "8"])["stop"], "context_full");
    assert!(succeeds(&["run", "scripted", "--raw", "#", "-c", "8"]).stderr.contains("context of 8 is full"));
}

#[test]
fn control_characters_from_the_model_are_spelled_out() {
    assert_eq!(succeeds(&["run", "scripted", "--raw", "@"]).stdout, "\\u{1b}[2J\\u{7}\n");
    assert_eq!(json(&["run", "scripted", "--raw", "@"])["text"], "\u{1b}[2J\u{7}");
    assert!(succeeds(&["tokenize", "dense", "\u{9b}", "--json"]).stdout.contains("\\u009b"));
}

#[test]
fn a_closed_pipe_ends_the_run_cleanly() {
    let mut child = command(&["run", "scripted", "--raw", "#", "-c", "4k"]).spawn().unwrap();
    let mut first = [0];
    child.stdout.take().unwrap().read_exact(&mut first).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((&first, output.status.code()), (b"#", Some(0)));
    assert!(!String::from_utf8_lossy(&output.stderr).contains("error"));
}

#[test]
fn a_schema_holds_the_answer_within_the_plan_from_a_flag_or_a_file() {
    let schema = r#"{"properties": {"a": {"enum": ["é", 7]}}, "required": ["a"], "additionalProperties": false, "type": "object"}"#;
    let saved = file(format!("\u{feff}{}\r\n", schema.replace(", ", ",\r\n")));
    let run = ["run", "dense", "Hi", "--no-think", "-n", "40", "-c", "256", "--temp", "0"];
    let free = json(&run);
    for flags in [["--json-schema", schema], ["--json-schema-file", name(&saved)]] {
        let held = json(&[&run[..], &flags].concat());
        assert!(held["text"] == r#"{"a": 7}"# || held["text"] == r#"{"a": "é"}"#, "{held}");
        assert!(held["stop"] == "end_token" && held["planned_bytes"].as_u64() > free["planned_bytes"].as_u64());
    }
    let deep = format!("{}1{}", r#"{"items":"#.repeat(40), "}".repeat(40));
    for (schema, cause) in [
        ("city.json", "--json-schema-file"),
        ("[]", "object"),
        (r#"{"type": "town"}"#, "cannot be enforced"),
        (&deep, "levels"),
    ] {
        refuses(&["run", "dense", "Hi", "--json-schema", schema], &["--json-schema", cause]);
    }
}

#[test]
fn a_context_that_is_chosen_for_want_of_memory_fits() {
    let bytes = |context| json(&["fit", "dense", "-c", context, "--device", "cpu"])["total_bytes"].as_u64().unwrap();
    let bound = (bytes("1024") + 1).to_string();
    assert!(bytes("1280") > bytes("1024") + 1);
    assert_eq!(json(&["run", "dense", "Hi", "-n", "1", "--memory", &bound, "--device", "cpu"])["context"], 1024);
}
