//! Flash-Next and Qwen4: streams, an index and n-grams.

use serde_json::{Value, json};
use tare_engine::{CacheCheck, CacheType, Kernel, LayerKind, Spec};
use tare_tests::{QWEN4_MODELS, copy_of, edit_json, expected_logits, tokens, tolerance};

use crate::{VOCAB, all_logits, checks, hybrid_kernels, load, logits_after, options};

#[test]
fn every_form_matches_transformers_on_every_back_end_however_the_prompt_is_cut() {
    for model in QWEN4_MODELS {
        checks::on_every_back_end(model, [1, 3, 37, 150], |_| tolerance::F32);
    }
}

#[test]
fn without_any_one_fusion_or_all_of_them_the_logits_hold() {
    for model in ["flash-next/model.gguf", "qwen4-moe"] {
        checks::with_fewer_fusions(model, |_| tolerance::F32);
    }
}

/// Otherwise the fixtures could not show a fault in these parts.
#[test]
fn another_budget_or_end_token_is_caught() {
    for (key, value) in [("indexer_budget", 20), ("indexer_budget", 28), ("eos_token_id", 5)] {
        let copy = copy_of("flash-next");
        edit_json(&copy.path().join("config.json"), |config| config["text_config"][key] = value.into());
        let mut engine = load(copy.path().to_str().unwrap(), &options(Kernel::Reference, "f32", 64));
        let found = all_logits(&mut engine, &tokens("flash-next"));
        assert!(tolerance::HALF.exceeded(&found, &expected_logits("flash-next")).is_some(), "{key}: {value}");
    }
}

#[test]
fn the_hashs_constants_in_a_checkpoint_win_over_its_config() {
    let copy = copy_of("flash-next");
    edit_json(&copy.path().join("config.json"), |config| config["text_config"]["seed"] = 99.into());
    let mut engine = load(copy.path().to_str().unwrap(), &options(Kernel::Reference, "f32", 64));
    tolerance::F32.assert(&all_logits(&mut engine, &tokens("flash-next")), &expected_logits("flash-next"), "seed");
}

/// Threads then share both the scoring of the groups and the tokens that are chosen.
#[test]
fn with_a_long_budget_the_kernels_match_the_reference() {
    let copy = copy_of("qwen4");
    edit_json(&copy.path().join("config.json"), |config| config["indexer_budget"] = 540.into());
    let tokens = Vec::from_iter((0..640).map(|at| (at * 7 + at * at / 13) % 300));
    let logits = |kernel| {
        let mut options = options(kernel, "f32", 200);
        options.settings.context_tokens = tokens.len();
        all_logits(&mut load(copy.path().to_str().unwrap(), &options), &tokens)
    };
    let expected = logits(Kernel::Reference);
    for kernel in Kernel::available().filter(|&kernel| kernel != Kernel::Reference) {
        tolerance::F32_FAR.assert(&logits(kernel), &expected, &kernel.to_string());
    }
}

#[test]
fn a_batch_matches_transformers_however_the_model_is_split() {
    for model in QWEN4_MODELS {
        checks::in_a_batch(model, 71..77, |_| tolerance::F32);
    }
}

/// Most cuts are inside a group of the index.
#[test]
fn after_any_cut_the_logits_are_those_of_a_fresh_run() {
    let (tokens, expected) = (tokens("flash-next"), expected_logits("flash-next"));
    for kernel in hybrid_kernels() {
        let mut engine = load("flash-next", &options(kernel, "f32", 16));
        let mut sequence = engine.sequence().unwrap();
        for (saved, kept) in [(30, 30), (21, 35), (1, 2), (40, 40), (43, 30)] {
            let fed = [&tokens[..kept], &[9; 50][kept..]].concat();
            sequence.truncate(0);
            engine.feed(&mut sequence, &fed[..saved]).unwrap();
            sequence.snapshot().unwrap();
            engine.feed(&mut sequence, &fed[saved..]).unwrap();
            sequence.truncate(kept);
            let found = logits_after(&mut engine, &mut sequence, &tokens[kept..70]);
            let case = format!("{kernel}, saved at {saved}, cut to {kept}");
            tolerance::F32.assert(&found, &expected[kept * VOCAB..70 * VOCAB], &case);
        }
    }
}

#[test]
fn in_every_cache_type_each_state_holds_what_the_formula_says() {
    use LayerKind::{Attention, Index, Inputs, Recurrent};
    for (&kind, kernel) in CacheType::ALL.iter().flat_map(|kind| hybrid_kernels().map(move |it| (kind, it))) {
        let mut engine = load("flash-next", &options(kernel, kind.name(), 64));
        let mut sequence = engine.sequence().unwrap();
        assert_eq!(sequence.layer_kinds(), [Recurrent, Inputs, Recurrent, Recurrent, Inputs, Index, Attention]);
        for (count, groups) in [(3, 0), (1, 1), (250, 63)] {
            let logits = engine.feed(&mut sequence, &vec![7; count]).unwrap();
            assert!(logits.iter().all(|logit| logit.is_finite()), "{kind}, {kernel}");
            let check = CacheCheck::new(engine.plan(), &sequence);
            assert!(check.matches(), "{kind}, {kernel}: {check:?}");
            // 9 past rows of 4 streams of 32, and 3 keys of 32, in f32; and a key for each whole group.
            let index_bytes = groups * 32 * if kind == CacheType::F32 { 4 } else { 2 };
            assert_eq!([1, 4, 5].map(|at| check.layers[at].used_bytes), [9 * 128 * 4, 3 * 32 * 4, index_bytes]);
        }
    }
}

/// The index is in f16 under each, so all choose the same groups. The prompt is long enough to retire a block.
#[test]
fn an_eight_bit_cache_costs_only_its_rounding() {
    for kernel in Kernel::available() {
        let logits = |cache| all_logits(&mut load("flash-next", &options(kernel, cache, 37)), &tokens("flash-next"));
        for cache in ["q8_0", "t8"] {
            tolerance::Q8_0_CACHE.assert(&logits(cache), &logits("f16"), &format!("{kernel}, {cache}"));
        }
    }
}

#[test]
fn no_bit_depends_on_the_threads() {
    checks::same_bits_on_any_threads("flash-next");
}

#[test]
fn a_config_that_cannot_be_right_is_refused_by_its_cause() {
    let cases: [(&str, Value, &str); 9] = [
        ("indexer_kv_heads", json!(2), "indexer_kv_heads"),
        ("indexer_budget", json!(25), "a multiple of the 4 tokens"),
        ("indexer_compress_ratio", json!(3), "groups of 2, 4, 8"),
        ("output_gate_type", json!("tanh"), "output_gate_type"),
        ("ple_layer_ids", json!([0]), "counted from 1"),
        ("ple_embed_dim", json!(30), "a multiple of the 4 heads"),
        ("ngram_size", json!(1), "2 or more"),
        ("ngram_vocab_size_base", json!(200), "ngram_embedding"),
        ("eos_token_id", Value::Null, "eos_token_id"),
    ];
    for (key, value, words) in cases {
        let copy = copy_of("flash-next");
        edit_json(&copy.path().join("config.json"), |config| config["text_config"][key] = value);
        let refusal = Spec::open(&copy).and_then(|spec| spec.check_runs()).unwrap_err().to_string();
        assert!(refusal.contains(words), "{key}: {refusal}");
    }
}
