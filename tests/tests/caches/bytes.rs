use serde_json::json;
use tare_engine::CacheCheck;
use tare_formats::Spec;
use tare_plan::CacheType::{F16, Q4_0, Q8_0, S2, S3, T2, T3, T4, T8};
use tare_plan::{Budget, CacheFormula, Plan, Settings};

use crate::{WINDOW, every_pair, load, options, text};
use tare_engine::CacheType;

fn qwen3_0_6b() -> Spec {
    let config = json!({
        "model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28,
        "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936,
        "rope_theta": 1e6, "max_position_embeddings": 40960, "tie_word_embeddings": true,
    });
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Spec::open(&folder).unwrap()
}

#[test]
fn the_formula_is_the_live_cache_at_every_length_and_capacity() {
    for pair in every_pair() {
        for capacity in [1, 11, WINDOW - 1, WINDOW, WINDOW + 1, WINDOW + 64, WINDOW + 65, 300] {
            let mut options = options(pair, 1);
            options.settings.context_tokens = capacity;
            let mut engine = load("dense", &options);
            let mut sequence = engine.sequence().unwrap();
            for token in text(capacity, 0) {
                engine.feed(&mut sequence, &[token]).unwrap();
                let check = CacheCheck::new(engine.plan(), &sequence);
                assert!(check.matches(), "{pair:?} in {capacity}: {check:?}");
            }
        }
    }
}

#[test]
fn each_tiered_type_is_within_half_a_bit_of_its_name_at_8192_tokens() {
    let spec = qwen3_0_6b();
    for (kind, most_bits) in [(T8, 8.5), (T4, 4.5), (T3, 3.5), (T2, 2.5), (Q8_0, 8.5), (Q4_0, 4.5)] {
        let formula = CacheFormula::new(&spec.description().unwrap().states[..], kind, kind);
        let bits = 8.0 * formula.bytes(8192).unwrap() as f64 / f64::from(2 * 28 * 8 * 128 * 8192);
        assert!((most_bits - 0.1..=most_bits).contains(&bits), "{kind}: {bits}");
        assert_eq!(formula.bits_per_value(8192), Ok(bits));
    }
}

#[test]
fn the_best_cache_is_the_first_that_fits_and_advice_offers_a_sound_one() {
    let plan = Plan::new(&qwen3_0_6b(), &Settings { context_tokens: 32_768, ..Settings::default() }).unwrap();
    let budget = |kind, short: u64| {
        let exact = plan.with(&Settings { key_type: kind, value_type: kind, ..plan.settings.clone() }).unwrap();
        Budget::new(vec![plan.clone()], exact.total_bytes() - short)
    };
    let best = |budget: Budget, keys: Option<CacheType>| {
        let open = plan.changed(|settings| {
            settings.key_type = keys.unwrap_or(F16);
            settings.auto.key_type = keys.is_none();
            settings.auto.value_type = true;
        });
        let chosen = tare_plan::choose(vec![open.unwrap()], budget.limits).unwrap().budget;
        chosen.fits().then(|| chosen.plans[0].settings.value_type)
    };
    for (kind, next) in [(F16, Some(T8)), (T8, Some(T4)), (T4, Some(S3)), (S3, Some(S2)), (S2, None)] {
        assert_eq!((best(budget(kind, 0), None), best(budget(kind, 1), None)), (Some(kind), next));
    }
    assert_eq!(best(budget(F16, 1), Some(T8)), Some(F16));

    let advice = budget(S3, 0).remedies();
    let changes: Vec<_> = advice.iter().map(|advice| (advice.cache_type, advice.context_tokens.is_some())).collect();
    assert_eq!(changes, [(None, true), (Some(T4), true), (Some(S3), false)]);
}
