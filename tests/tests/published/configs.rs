//! Figures from model cards, published files and transformers, computed from the published configs.

use std::io::Write;

use serde_json::{Map, Value, json};
use tare_formats::{Role, Spec, TensorType};
use tare_plan::CacheType::{F16, Q4_0, Q8_0};
use tare_plan::{Audit, Budget, CacheFormula, CacheType, Parameters, Plan, Settings};
use tare_quant::BlockType;

use crate::data;

fn config(name: &str) -> Spec {
    Spec::open(data(&format!("configs/{name}.json"))).unwrap()
}

fn cache(spec: &Spec, kind: CacheType) -> CacheFormula {
    CacheFormula::new(&spec.description().unwrap().states[..], kind, kind)
}

fn per_token(spec: &Spec, kind: CacheType) -> u64 {
    cache(spec, kind).per_token().unwrap().total()
}

fn as_mix(spec: &Spec, mix: &str) -> Spec {
    spec.with_mix(mix.parse().unwrap()).unwrap()
}

pub fn totals_equal_transformers() {
    let totals = [
        ("DeepSeek-V3", 671_026_404_352),
        ("Gemma-3-27B-it", 27_432_406_640),
        ("Llama-3.1-8B", 8_030_261_248),
        ("Llama-3.2-1B-Instruct", 1_235_814_400),
        ("Mistral-7B-v0.1", 7_241_732_096),
        ("Qwen2.5-0.5B", 494_032_768),
        ("Qwen2.5-7B-Instruct", 7_615_616_512),
        ("Qwen3-1.7B", 1_720_574_976),
        ("Qwen3-30B-A3B-FP8", 30_532_122_624),
        ("Qwen3-32B-FP8", 32_762_123_264),
        ("Qwen3-4B", 4_022_468_096),
        ("Qwen3-Next-80B-A3B", 79_674_391_296),
        ("Qwen3.5-27B", 27_356_728_560),
        ("Qwen3.5-35B-A3B", 35_107_181_936),
        ("Qwen3.8-Flash-Next", 177_392_830_576),
        ("gpt-oss-20b", 20_914_757_184),
    ];
    for (name, total) in totals {
        assert_eq!(Parameters::count(&config(name)).total, total, "{name}");
    }
}

pub fn qwen3_counts_by_part_and_under_both_conventions() {
    let [small, dense, sparse, oss] =
        [config("Qwen3-0.6B"), config("Qwen3-8B"), config("Qwen3-30B-A3B"), config("gpt-oss-20b")]
            .map(|s| Parameters::count(&s));
    assert_eq!((small.total, small.non_embedding, small.active), (596_049_920, 440_467_456, 596_049_920));
    assert_eq!((dense.total, dense.non_embedding, dense.active), (8_190_735_360, 6_946_075_648, 8_190_735_360));
    assert_eq!((sparse.total, sparse.non_embedding, sparse.active), (30_532_122_624, 29_909_792_768, 3_353_032_704));
    assert_eq!((oss.active_without_embedding, oss.by_part[&Role::Head]), (3_608_307_264, 579_133_440));

    let parts =
        [Role::Embedding, Role::Attention, Role::FeedForward, Role::Norms, Role::Head].map(|role| dense.by_part[&role]);
    assert_eq!(parts, [622_329_856, 36 * 41_943_296, 36 * 150_994_944, 36 * 8192 + 4096, 622_329_856]);
    let [attention, router, experts] =
        [Role::Attention, Role::Router, Role::Experts].map(|role| sparse.by_part[&role] / 48);
    assert_eq!((attention, experts / 128, router + experts), (18_874_624, 4_718_592, 604_241_920));
    assert_eq!(router + experts - (sparse.total - sparse.active) / 48, 38_010_880);
}

pub fn cache_bytes_a_token() {
    let bytes = [
        ("Qwen3-0.6B", 114_688),
        ("Qwen3-1.7B", 114_688),
        ("Qwen3-8B", 147_456),
        ("Qwen3-30B-A3B", 98_304),
        ("gpt-oss-20b", 49_152),
        ("Qwen2.5-7B-Instruct", 57_344),
        ("Qwen2.5-0.5B", 12_288),
        ("DeepSeek-V3", 61 * (512 + 64) * 2),
        ("Qwen3-Next-80B-A3B", 12 * 2 * 2 * 256 * 2),
        ("Qwen3.5-27B", 16 * 2 * 4 * 256 * 2),
        ("Qwen3.8-Flash-Next", 12 * (2 * 2 * 256 + 128 / 4) * 2),
    ];
    for (name, bytes) in bytes {
        assert_eq!(per_token(&config(name), F16), bytes, "{name}");
    }
    assert_eq!(per_token(&config("Qwen3-0.6B"), Q8_0), 60_928);
    assert_eq!(per_token(&config("Qwen3-0.6B"), Q4_0), 32_256);
    assert_eq!(cache(&config("Qwen3-0.6B"), F16).bytes(12), Ok(1_376_256));
    let eight_bits = cache(&config("Qwen3-8B"), Q8_0).per_token().unwrap();
    assert_eq!((eight_bits.payload, eight_bits.total()), (73_728, 78_336));
    for (tokens, gigabytes) in [(4096, "0.60"), (32_768, "4.83"), (131_072, "19.33")] {
        assert_eq!(format!("{:.2}", cache(&config("Qwen3-8B"), F16).bytes(tokens).unwrap() as f64 / 1e9), gigabytes);
    }
}

pub fn windows_and_states_stop_growing() {
    let oss = config("gpt-oss-20b");
    assert_eq!(cache(&oss, F16).per_token_past_windows().unwrap().total(), 49_152 / 2);
    assert_eq!(oss.window_tokens(), Some(131_072));
    assert_eq!(cache(&config("Mistral-7B-v0.1"), F16).bytes(32_768), Ok(4096 * 131_072));
    assert_eq!(cache(&config("Gemma-3-27B-it"), F16).bytes(8192), Ok(8192 * (10 * 8192 + 52 * 1024)));
    assert_eq!(cache(&config("Qwen3-Next-80B-A3B"), F16).state_bytes(), Ok(36 * 4 * (32 * 128 * 128 + 3 * 8192)));
}

pub fn a_config_predicts_the_published_ggufs() {
    let small = Audit::of(&as_mix(&config("Qwen3-0.6B"), "Q4_K_M"));
    let values =
        [BlockType::Q4_K, BlockType::Q6_K, BlockType::F32].map(|kind| small.by_type[&TensorType::Block(kind)].values);
    assert_eq!((small.all.tensors, values), (310, [381_681_664, 214_302_720, 65_536]));
    let files = [
        ("Qwen3-0.6B", "Q4_K_M", 396_705_472u64),
        ("Qwen3-8B", "BF16", 16_388_044_384),
        ("Qwen3-8B", "Q8_0", 8_709_519_168),
        ("Qwen3-8B", "Q4_K_M", 5_027_784_512),
        ("Qwen2.5-7B-Instruct", "Q4_K_M", 4_683_073_952),
        ("Qwen2.5-0.5B", "Q4_K_M", 397_807_936),
    ];
    for (name, mix, file_bytes) in files {
        let header_bytes = file_bytes - Audit::of(&as_mix(&config(name), mix)).all.bytes;
        assert!((5_900_000..6_000_000).contains(&header_bytes), "{name} {mix}: {header_bytes}");
    }
    for (name, tensors, bits) in [("Qwen2.5-7B-Instruct", 339, "4.9132"), ("Qwen2.5-0.5B", 290, "6.3455")] {
        let audit = Audit::of(&as_mix(&config(name), "Q4_K_M"));
        assert_eq!((audit.all.tensors, &*format!("{:.4}", audit.bits_per_weight.unwrap())), (tensors, bits));
    }
    let sparse = Plan::new(&as_mix(&config("Qwen3-30B-A3B"), "Q4_K_M"), &Settings::default()).unwrap();
    assert_eq!((sparse.weights_bytes() as f64 / 1e8).round(), 186.0);
    assert!(sparse.read_bytes_per_token().abs_diff(2_000_000_000) < 100_000_000);
}

/// The published index lists the tensors. Qwen3-0.6B has the same names as 1.7B, tied head included.
pub fn the_small_checkpoint_stores_its_tied_head_twice() {
    let (config, index) = (config("Qwen3-0.6B"), data("indexes/Qwen3-1.7B.model.safetensors.index.json"));
    let index: Value = serde_json::from_slice(&std::fs::read(index).unwrap()).unwrap();
    let (mut header, mut end) = (Map::new(), 0);
    for name in index["weight_map"].as_object().unwrap().keys() {
        let shape: &[u64] = match name.rsplit('.').nth(1).unwrap() {
            "lm_head" | "embed_tokens" => &[151_936, 1024],
            "q_proj" => &[2048, 1024],
            "o_proj" => &[1024, 2048],
            "k_proj" | "v_proj" => &[1024, 1024],
            "gate_proj" | "up_proj" => &[3072, 1024],
            "down_proj" => &[1024, 3072],
            "q_norm" | "k_norm" => &[128],
            _ => &[1024],
        };
        let offsets = [end, end + 2 * shape.iter().product::<u64>()];
        header.insert(name.clone(), json!({ "dtype": "BF16", "shape": shape, "data_offsets": offsets }));
        end = offsets[1];
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(&config.origin, folder.path().join("config.json")).unwrap();
    let mut file = std::fs::File::create(folder.path().join("model.safetensors")).unwrap();
    file.write_all(&35_552u64.to_le_bytes()).unwrap();
    write!(file, "{:35552}", Value::Object(header).to_string()).unwrap();
    file.set_len(1_503_300_328).unwrap();

    let spec = Spec::open(&folder).unwrap();
    let (count, audit) = (Parameters::count(&spec), Audit::of(&spec));
    assert_eq!((audit.all.tensors, count.stored, count.total, audit.adds_up()), (311, 751_632_384, 596_049_920, true));
    assert!(spec.runnable().unwrap().shape.tied);
    assert_eq!(Plan::new(&spec, &Settings::default()).unwrap().weights_bytes(), 2 * 596_049_920);
}

pub fn two_models_in_eight_gigabytes() {
    let specs = [config("Qwen2.5-7B-Instruct"), config("Qwen2.5-0.5B")];
    let plans = specs.iter().map(|spec| Plan::new(&as_mix(spec, "Q4_K_M"), &Settings::default()).unwrap()).collect();
    let budget = Budget::new(plans, 8_000_000_000);
    assert_eq!(budget.plans[0].sequence_bytes(), 234_881_024);
    // Ollama's figures: 5,849,880,832 bytes and nine more conversations; over the budget at 32,768 tokens.
    assert!(budget.total_bytes() < 5_849_880_832 && budget.spare_slots() >= 9);
    let long = budget.at_context(32_768).unwrap();
    assert!(long.fits());
    let residue = |plan: &Plan| plan.total_bytes() - plan.weights_bytes() - plan.kv_bytes();
    assert_eq!(residue(&long.plans[1]), residue(&budget.plans[1]));
}

/// The bits are each format's own, scales included. The embedding, the head and the norms stay in 16.
pub fn a_packing_is_sized_or_called_unknown() {
    let plan = |packing: Value| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("config.json");
        std::fs::write(&path, std::fs::read(data("configs/Qwen3-8B.json")).unwrap()).unwrap();
        tare_tests::edit_json(&path, |config| config["quantization_config"] = packing);
        Plan::new(&Spec::open(path).unwrap(), &Settings::default())
    };
    let compressed = |format: &str, weights: Value, ignore: Value| {
        let groups = json!({"group_0": {"targets": ["Linear"], "weights": weights}});
        json!({"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": ignore})
    };
    let int4 = json!({"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "symmetric": true});
    let nf4 = json!({"quant_method": "bitsandbytes", "load_in_4bit": true, "bnb_4bit_use_double_quant": true});
    let (attention, feed_forward) = (36.0 * 41_943_040.0, 36.0 * 150_994_944.0);
    for (packing, attention_bits, feed_forward_bits) in [
        (nf4, 4.127, 4.127),
        (json!({"_load_in_4bit": true, "quant_method": "bitsandbytes"}), 4.5, 4.5),
        (json!({"load_in_8bit": true, "llm_int8_skip_modules": ["lm_head", "self_attn"]}), 16.0, 8.006),
        (json!({"quant_method": "awq", "bits": 4, "group_size": 128}), 4.156, 4.156),
        (compressed("pack-quantized", int4.clone(), json!(["lm_head"])), 4.125, 4.125),
        (compressed("pack-quantized", int4, json!(["re:.*mlp.*_proj$"])), 4.125, 16.0),
        (compressed("float-quantized", json!({"num_bits": 8, "type": "float"}), json!([])), 8.004, 8.003),
        (
            compressed("nvfp4-pack-quantized", json!({"num_bits": 4, "type": "float", "group_size": 16}), json!([])),
            4.5,
            4.5,
        ),
    ] {
        let expected = 2.0 * (2.0 * 622_329_856.0 + 308_224.0)
            + (attention * attention_bits + feed_forward * feed_forward_bits) / 8.0;
        let found = plan(packing.clone()).unwrap().weights_bytes() as f64;
        assert!((found - expected).abs() < 1e6, "{packing}: {found}, not {expected}");
    }
    for packing in [
        json!({"quant_method": "hqq", "quant_config": {}}),
        json!({"quant_method": "aqlm", "bits": 2}),
        json!({"quant_method": "compressed-tensors"}),
        json!({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp.*": {"bits": 8}}}),
    ] {
        assert!(plan(packing.clone()).unwrap_err().to_string().contains("is unknown"), "{packing}");
    }
}

/// A layer holds 4 × (Hv d² + 3 (2 Hk + Hv) d) bytes, for Hk = 16 key heads, Hv value heads and d = 128.
pub fn the_hybrids_run_and_have_the_state_that_their_sizes_give() {
    for (name, state_bytes, token_bytes) in [
        ("Qwen3.5-0.8B", 20_201_472, 12_288),
        ("Qwen3.5-27B", 156_893_184, 65_536),
        ("Qwen3.8-27B", 156_893_184, 65_536),
        ("Qwen3.5-35B-A3B", 65_863_680, 20_480),
        ("Qwen3.6-35B-A3B", 65_863_680, 20_480),
        ("Qwen3.5-122B-A10B", 156_303_360, 24_576),
        ("Qwen3-Next-80B-A3B", 79_036_416, 24_576),
    ] {
        let spec = config(name);
        spec.check_runs().unwrap();
        let plan = Plan::new(&spec, &Settings::default()).unwrap();
        assert_eq!(
            (plan.state_bytes(), plan.sequence_bytes()),
            (state_bytes, state_bytes + 4096 * token_bytes),
            "{name}"
        );
    }
}
