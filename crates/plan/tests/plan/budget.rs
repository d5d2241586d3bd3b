use serde_json::json;
use tare_plan::{Budget, CacheType, Plan, Settings};

use crate::from_config;

/// A model with 32,768 bytes of cache a token at f16.
fn plan(settings: Settings) -> Plan {
    let config = json!({
        "model_type": "qwen3", "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 16, "rope_theta": 1e6,
        "num_attention_heads": 4, "head_dim": 128, "vocab_size": 5000, "max_position_embeddings": 40960,
    });
    Plan::new(&from_config(&config), &settings).unwrap()
}

fn budget(settings: Settings, room_bytes: i64) -> Budget {
    let plan = plan(settings);
    let memory_bytes = plan.total_bytes().strict_add_signed(room_bytes);
    Budget::new(vec![plan], memory_bytes)
}

#[test]
fn the_largest_context_is_exact_and_stops_at_the_window() {
    for (room, context) in [(0, 4096), (-1, 4095), (32_767, 4096), (32_768, 4097), (1 << 40, 40_960)] {
        let budget = budget(Settings::default(), room);
        assert_eq!((budget.fits(), budget.max_context()), (room >= 0, context));
    }
    assert_eq!(budget(Settings::default(), 60_000 * 32_768).memory_context(), 64_096);
    assert_eq!(Budget::new(vec![plan(Settings::default())], 1).max_context(), 0);
}

#[test]
fn spare_slots_fit_and_one_more_does_not() {
    for room in [0, 4096 * 32_768 - 1, 3 * 4096 * 32_768, 20 * 4096 * 32_768] {
        let budget = budget(Settings::default(), room);
        let fits = |more: usize| budget.with(|settings| settings.slots += more).unwrap().fits();
        assert!(fits(budget.spare_slots()) && !fits(budget.spare_slots() + 1), "{room}");
    }
}

#[test]
fn advice_is_the_nearest_that_fits() {
    let advice = |settings, room| {
        let budget = budget(settings, room);
        assert!(budget.remedies().iter().all(|advice| advice.total_bytes <= budget.limits.host_bytes));
        budget
            .remedies()
            .iter()
            .map(|advice| (advice.context_tokens, advice.cache_type, advice.slots))
            .collect::<Vec<_>>()
    };
    assert_eq!(advice(Settings::default(), 0), []);
    assert_eq!(
        advice(Settings { slots: 2, ..Settings::default() }, -1),
        [(Some(4095), None, None), (None, Some(CacheType::T8), None), (None, None, Some(1))]
    );
    let tight = advice(Settings::default(), -3996 * 32_768);
    assert!(
        matches!(tight[..], [(Some(short), None, None), (Some(longer), Some(_), None)] if longer > short),
        "{tight:?}"
    );
    assert_eq!(advice(Settings::default(), -6000 * 32_768), []);
}

#[test]
fn the_ladder_holds_the_context_asked_for_and_the_window() {
    let ladder = budget(Settings { context_tokens: 3000, ..Settings::default() }, 0).ladder();
    let rungs: Vec<_> = ladder.iter().map(|rung| (rung.plans[0].settings.context_tokens, rung.fits())).collect();
    assert_eq!(rungs[..4], [(1024, true), (2048, true), (3000, true), (4096, false)]);
    assert_eq!(rungs.last(), Some(&(40_960, false)));
}

#[test]
fn an_embedding_model_adds_weights_and_no_cache() {
    let encoder = from_config(&json!({
        "model_type": "bert", "hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6,
        "num_attention_heads": 12, "vocab_size": 30522, "max_position_embeddings": 512, "torch_dtype": "float32",
    }));
    let encoder = Plan::new(&encoder, &Settings::default()).unwrap();
    // all-MiniLM-L6-v2 has 22,713,216 parameters.
    assert_eq!((encoder.weights_bytes(), encoder.kv_bytes()), (4 * 22_713_216, 0));
    let both = Budget::new(vec![encoder, plan(Settings::default())], 1 << 40);
    assert_eq!((both.max_context(), both.spare_slots_of(0)), (40_960, 0));
}

#[test]
fn absurd_settings_are_errors() {
    let plan = plan(Settings::default());
    let with = |context_tokens, slots| plan.with(&Settings { context_tokens, slots, ..Settings::default() });
    for (context, slots) in [(0, 1), (1, 0), (usize::MAX, 1), (1, usize::MAX), (1 << 30, 1 << 20)] {
        assert!(with(context, slots).is_err(), "{context} {slots}");
    }
}
