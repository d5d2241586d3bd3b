use serde_json::json;
use tare_plan::{CpuExperts, Limits, Note, Plan, Settings, Split, choose};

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
    let plan = Plan::new(&from_config(&config), &Settings { gpu: Some(Split::default()), ..Settings::default() });
    let choice = choose(vec![plan.unwrap()], Limits::bound(memory_bytes).with_gpu(gpu_memory_bytes)).unwrap();
    let [Note::Split(split)] = choice.notes[..] else { return None };
    assert!(choice.budget.fits() && choice.budget.plans[0].split() == split);
    Some((split, choice.budget.gpu_bytes()))
}

#[test]
fn an_moe_keeps_all_its_attention_on_the_gpu_and_fills_the_rest_with_experts() {
    // 128 experts of three matrices, with their router.
    const LAYER_BYTES: u64 = 2 * 128 * (3 * 2048 * 768 + 2048);
    let (split, gpu_bytes) = chosen("qwen3_moe", 24 * GB, 128 * GB).unwrap();
    assert!(
        matches!(split, Split { gpu_layers: None, cpu_experts: CpuExperts::FirstLayers(_) })
            && gpu_bytes + LAYER_BYTES * 65 / 64 > 24 * GB,
        "{split:?}, {gpu_bytes}"
    );
}

#[test]
fn a_smaller_gpu_takes_fewer_layers_and_then_none() {
    for (model_type, experts) in [("qwen3", CpuExperts::None), ("qwen3_moe", CpuExperts::All)] {
        let split = chosen(model_type, 4 * GB, 128 * GB).unwrap().0;
        assert!(split.cpu_experts == experts && split.gpu_layers.is_some_and(|layers| layers < 48), "{split:?}");
        assert_eq!(chosen(model_type, GB, 128 * GB).unwrap().0, Split::CPU_ONLY);
    }
}

#[test]
fn nothing_is_chosen_where_all_fits_the_gpu_or_nothing_fits_at_all() {
    assert_eq!(chosen("qwen3_moe", 80 * GB, 128 * GB), None);
    assert_eq!(chosen("qwen3_moe", 24 * GB, 16 * GB), None);
}
