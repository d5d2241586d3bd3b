//! The hybrids' files. No real weights will show a wrong transform, so each tensor is held against the converter's.

use std::fs::File;

use serde_json::{Value, json};
use tare_engine::{Kernel, Spec};
use tare_formats::{Conversion, Mix, Weights};
use tare_models::Weight;
use tare_tests::{copy_of, edit_json, expected_logits, tokens, tolerance, worst_error};
use tempfile::NamedTempFile;

use crate::{all_logits, load, options, spec};

const CHECKPOINTS: [&str; 4] = ["hybrid", "hybrid-moe", "next", "flash-next"];

pub fn converted(model: &str, mix: &str) -> NamedTempFile {
    let file = NamedTempFile::with_suffix(".gguf").unwrap();
    let conversion = Conversion::new(&spec(model), mix.parse::<Mix>().unwrap(), None).unwrap();
    conversion.write(&mut File::create(&file).unwrap(), "out").unwrap();
    assert_eq!(file.path().metadata().unwrap().len(), conversion.bytes());
    file
}

pub fn values(weights: &Weights, weight: &Weight) -> Vec<f32> {
    let mut values = vec![0.0; weight.values() as usize];
    for (index, row) in values.chunks_exact_mut(weight.columns()).enumerate() {
        weights.stored(weight, index / weight.rows()).unwrap().decode_row(index % weight.rows(), row);
    }
    values
}

#[test]
fn every_tensor_that_quantize_writes_is_the_converters() {
    for model in CHECKPOINTS {
        let file = converted(model, "F32");
        let specs = [Spec::open(file.path()).unwrap(), spec(&format!("{model}/model.gguf"))];
        let [ours, theirs] = specs.each_ref().map(|spec| spec.runnable().unwrap());
        assert_eq!((&specs[0].architecture, &ours.shape), (&specs[1].architecture, &theirs.shape));
        let weights = specs.each_ref().map(|spec| Weights::map(spec).unwrap());
        for weight in &theirs.weights {
            let [found, expected] = weights.each_ref().map(|weights| values(weights, weight));
            // Two libraries' exponentials may differ in the last bit.
            let most = if weight.name.ends_with("ssm_a") { 2e-8 } else { 0.0 };
            assert!(worst_error(&found, &expected) <= most, "{model}: {}", weight.name);
        }
    }
}

#[test]
fn the_converters_files_have_each_form_that_is_read() {
    for (model, tensors) in [
        ("hybrid", &["0.attn_qkv_gate", "0.ssm_beta_alpha", "3.attn_q", "4.nextn.eh_proj"][..]),
        ("hybrid-moe", &["0.attn_gate", "0.ssm_beta", "1.attn_qkv", "1.ffn_gate_up_exps"]),
        ("next", &["0.attn_qkv", "0.ssm_ba", "0.ffn_gate_exps"]),
        ("next-whole", &["0.ssm_in"]),
    ] {
        let spec = spec(&format!("{model}/model.gguf"));
        tensors
            .iter()
            .for_each(|name| assert!(spec.tensor(&format!("blk.{name}.weight")).is_some(), "{model}: {name}"));
    }
}

#[test]
fn a_gguf_can_be_written_again() {
    for model in [
        "hybrid/model.gguf",
        "hybrid-moe/model.gguf",
        "next-whole/model.gguf",
        "flash-next/model.gguf",
        "gpt-oss/model.gguf",
    ] {
        let file = converted(model, "F32");
        let mut engine = load(file.path().to_str().unwrap(), &options(Kernel::Reference, "f32", 64));
        tolerance::F32.assert(&all_logits(&mut engine, &tokens(model)), &expected_logits(model), model);
    }
}

#[test]
fn a_checkpoint_predicts_the_types_and_sizes_of_its_gguf() {
    for model in CHECKPOINTS {
        let table = |spec: &Spec| {
            let resident = spec.tensors.iter().filter(|tensor| tensor.role.is_resident());
            Vec::from_iter(resident.map(|tensor| (tensor.name.clone(), tensor.kind, tensor.bytes)))
        };
        let file = converted(model, "Q4_K_M");
        let predicted = spec(model).with_mix("Q4_K_M".parse().unwrap()).unwrap();
        assert_eq!(table(&Spec::open(file.path()).unwrap()), table(&predicted), "{model}");
        // llama.cpp's convolution takes nothing else.
        assert_eq!(predicted.tensor("blk.0.ssm_conv1d.weight").unwrap().kind.to_string(), "F32");
    }
}

#[test]
fn a_config_that_asks_for_other_arithmetic_is_refused_by_its_key() {
    let cases: [(&str, Value, &str); 6] = [
        ("attn_output_gate", json!(false), "attn_output_gate"),
        ("output_gate_type", json!("sigmoid"), "output_gate_type"),
        ("partial_rotary_factor", json!(0.1), "3 of a head's 32 channels"),
        ("partial_rotary_factor", json!(2), "64 of a head's 32 channels"),
        ("linear_num_key_heads", json!(4), "6 value heads cannot be shared among 4"),
        ("linear_conv_kernel_dim", json!(3), "conv1d.weight` is [160, 1, 4], but the model needs [160, 3]"),
    ];
    for (key, value, words) in cases {
        let copy = copy_of("hybrid");
        edit_json(&copy.path().join("config.json"), |config| config["text_config"][key] = value);
        let refusal = Spec::open(&copy).unwrap().check_runs().unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
    }
}
