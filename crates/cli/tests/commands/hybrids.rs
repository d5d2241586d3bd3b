//! Every command on a hybrid.

use serde_json::{Value, json};
use tare_tests::{copy_of, edit_json, expected_logits, fixtures, read_f32, tolerance};

use crate::{file, json, name, refuses, succeeds};

/// In each of three layers: 6 matrices of 16 × 16, and 3 past inputs of 160 channels, in f32.
const STATE_BYTES: u64 = 3 * 4 * (6 * 16 * 16 + 3 * 160);
/// Keys and values in one layer of 2 heads of 32, in f16.
const TOKEN_BYTES: u64 = 2 * 2 * 32 * 2;

fn kinds(report: &Value) -> Value {
    report["layers"].as_array().unwrap().iter().map(|layer| layer["kind"].clone()).collect()
}

#[test]
fn kv_sets_each_layers_state_beside_the_formula() {
    let report = json(&["kv", "hybrid", "###", "-c", "100"]);
    assert_eq!(kinds(&report), json!(["recurrent", "recurrent", "recurrent", "attention"]));
    assert_eq!([&report["state_bytes"], &report["bytes_per_token"]], [STATE_BYTES, TOKEN_BYTES]);
    assert_eq!([&report["formula_bytes"], &report["used_bytes"]], [STATE_BYTES + 3 * TOKEN_BYTES; 2]);
    assert_eq!((&report["match"], &report["bits_per_value"]), (&json!(true), &json!(16.0)));
    assert!(succeeds(&["kv", "hybrid", "###"]).stdout.contains("layers 0–2, recurrent"));
}

#[test]
fn fit_counts_each_slots_snapshots_and_advises_fewer() {
    let fit =
        |more: &[&str]| json(&[&["fit", "hybrid", "-c", "100", "--slots", "2", "--memory", "1GB"], more].concat());
    let [none, usual, many] = [fit(&["--snapshots", "0"]), fit(&[]), fit(&["--snapshots", "500"])];
    let total = |report: &Value| report["total_bytes"].as_u64().unwrap();
    for (report, snapshots) in [(&none, 0), (&usual, 3), (&many, 500)] {
        let model = &report["models"][0];
        assert_eq!([&model["snapshot_bytes"], &report["snapshot_bytes"]], [2 * snapshots * STATE_BYTES; 2]);
        assert_eq!([&model["state_bytes"], &model["kv_bytes"]], [STATE_BYTES, 2 * (STATE_BYTES + 100 * TOKEN_BYTES)]);
        assert_eq!(total(report) - total(&none), 2 * snapshots * STATE_BYTES);
    }
    let memory = (total(&usual) - usual["draft_bytes"].as_u64().unwrap() + STATE_BYTES).to_string();
    let arguments = ["fit", "hybrid", "-c", "100", "--slots", "2", "--snapshots", "500", "--memory", &memory];
    let ran = crate::finish(&mut crate::command(&arguments));
    assert!(ran.status == Some(1) && ran.stdout.contains("fewer snapshots: --snapshots 3"), "{ran:?}");
    assert_eq!(json(&["fit", "dense", "--snapshots", "500", "--memory", "1GB"])["snapshot_bytes"], 0);
    refuses(&["fit", "hybrid", "--snapshots", "5000"], &["--snapshots", "1024"]);
}

#[test]
fn fit_and_inspect_say_on_their_first_line_that_a_model_cannot_run() {
    let copy = copy_of("hybrid");
    edit_json(&copy.path().join("config.json"), |config| config["text_config"]["output_gate_type"] = "sigmoid".into());
    for command in ["fit", "inspect"] {
        let says_so = |model| succeeds(&[command, model]).stdout.lines().next().unwrap().contains("cannot run");
        assert!(says_so(name(&copy)) && !says_so("hybrid"), "{command}");
    }
}

#[test]
fn what_quantize_writes_gives_transformers_logits_and_chats() {
    let folder = tempfile::tempdir().unwrap();
    let [gguf, out] = ["m.gguf", "out.f32"].map(|file| folder.path().join(file));
    for model in ["hybrid", "hybrid-moe", "next"] {
        let _ = std::fs::remove_file(&gguf);
        succeeds(&["quantize", model, name(&gguf), "--type", "F32"]);
        let tokens = fixtures().join(model).join("tokens.txt");
        let exactly = ["--kv", "f32", "--kernel", "reference"];
        succeeds(&[&["logits", name(&gguf), "--tokens", name(&tokens), "--out", name(&out)], &exactly[..]].concat());
        tolerance::F32.assert(&read_f32(&out), &expected_logits(model), model);
        let reply =
            |model| json(&[&["run", model, "Hi", "-n", "12", "--temp", "0"], &exactly[..]].concat())["tokens"].take();
        assert_eq!(reply(name(&gguf)), reply(model), "{model}");
    }
}

#[test]
fn bench_runs_on_random_weights_from_a_config_at_any_depth() {
    for model in ["hybrid", "hybrid-moe", "next"] {
        let config = format!("{model}/config.json");
        for types in [&[][..], &["--quant", "Q8_0"]] {
            let timed = ["bench", &config, "--random-weights", "-p", "20", "-n", "4", "-d", "30", "--profile"];
            let row = json(&[&timed, types].concat())[0].take();
            assert!(row["decode_tokens_per_s"].as_f64() > Some(0.0), "{row}");
            assert!(row["profile"].as_array().unwrap().iter().any(|spent| spent["operation"] == "delta rule"));
        }
    }
}

#[test]
fn eval_ranks_cache_types_and_asks_for_pass_keys() {
    let text = file("The cache stores 1 key and 2 values; then 345 more. ".repeat(100));
    let rows = json(&["eval", "hybrid", "--text", name(&text), "-c", "700", "--kv", "q8_0,t2", "--pass-keys", "2"]);
    let divergence = |row: usize| rows[row]["kl_mean"].as_f64().unwrap();
    assert!(0.0 < divergence(0) && divergence(0) < divergence(1), "{rows}");
    assert_eq!((&rows[0]["bits_per_value"], rows[0]["pass_keys"].as_array().unwrap().len()), (&json!(8.5), 2));
}

#[test]
fn run_passes_the_thinking_switches_to_the_template() {
    let copy = copy_of("hybrid");
    let template = "{{ '#' * (1 + (2 if enable_thinking is true else 0) + (4 if reasoning_effort == 'low' else 0)) }}";
    std::fs::write(copy.path().join("chat_template.jinja"), template).unwrap();
    for (flags, tokens) in [(&[][..], 1), (&["--think"], 3), (&["--reasoning-effort", "Low"], 5)] {
        assert_eq!(json(&[&["run", name(&copy), "Hi", "-n", "1"], flags].concat())["prompt_tokens"], tokens);
    }
}
