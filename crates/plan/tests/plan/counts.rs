use serde_json::{Value, json};
use tare_formats::{Role, Spec};
use tare_plan::{Basis, CacheType, Parameters, Plan, Settings};
use tare_tests::fixtures;
use tare_tests::gguf::Gguf;

use crate::{cache, from_config, per_token};

fn cases() -> Vec<Value> {
    serde_json::from_slice(&std::fs::read(fixtures().join("counts.json")).unwrap()).unwrap()
}

fn config_of(model_type: &str) -> Value {
    cases().into_iter().map(|mut case| case["config"].take()).find(|config| config["model_type"] == model_type).unwrap()
}

#[test]
fn every_family_counts_as_in_transformers_with_or_without_a_quantisation_section() {
    for mut case in cases() {
        for section in [Value::Null, json!({ "quant_method": "awq", "bits": 4, "group_size": 32 })] {
            case["config"]["quantization_config"] = section;
            let count = Parameters::count(&from_config(&case["config"]));
            let experts = count.by_part.get(&Role::Experts).copied().unwrap_or(0);
            assert_eq!(
                (json!(count.total), json!(experts)),
                (case["total"].clone(), case["experts"].clone()),
                "{case}"
            );
            // Every config with experts takes three a token.
            let all = if case["config"]["model_type"] == "deepseek_v3" { 16 } else { 10 };
            let [vision, table] =
                [Role::Vision, Role::Lookup].map(|role| count.by_part.get(&role).copied().unwrap_or(0));
            assert_eq!(count.active, count.total - vision - table - experts / all * (all - 3));
        }
    }
}

#[test]
fn a_gguf_a_checkpoint_and_a_config_count_alike() {
    for model in ["dense", "moe-tied", "qwen2", "llama"] {
        let [gguf, checkpoint, config] = ["model.gguf", "", "config.json"]
            .map(|file| Parameters::count(&Spec::open(fixtures().join(model).join(file)).unwrap()));
        assert_eq!((&gguf, &config), (&checkpoint, &checkpoint), "{model}");
    }
}

#[test]
fn the_key_length_is_not_derived_when_it_is_given() {
    let folder = tempfile::tempdir().unwrap();
    let gguf = (Gguf::model("qwen3moe", 48).number("qwen3moe.embedding_length", 2048))
        .number("qwen3moe.attention.head_count", 32)
        .number("qwen3moe.attention.head_count_kv", 4)
        .number("qwen3moe.attention.key_length", 128);
    assert_eq!(per_token(&Spec::open(gguf.write(&folder, "m")).unwrap(), CacheType::F16), 98_304);
    let derived = gguf.without("qwen3moe.attention.key_length");
    assert_eq!(per_token(&Spec::open(derived.write(&folder, "m")).unwrap(), CacheType::F16), 49_152);
}

#[test]
fn a_window_discounts_only_the_layers_that_use_it() {
    // Eight layers, each with keys and values for two heads of 16 at two bytes: 128 a token.
    let mut config = config_of("qwen2");
    (config["sliding_window"], config["max_window_layers"]) = (json!(100), json!(6));
    for (slides, bytes) in [(false, 8 * 128 * 1000), (true, 128 * (6 * 1000 + 2 * 100))] {
        config["use_sliding_window"] = slides.into();
        assert_eq!(cache(&from_config(&config), CacheType::F16).bytes(1000), Ok(bytes));
    }
}

#[test]
fn gguf_metadata_gives_each_familys_cache_rule() {
    let folder = tempfile::tempdir().unwrap();
    let bytes = |architecture: &str, keys: &[(&str, u32)]| {
        let with = |gguf: Gguf, (key, value): &(&str, u32)| gguf.number(&format!("{architecture}.{key}"), *value);
        let spec = Spec::open(keys.iter().fold(Gguf::model(architecture, 12), with).write(&folder, "m")).unwrap();
        cache(&spec, CacheType::F16).bytes(1000).unwrap()
    };
    // A layer of attention takes 256 bytes a token.
    let window = [("attention.sliding_window", 100)];
    assert_eq!(bytes("gemma3", &window), 256 * (2 * 1000 + 10 * 100));
    assert_eq!(bytes("gpt-oss", &window), 256 * (6 * 1000 + 6 * 100));
    assert_eq!(bytes("novel", &window), 256 * 12 * 1000);
    assert_eq!(
        bytes("deepseek2", &[("attention.kv_lora_rank", 512), ("rope.dimension_count", 64)]),
        12 * 576 * 2 * 1000
    );
    let linear = [
        ("ssm.time_step_rank", 4),
        ("ssm.group_count", 2),
        ("ssm.state_size", 16),
        ("ssm.inner_size", 96),
        ("ssm.conv_kernel", 4),
    ];
    assert_eq!(bytes("qwen3next", &linear), 256 * 3 * 1000 + 9 * 4 * (4 * 16 * 24 + 3 * (2 * 32 + 96)));
    assert_eq!(bytes("bert", &[]), 0);
}

#[test]
fn an_unknown_architecture_gets_its_tensors_and_an_estimate() {
    let folder = tempfile::tempdir().unwrap();
    let gguf =
        Gguf::model("novel", 1).floats("token_embd.weight", &[100, 64]).floats("blk.0.ffn_up_exps.weight", &[4, 8, 64]);
    let spec = Spec::open(gguf.write(&folder, "m")).unwrap();
    let count = Parameters::count(&spec);
    assert_eq!((count.total, count.non_embedding, count.active_is_known), (6400 + 2048, 2048, false));
    let plan = Plan::new(&spec, &Settings::default()).unwrap();
    assert_eq!(
        (plan.weights_basis, plan.kv_basis, plan.scratch_basis),
        (Basis::Read, Basis::Estimated, Basis::Estimated)
    );

    let bare = Spec::open(gguf.without("novel.attention.head_count").write(&folder, "m")).unwrap();
    assert!(Plan::new(&bare, &Settings::default()).unwrap_err().to_string().contains("novel.attention.head_count"));
}
