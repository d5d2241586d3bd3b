use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use serde_json::{Map, Value, json};

use crate::{json, name, refuses, succeeds};

/// Zero weights with the cache of Qwen3-0.6B: 28 layers of 8 KV heads of 128. Only the hidden size is small.
fn write_narrow_qwen3(folder: &Path) {
    let mut config: Value = serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap();
    for (key, value) in
        [("num_hidden_layers", 28), ("num_attention_heads", 16), ("num_key_value_heads", 8), ("head_dim", 128)]
    {
        config[key] = value.into();
    }
    fs::write(folder.join("config.json"), config.to_string()).unwrap();

    let layer: [(&str, &[u64]); 11] = [
        ("input_layernorm", &[64]),
        ("post_attention_layernorm", &[64]),
        ("self_attn.q_norm", &[128]),
        ("self_attn.k_norm", &[128]),
        ("self_attn.q_proj", &[2048, 64]),
        ("self_attn.k_proj", &[1024, 64]),
        ("self_attn.v_proj", &[1024, 64]),
        ("self_attn.o_proj", &[64, 2048]),
        ("mlp.gate_proj", &[96, 64]),
        ("mlp.up_proj", &[96, 64]),
        ("mlp.down_proj", &[64, 96]),
    ];
    let layers = (0..28).flat_map(|at| layer.map(|(name, shape)| (format!("layers.{at}.{name}"), shape)));
    let (mut header, mut end) = (Map::new(), 0);
    for (name, shape) in layers.chain([("embed_tokens".into(), &[320, 64][..]), ("norm".into(), &[64])]) {
        let offsets = [end, end + 2 * shape.iter().product::<u64>()];
        header
            .insert(format!("model.{name}.weight"), json!({"dtype": "BF16", "shape": shape, "data_offsets": offsets}));
        end = offsets[1];
    }
    let header = Value::from(header).to_string();
    let width = header.len().next_multiple_of(8);
    let mut file = File::create(folder.join("model.safetensors")).unwrap();
    file.write_all(&(width as u64).to_le_bytes()).and_then(|()| write!(file, "{header:width$}")).unwrap();
    file.set_len(8 + width as u64 + end).unwrap();
}

#[test]
fn twelve_tokens_of_qwen3_0_6b_are_1_376_256_bytes_on_both_sides() {
    let model = tare_tests::copy_of("dense");
    write_narrow_qwen3(model.path());
    let arguments = ["kv", name(&model), "123456789012"];
    let kv = json(&arguments);
    assert_eq!([&kv["tokens"], &kv["bytes_per_token"]], [12, 114_688]);
    assert_eq!(
        [&kv["formula_bytes"], &kv["used_bytes"], &kv["allocated_bytes"]],
        [1_376_256, 1_376_256, 114_688 * 4096]
    );
    assert_eq!(kv["match"], true);
    let layers = kv["layers"].as_array().unwrap();
    assert_eq!(layers.len(), 28);
    for layer in layers {
        assert_eq!([&layer["k_shape"], &layer["v_shape"]], [&json!([1, 8, 12, 128]); 2]);
        assert_eq!(layer["bytes"], 49_152);
    }
    assert!(succeeds(&arguments).stdout.matches("1,376,256").count() >= 2);
    assert_eq!(json(&[&arguments[..], &["--kv", "q8_0"]].concat())["bytes_per_token"], 60_928);
}

#[test]
fn keys_and_values_have_their_own_types() {
    // Two layers of two heads of 32 values.
    for (keys, values, head_bytes) in [("f32", "bf16", 128 + 64), ("Q8_0", "f16", 34 + 64), ("f16", "q8_0", 64 + 34)] {
        for kernel in ["auto", "reference"] {
            let kv =
                json(&["kv", "dense", "12345", "--kv", keys, "--cache-type-v", values, "-c", "1k", "--kernel", kernel]);
            assert_eq!([&kv["formula_bytes"], &kv["used_bytes"]], [5 * 4 * head_bytes; 2]);
            assert_eq!(kv["allocated_bytes"], 1024 * 4 * head_bytes);
        }
    }
}

#[test]
fn a_cache_that_cannot_hold_the_prompt_is_refused() {
    refuses(&["kv", "dense", &"7".repeat(65), "-c", "64"], &["65", "64"]);
    refuses(&["kv", "llama", "7", "--cache-type-k", "q8_0"], &["q8_0", "10"]);
}

#[test]
fn a_window_is_a_ring_that_stops_growing() {
    let text = "The cache stores one key and one value per token. ".repeat(6);
    // Keys and values, 2 layers, 2 KV heads, 32 values of 2 bytes, 16 tokens.
    let report = json(&["kv", "mistral", &text]);
    assert!(report["tokens"].as_u64() > Some(16) && report["match"] == true, "{report}");
    assert_eq!([&report["used_bytes"], &report["allocated_bytes"]], [8192, 8192]);
    let crate::Ran { stdout: table, stderr, .. } = succeeds(&["kv", "mistral", &text, "--kv", "t4"]);
    assert!(stderr.contains("stay in f16"), "{stderr}");
    assert!(table.lines().any(|line| line.starts_with("keys") && line.ends_with("4,096")), "{table}");
}

#[test]
fn random_weights_check_a_shape_with_no_prompt_and_equal_layers_share_a_row() {
    for model in ["hybrid-moe", "window", "fp8"] {
        let real = json(&["kv", model, &"7".repeat(200), "--kv", "q8_0/f16", "--cache-type-k", "f32"]);
        let random = json(&["kv", &format!("{model}/config.json"), "--random-weights", "--kv", "f32/f16"]);
        assert_eq!([&random["layers"], &random["match"]], [&real["layers"], &true.into()], "{model}");
    }
    let shown = succeeds(&["kv", "dense/config.json", "--random-weights", "--tokens", "205", "--kv", "t4"]).stdout;
    assert!(
        shown.contains("layers 0–1 ") && shown.contains("window of 140") && shown.contains("128 of these 205"),
        "{shown}"
    );
    refuses(&["kv", "dense/config.json", "--random-weights", "Hi"], &["tokenizer", "--tokens"]);
    refuses(&["kv", "dense/config.json", "--random-weights", "--tokens", "9", "-c", "8"], &["9 tokens", "8"]);
}
