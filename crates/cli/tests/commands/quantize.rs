use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tare_formats::Spec;
use tare_tests::{copy_of, expected_logits, fixtures, read_f32, relative_error, worst_error};

use crate::{file, json as answer, name, refuses, succeeds};

pub(crate) fn quantized(model: &str, kind: &str) -> tempfile::TempPath {
    let out = file("old");
    let report = answer(&["quantize", model, name(&out), "--type", kind]);
    assert_eq!(report["bytes"], fs::metadata(&out).unwrap().len(), "{model} as {kind}");
    out
}

/// From the reference back end, for the tokens that a fixture's `logits.f32` is of.
fn logits(model: &str, fixture: &str) -> Vec<f32> {
    let (out, tokens) = (file(""), format!("{}/tokens.txt", fixture.trim_end_matches("/model.gguf")));
    succeeds(&["logits", model, "--tokens", &tokens, "--out", name(&out), "--kernel", "reference", "--kv", "f32"]);
    read_f32(&out)
}

fn with_config(fixture: &str, key: &str, value: Value) -> tempfile::TempDir {
    let copy = copy_of(fixture);
    let path = copy.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config[key] = value;
    fs::write(path, config.to_string()).unwrap();
    copy
}

#[test]
fn a_checkpoint_becomes_the_tensors_that_the_gguf_package_wrote() {
    let tensors = |path: &Path| {
        let (spec, bytes) = (Spec::open(path).unwrap(), fs::read(path).unwrap());
        let data = |t: &tare_formats::Tensor| bytes[t.offset as usize..][..t.bytes as usize].to_vec();
        let mut all: Vec<_> = spec.tensors.iter().map(|t| (t.name.clone(), t.shape.clone(), t.kind, data(t))).collect();
        all.sort();
        (all, spec.runnable().unwrap().shape.clone())
    };
    for (model, kind) in
        [("dense", "BF16"), ("moe-tied", "bf16"), ("yarn", "BF16"), ("qwen2", "BF16"), ("llama", "F32")]
    {
        let theirs = fixtures().join(model).join("model.gguf");
        assert!(tensors(&quantized(model, kind)) == tensors(&theirs), "{model}");
    }
}

#[test]
fn each_type_costs_only_its_rounding() {
    let (model, mut last) = ("rare-blocks/model.gguf", 0.0);
    for (kind, most) in [
        ("F32", 1e-5),
        ("F16", 2e-3),
        ("Q8_0", 0.025),
        ("Q6_K", 0.1),
        ("q5_k_m", 0.2),
        ("Q4_0", 0.4),
        ("Q3_K_M", 0.6),
        ("Q2_K", 1.0),
    ] {
        let error = relative_error(&logits(name(&quantized(model, kind)), model), &expected_logits(model));
        assert!(last <= error && error < most, "{kind}: {error}");
        last = error;
    }
    for model in ["fp8", "blocks/model.gguf", "llama/model.gguf"] {
        assert!(worst_error(&logits(name(&quantized(model, "F32")), model), &expected_logits(model)) < 1e-4, "{model}");
    }
}

#[test]
fn llama_3s_rope_becomes_a_tensor() {
    let rope = json!({
        "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 64,
    });
    let model = with_config("llama", "rope_scaling", rope);
    let scaled = logits(name(&model), "llama");
    assert!(worst_error(&scaled, &expected_logits("llama")) > 0.01);
    assert!(worst_error(&logits(name(&quantized(name(&model), "F32")), "llama"), &scaled) < 1e-4);
}

#[test]
fn the_tokenizer_the_template_and_the_defaults_go_with_it() {
    let out = quantized("scripted", "Q8_0");
    let again = quantized(name(&out), "F16");
    let said = |model: &str| {
        let reply = answer(&["run", model, "Hi 1234 é<|im_end|>"]);
        ["text", "reasoning", "tokens", "prompt_tokens", "stop"].map(|key| reply[key].clone())
    };
    for model in [&out, &again] {
        assert_eq!(said(name(model)), said("scripted"));
        let text = Spec::open(model).unwrap().text().unwrap().unwrap();
        assert_eq!((text.sampling.temperature, text.sampling.top_k, text.end_tokens.len()), (Some(0.6), Some(20), 2));
    }
}

#[test]
fn a_refusal_leaves_the_old_file_and_no_other() {
    let (folder, damaged) = (tempfile::tempdir().unwrap(), copy_of("dense"));
    let (out, weights) = (folder.path().join("out.gguf"), damaged.path().join("model.safetensors"));
    fs::write(&out, "old").unwrap();
    let mut bytes = fs::read(&weights).unwrap();
    bytes.last_chunk_mut::<2>().unwrap().fill(0xFF);
    fs::write(weights, bytes).unwrap();
    let awq = with_config("dense", "quantization_config", json!({"quant_method": "awq"}));
    for (model, kind, cause) in [
        (name(&damaged), "Q8_0", "NaN"),
        (name(&awq), "Q8_0", "AWQ"),
        ("moe", "Q8_0", "dense layers"),
        ("moe-step", "Q8_0", "norm_topk_prob"),
        ("dense/config.json", "Q8_0", "weights"),
        ("dense", "IQ2_M", "Q4_K_M"),
    ] {
        refuses(&["quantize", model, name(&out), "--type", kind], &[cause]);
    }
    assert_eq!((fs::read(&out).unwrap(), fs::read_dir(&folder).unwrap().count()), (b"old".to_vec(), 1));
    let own = damaged.path().join("model.gguf");
    refuses(&["quantize", name(&own), name(&own), "--type", "Q8_0"], &["itself"]);
    refuses(&["quantize", "dense", "absent/out.gguf", "--type", "Q8_0"], &["absent/out.gguf"]);
    if cfg!(target_os = "linux") {
        refuses(&["quantize", "dense", "/dev/full", "--type", "Q8_0"], &["/dev/full", "space"]);
    }
}

#[test]
fn biases_are_written_and_a_window_that_llama_cpp_would_ignore_is_refused() {
    let error = worst_error(&logits(name(&quantized("biases", "F32")), "biases"), &expected_logits("biases"));
    assert!(error < 1e-4, "{error}");
    let out = crate::file("");
    crate::refuses(&["quantize", "mistral", name(&out), "--type", "f16"], &["llama.cpp", "sliding window"]);
}
