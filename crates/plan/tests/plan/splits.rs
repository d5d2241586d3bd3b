use serde_json::json;
use tare_plan::{Budget, Offload, Plan, Settings, Split};

use crate::from_config;

const GB: u64 = 1_000_000_000;

/// In BF16: Qwen3-30B-A3B's shape, which is 61 GB, or the same with dense feed-forwards, which is 7 GB.
fn chosen(model_type: &str, gpu_memory_bytes: u64, memory_bytes: u64) -> Option<(Split, u64)> {
    let config = json!({
        "model_type": model_type, "hidden_size": 2048, "num_hidden_layers": 48, "vocab_size": 151_936,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 6144,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "rope_theta": 1e6,
        "torch_dtype": "bfloat16",
    });
    let plan = Plan::new(&from_config(&config), &Settings { gpu: Some(Offload::default()), ..Settings::default() });
    let fastest = Budget { plans: vec![plan.unwrap()], memory_bytes, gpu_memory_bytes }.fastest_split()?;
    assert!(fastest.fits());
    Some((fastest.plans[0].split(), fastest.gpu_bytes()))
}

#[test]
fn an_moe_keeps_all_its_attention_on_the_gpu_and_fills_the_rest_with_experts() {
    // 128 experts of three matrices, with their router.
    const LAYER_BYTES: u64 = 2 * 128 * (3 * 2048 * 768 + 2048);
    let (split, gpu_bytes) = chosen("qwen3_moe", 24 * GB, 128 * GB).unwrap();
    assert_eq!(split.offload, Some(Offload { layers: None, cpu_moe: true }));
    assert!(split.cpu_moe_layers.is_some() && gpu_bytes + LAYER_BYTES * 65 / 64 > 24 * GB, "{split:?}, {gpu_bytes}");
}

#[test]
fn a_smaller_gpu_takes_fewer_layers_and_then_none() {
    for (model_type, cpu_moe) in [("qwen3", false), ("qwen3_moe", true)] {
        let offload = chosen(model_type, 4 * GB, 128 * GB).unwrap().0.offload.unwrap();
        assert!(offload.cpu_moe == cpu_moe && offload.layers.is_some_and(|layers| layers < 48), "{offload:?}");
        assert_eq!(chosen(model_type, GB, 128 * GB).unwrap().0.offload, None);
    }
}

#[test]
fn nothing_is_chosen_where_all_fits_the_gpu_or_nothing_fits_at_all() {
    assert_eq!(chosen("qwen3_moe", 80 * GB, 128 * GB), None);
    assert_eq!(chosen("qwen3_moe", 24 * GB, 16 * GB), None);
}
