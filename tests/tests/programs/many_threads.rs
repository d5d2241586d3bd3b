//! Shapes that are large enough for many threads to cut in other places, on random weights.

use serde_json::{Value, json};
use tare_engine::{Backing, Engine, Feed, Kernel};
use tare_formats::Spec;
use tare_tests::{copy_of, edit_json, tolerance};

use crate::{logits_after, options, tolerance_of};

/// A fixture's config with some keys changed.
fn reshaped(model: &str, changes: Value) -> Spec {
    let copy = copy_of(model);
    let path = copy.path().join("config.json");
    edit_json(&path, |config| {
        let config = if config["text_config"].is_object() { &mut config["text_config"] } else { config };
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    });
    let alone = tempfile::tempdir().unwrap();
    std::fs::copy(path, alone.path().join("config.json")).unwrap();
    Spec::open(alone.path().join("config.json")).unwrap()
}

/// Of a prompt, and then of two tokens that go alone.
fn logits(spec: &Spec, kernel: Kernel, cache: &str, chunk_tokens: usize, threads: usize, tokens: usize) -> Vec<f32> {
    let mut options = options(kernel, cache, chunk_tokens);
    options.settings.threads = threads;
    options.settings.context_tokens = tokens + 2;
    let mut engine = Engine::builder(spec).options(options).backing(Backing::Random).load().unwrap();
    let mut sequence = engine.sequence().unwrap();
    let prompt = Vec::from_iter((0..tokens as u32).map(|at| at * at % 311));
    [&prompt[..], &[5], &[6]].map(|feed| logits_after(&mut engine, &mut sequence, feed)).concat()
}

#[test]
fn sixty_four_threads_give_the_bits_of_one() {
    let wide_heads = json!({"linear_value_head_dim": 128, "linear_num_value_heads": 4});
    for (model, changes, chunk_tokens, tokens) in
        [("dense", json!({}), 300, 1200), ("moe", json!({}), 20, 45), ("hybrid", wide_heads, 100, 110)]
    {
        let spec = reshaped(model, changes);
        let [one, many] = [1, 64].map(|threads| logits(&spec, Kernel::Auto, "f16", chunk_tokens, threads, tokens));
        assert!(one == many, "{model}");
    }
}

#[test]
fn sequences_of_many_lengths_get_in_one_step_the_bits_that_each_gets_alone() {
    // Their caches have 1, 3, 1, 17, 14, 1 and 2 parts, which is more than one wave of attention takes.
    let lengths = [5, 300, 127, 2100, 1700, 1, 128];
    let spec = reshaped("dense", json!({"max_position_embeddings": 4096}));
    let mut options = options(Kernel::Auto, "f16", 256);
    options.settings.threads = 5;
    options.settings.slots = lengths.len();
    options.settings.context_tokens = 2200;
    let mut engine = Engine::builder(&spec).options(options).backing(Backing::Random).load().unwrap();
    let mut alone = Vec::new();
    let mut sequences = lengths.map(|length: u32| {
        let mut sequence = engine.sequence().unwrap();
        engine.feed(&mut sequence, &Vec::from_iter((0..length).map(|at| (at * at + length) % 311))).unwrap();
        alone.extend(logits_after(&mut engine, &mut sequence, &[5]));
        sequence.truncate(length as usize);
        sequence
    });
    let mut feeds = sequences.each_mut().map(|sequence| Feed { sequence, tokens: &[5] });
    assert!(engine.step(&mut feeds).unwrap() == alone);
}

#[test]
fn a_ring_of_several_panels_matches_the_reference_wherever_the_prompt_is_cut() {
    let spec = reshaped("mistral", json!({"sliding_window": 300}));
    let expected = logits(&spec, Kernel::Reference, "f32", 512, 1, 800);
    let exact = Kernel::fastest_in_f32();
    tolerance_of(exact).assert(&logits(&spec, exact, "f32", 512, 3, 800), &expected, "a window of 300");
    let one_short = logits(&reshaped("mistral", json!({"sliding_window": 299})), exact, "f32", 512, 3, 800);
    assert!(tolerance::F32.exceeded(&one_short, &expected).is_some());

    // Neither chunk leaves a piece so short that it goes a token at a time.
    let [whole, cut] = [800, 50].map(|chunk_tokens| logits(&spec, Kernel::Auto, "f16", chunk_tokens, 2, 800));
    assert!(whole == cut);
}
