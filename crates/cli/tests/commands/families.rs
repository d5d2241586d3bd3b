//! Every command on Flash-Next, Qwen4 and gpt-oss.

use serde_json::{Value, json};

use crate::{file, json, name, refuses, succeeds};

const MODELS: [&str; 5] = ["flash-next", "qwen4-moe", "qwen4", "gpt-oss", "gpt-oss-bf16"];

#[test]
fn kv_names_each_state_by_its_layer() {
    let report = json(&["kv", "flash-next", "#########", "-c", "100"]);
    let states =
        report["layers"].as_array().unwrap().iter().map(|state| format!("{} {}", state["layer"], state["kind"]));
    let expected = "0 recurrent,1 inputs,1 recurrent,2 recurrent,3 inputs,3 index,3 attention";
    assert_eq!(Vec::from_iter(states).join(",").replace('"', ""), expected);
    // In f32: 4 matrices of 16 × 16 and 3 rows of 128 in each of 3 layers, 9 rows of 128 and 3 of 32. In f16: keys and
    // values for 9 tokens, and 2 keys of the index.
    let bytes = 4 * (3 * (4 * 256 + 3 * 128) + 9 * 128 + 3 * 32) + 2 * (9 * 2 * 2 * 32 + 2 * 32);
    assert_eq!([&report["formula_bytes"], &report["used_bytes"]], [bytes; 2]);
    let text = succeeds(&["kv", "flash-next", "#########"]).stdout;
    assert!(text.contains("layer 3, index") && text.contains("2 groups of 4"), "{text}");
}

#[test]
fn a_config_is_enough_for_kv_and_bench() {
    for model in MODELS {
        let config = format!("{model}/config.json");
        assert_eq!(json(&["kv", &config, "--random-weights", "--kv", "t4"])["match"], true, "{model}");
        let row =
            json(&["bench", &config, "--random-weights", "-p", "20", "-n", "4", "-d", "50", "--profile"])[0].take();
        assert!(row["decode_tokens_per_s"].as_f64() > Some(0.0), "{row}");
    }
}

#[test]
fn the_lookup_table_is_counted_and_takes_no_memory() {
    let mut config: Value =
        serde_json::from_slice(&std::fs::read(tare_tests::fixtures().join("flash-next/config.json")).unwrap()).unwrap();
    let [small, large] = [100, 20_000_000].map(|rows| {
        config["text_config"]["ngram_vocab_size_base"] = rows.into();
        let config = file(config.to_string());
        let size = json(&["inspect", name(&config)])["parameters"]["total"].as_u64().unwrap();
        (size, json(&["fit", name(&config), "--memory", "1GB"])["total_bytes"].take())
    });
    assert!(large.0 - small.0 > 32 * 19_000_000 && large.1 == small.1, "{small:?}, {large:?}");
}

#[test]
fn quantize_writes_what_gives_the_checkpoints_reply() {
    let folder = tempfile::tempdir().unwrap();
    for model in ["flash-next", "gpt-oss", "gpt-oss-bf16"] {
        let gguf = folder.path().join(format!("{model}.gguf"));
        succeeds(&["quantize", model, name(&gguf), "--type", "F32"]);
        let exactly = ["--raw", "--kv", "f32", "--kernel", "reference", "-n", "40", "--temp", "0"];
        let reply = |model| json(&[&["run", model, "Hi"], &exactly[..]].concat())["tokens"].take();
        assert_eq!(reply(name(&gguf)), reply(model), "{model}");
    }
    refuses(&["quantize", "qwen4", name(&folder.path().join("m.gguf")), "--type", "F32"], &["a dense Qwen4"]);
}

#[test]
fn eval_ranks_cache_types() {
    let text = file("The cache stores 1 key and 2 values; then 345 more. ".repeat(100));
    for model in ["flash-next", "gpt-oss"] {
        let rows = json(&["eval", model, "--text", name(&text), "-c", "400", "--kv", "q8_0,t2"]);
        let divergence = |row: usize| rows[row]["kl_mean"].as_f64().unwrap();
        assert!(0.0 < divergence(0) && divergence(0) < divergence(1), "{rows}");
    }
}

#[test]
fn run_reads_harmonys_channels() {
    let report = json(&["run", "scripted-harmony", "Hi"]);
    assert_eq!(json!([report["reasoning"], report["text"], report["stop"]]), json!(["sum", "ok", "end_token"]));
}
