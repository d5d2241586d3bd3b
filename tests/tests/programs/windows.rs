use tare_engine::{CacheCheck, CacheType, Kernel};
use tare_tests::tolerance;
use tare_tests::{WINDOWED_MODELS, copy_of, edit_json, expected_logits, tokens};

use crate::{VOCAB, all_logits, kernels, load, logits_after, options, tolerance_of};

#[test]
fn past_the_window_every_back_end_matches_transformers() {
    for (model, kernel) in WINDOWED_MODELS.into_iter().flat_map(|model| kernels().map(move |kernel| (model, kernel))) {
        for chunk_tokens in [1, 5, 16, 64] {
            let found = all_logits(&mut load(model, &options(kernel, "f32", chunk_tokens)), &tokens(model));
            let case = format!("{model}, {kernel}, chunks of {chunk_tokens}");
            tolerance_of(kernel).assert(&found, &expected_logits(model), &case);
        }
    }
}

#[test]
fn a_window_that_is_one_token_off_is_caught() {
    for window in [15, 17] {
        let copy = copy_of("mistral");
        edit_json(&copy.path().join("config.json"), |config| config["sliding_window"] = window.into());
        let mut engine = load(copy.path().to_str().unwrap(), &options(Kernel::Reference, "f32", 64));
        let found = all_logits(&mut engine, &tokens("mistral"));
        assert!(tolerance::HALF.exceeded(&found, &expected_logits("mistral")).is_some(), "{window}");
    }
}

#[test]
fn a_ring_of_any_type_holds_the_window_and_matches_the_formula() {
    for (&kind, kernel) in CacheType::ALL.iter().flat_map(|kind| kernels().map(move |kernel| (kind, kernel))) {
        let mut engine = load("mistral", &options(kernel, kind.name(), 16));
        let mut sequence = engine.sequence().unwrap();
        for (count, held) in [(10, 10), (6, 16), (1, 16), (200, 16)] {
            engine.feed(&mut sequence, &vec![7; count]).unwrap();
            let check = CacheCheck::new(engine.plan(), &sequence);
            assert!(check.matches() && check.layers.iter().all(|layer| layer.k_shape[2] == held), "{kind}: {check:?}");
        }
        if kind == CacheType::F16 || kind.is_tiered() {
            // Keys and values, 2 layers, 2 KV heads, 32 values of 2 bytes, 16 tokens.
            assert_eq!(engine.plan().sequence_bytes(), 2 * 2 * 2 * 32 * 2 * 16, "{kind}");
        }
    }
}

#[test]
fn a_quantised_ring_costs_only_its_rounding() {
    // A GPU's short passes keep their activations in f32, as the CPU's kernels do unless they round to bf16.
    for kernel in kernels().filter(|&kernel| kernel != Kernel::Portable && !kernel.rounds_to_bf16()) {
        let found = all_logits(&mut load("mistral", &options(kernel, "q8_0", 3)), &tokens("mistral"));
        tolerance::Q8_0_CACHE.assert(&found, &expected_logits("mistral"), &kernel.to_string());
    }
}

#[test]
fn a_context_within_the_window_keeps_the_type_that_was_asked_for() {
    let mut options = options(Kernel::Auto, "t4", 16);
    options.settings.context_tokens = 16;
    let plan = tare_engine::Plan::new(&crate::spec("mistral"), &options.settings).unwrap();
    assert!(plan.cache.terms.iter().all(|term| term.kind == CacheType::T4));
}

#[test]
fn after_any_cut_the_logits_are_those_of_a_fresh_run() {
    for (model, kernel) in WINDOWED_MODELS.into_iter().flat_map(|model| kernels().map(move |kernel| (model, kernel))) {
        let mut engine = load(model, &options(kernel, "f32", 8));
        let mut sequence = engine.sequence().unwrap();
        let (tokens, expected) = (tokens(model), expected_logits(model));
        for (fed, kept) in [(6, 3), (30, 29), (30, 28), (30, 12), (30, 2), (17, 15), (30, 0)] {
            sequence.truncate(0);
            engine.feed(&mut sequence, &[&tokens[..kept], &vec![9; fed - kept]].concat()).unwrap();
            sequence.truncate(kept);
            let found = logits_after(&mut engine, &mut sequence, &tokens[kept..]);
            let case = format!("{model}, {kernel}, {kept} of {fed}");
            tolerance_of(kernel).assert(&found, &expected[kept * VOCAB..], &case);
        }
    }
}

#[test]
fn a_prefix_is_reused_only_while_the_ring_holds_what_follows_it() {
    let mut engine = load("mistral", &options(Kernel::Reference, "f32", 8));
    let mut sequence = engine.sequence().unwrap();
    engine.feed(&mut sequence, &tokens("mistral")[..16]).unwrap();
    assert_eq!(sequence.reusable(5), 5);
    engine.feed(&mut sequence, &tokens("mistral")[16..30]).unwrap();
    assert_eq!([30, 29, 28, 5].map(|length| sequence.reusable(length)), [30, 29, 0, 0]);
}
