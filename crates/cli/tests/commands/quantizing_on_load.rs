//! `--quant` on a command that runs a model.

use serde_json::json;
use tare_tests::copy_of;

use crate::quantize::quantized;
use crate::{command, file, finish, json, name, refuses, succeeds};

fn logits(model: &str, fixture: &str, flags: &[&str]) -> Vec<u8> {
    let (out, tokens) = (file(""), format!("{}/tokens.txt", fixture.trim_end_matches("/model.gguf")));
    succeeds(&[&["logits", model, "--tokens", &tokens, "--out", name(&out), "--device", "cpu"], flags].concat());
    std::fs::read(&out).unwrap()
}

#[test]
fn the_logits_have_the_bits_of_the_file_that_quantize_writes() {
    for (model, kind) in [
        ("dense", "Q4_0"),
        ("llama", "F16"),
        ("biases", "F16"),
        ("qwen2", "Q8_0"),
        ("yarn", "Q8_0"),
        ("hybrid", "Q8_0"),
        ("moe-tied", "IQ4_NL"),
        ("fp8", "Q8_0"),
        ("hybrid-moe", "Q4_K_M"),
        ("next", "Q8_0"),
        ("flash-next", "Q8_0"),
        ("gpt-oss", "MXFP4_MOE"),
        ("gpt-oss-bf16", "Q8_0"),
        ("blocks/model.gguf", "Q2_K"),
        ("rare-blocks/model.gguf", "IQ4_XS"),
    ] {
        let written = logits(name(&quantized(model, kind)), model, &[]);
        assert!(written != logits(model, model, &[]), "{model}");
        for pack in ["on", "off"] {
            assert!(
                logits(model, model, &["--quant", kind, "--pack", pack]) == written,
                "{model} as {kind}, pack {pack}"
            );
        }
    }
}

#[test]
fn a_model_that_no_gguf_describes_is_quantised_all_the_same() {
    let values = |bytes: Vec<u8>| Vec::from_iter(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
    for model in ["moe", "mistral", "qwen4-moe"] {
        let [whole, widened] = [&[][..], &["--quant", "F32"]]
            .map(|flags| values(logits(model, model, &[flags, &["--kernel", "reference"]].concat())));
        assert!(tare_tests::worst_error(&widened, &whole) < 1e-4, "{model}");
    }
}

#[test]
fn it_answers_with_the_sources_tokenizer_and_keeps_its_prefixes_apart() {
    let folder = tempfile::tempdir().unwrap();
    let prompt = "7".repeat(300);
    let run = |flags: &[&str]| json(&[&["run", "scripted", &prompt, "--cache-dir", name(&folder)], flags].concat());
    let [whole, small, again] = [&[][..], &["--quant", "q8_0"], &["--quant", "Q8_0"]].map(run);
    assert_eq!((&small["text"], &small["quant"]), (&whole["text"], &"Q8_0".into()));
    assert!(small["cached_tokens"] == 0 && again["cached_tokens"].as_u64() > Some(0), "{small} {again}");
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "the peak is exact only on Linux")]
fn the_peak_is_the_smaller_models_and_advice_leads_there() {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 2, "rope_theta": 1e6,
        "num_attention_heads": 1, "head_dim": 128, "vocab_size": 8192, "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
    });
    tare_tests::write_zero_checkpoint(folder.path(), &config);
    let bench = ["bench", name(&folder), "-p", "4", "-n", "1", "-r", "1", "-t", "2", "--device", "cpu"];
    let whole = json(&bench)[0]["planned_bytes"].as_u64().unwrap();
    let memory = (whole - 50_000_000).to_string();
    let refused = finish(command(&bench).args(["--memory", &memory]));
    assert!(refused.status == Some(1) && refused.stderr.contains("smaller weights: --quant Q8_0"), "{refused:?}");
    for pack in ["on", "off"] {
        let row = json(&[&bench[..], &["--memory", &memory, "--quant", "Q8_0", "--pack", pack]].concat())[0].take();
        assert!(row["peak_rss_bytes"].as_u64() <= row["planned_bytes"].as_u64(), "{row}");
    }
}

#[test]
fn what_cannot_be_done_is_refused_by_its_cause() {
    let damaged = copy_of("dense");
    let weights = damaged.path().join("model.safetensors");
    let mut bytes = std::fs::read(&weights).unwrap();
    bytes.last_chunk_mut::<2>().unwrap().fill(0xFF);
    std::fs::write(weights, bytes).unwrap();
    refuses(&["run", name(&damaged), "Hi", "--quant", "Q8_0"], &["NaN"]);
    refuses(&["run", "dense", "Hi", "--quant", "IQ1_S"], &["not written", "Q4_K_M"]);
    refuses(&["run", "dense/config.json", "Hi", "--quant", "Q8_0"], &["no weights"]);
    refuses(&["run", "moe", "Hi", "--quant", "Q8_0", "--stream-experts"], &["write a GGUF first"]);
    let again = succeeds(&["kv", tare_tests::BLOCKS_MODEL, "7", "--quant", "Q3_K_M"]);
    assert!(again.stderr.contains("already quantised"), "{again:?}");
}
