use tare_engine::{Feed, Kernel};
use tare_shim::Shim;
use tare_tests::tolerance::{self, Tolerance};
use tare_tests::{
    BIASED_MODEL, BLOCKS_MODEL, FLOAT_MODELS, FP8_MODEL, RARE_BLOCKS_MODEL, WINDOWED_MODELS, copy_of, edit_json,
    expected_logits, tokens,
};

use crate::{PATHS, all_logits, load, logits_after, on_shim, options};

/// The Llama's sizes are so odd that the tuned path has a kernel for none of its steps.
fn models() -> impl Iterator<Item = &'static str> {
    FLOAT_MODELS.into_iter().chain([BLOCKS_MODEL, RARE_BLOCKS_MODEL, FP8_MODEL, BIASED_MODEL])
}

#[test]
fn tuned_decode_is_within_1e_4_of_transformers() {
    for (model, chunk_tokens) in models().zip([1, 4, 3].into_iter().cycle()) {
        let found = all_logits(&mut load(model, &options(Kernel::Tuned, "f32", chunk_tokens)), &tokens(model));
        tolerance::F32.assert(&found, &expected_logits(model), &format!("{model}, chunks of {chunk_tokens}"));
    }
}

/// The tensor cores take activations in 16 bits.
#[test]
fn the_portable_path_and_tuned_prefill_cost_only_their_rounding() {
    for (kernel, chunk_tokens) in
        [(Kernel::Portable, 1), (Kernel::Portable, 64), (Kernel::Tuned, 18), (Kernel::Tuned, 7)]
    {
        for model in models() {
            let found = all_logits(&mut load(model, &options(kernel, "f32", chunk_tokens)), &tokens(model));
            // The Llama is stored in f32, so nothing of it is rounded.
            let tolerance =
                if model.starts_with("llama") { tolerance::F32_PORTABLE } else { Tolerance::rounded(model) };
            tolerance.assert(&found, &expected_logits(model), &format!("{model}, {kernel}, chunks of {chunk_tokens}"));
        }
    }
}

#[test]
fn sequences_in_one_step_each_match_transformers() {
    let (tokens, expected) = (tokens("moe"), expected_logits("moe"));
    let row = |count: usize| expected.chunks(expected.len() / tokens.len()).nth(count - 1).unwrap();
    for (kernel, fresh) in PATHS.into_iter().flat_map(|kernel| [(kernel, 1), (kernel, 3), (kernel, 9)]) {
        let mut engine = load("moe", &options(kernel, "f32", 32));
        let [mut new, mut ahead] = [(); 2].map(|()| engine.sequence().unwrap());
        engine.feed(&mut ahead, &tokens[..20]).unwrap();
        let mut feeds = [
            Feed { sequence: &mut new, tokens: &tokens[..fresh] },
            Feed { sequence: &mut ahead, tokens: &tokens[20..21] },
        ];
        let found = engine.step(&mut feeds).unwrap();
        tolerance::HALF.assert(found, &[row(fresh), row(21)].concat(), &format!("{kernel}, {fresh} new tokens"));
    }
}

#[test]
fn a_long_chunk_is_grouped_by_expert() {
    let tokens: Vec<u32> = (0..520u32).map(|at| at * at % 317).collect();
    let [found, expected] = [Kernel::Tuned, Kernel::Reference].map(|kernel| {
        let mut options = options(kernel, "f32", 520);
        options.settings.context_tokens = 520;
        all_logits(&mut load(BLOCKS_MODEL, &options), &tokens)
    });
    // Rounding may swap two experts at the odd position.
    let rows = found.chunks(320).zip(expected.chunks(320));
    let near: Vec<bool> = rows.map(|(a, b)| tolerance::BLOCKS_ONE_ROW.exceeded(a, b).is_none()).collect();
    let count = |rows: &[bool]| rows.iter().filter(|&&near| near).count();
    assert!(count(&near[..512]) > 490 && count(&near[512..]) > 6, "{near:?}");
}

#[test]
fn a_decode_step_is_one_graph_at_every_position() {
    for model in ["dense", "moe", "hybrid-moe", "next", "window", "gpt-oss-bf16"] {
        let (shim, tokens) = (Shim::default(), Vec::from_iter(0..41));
        let mut engine = on_shim(model, &options(Kernel::Auto, "q8_0", 64), &shim);
        let mut sequence = engine.sequence().unwrap();
        engine.feed(&mut sequence, &tokens[..20]).unwrap();
        engine.feed(&mut sequence, &tokens[20..21]).unwrap();
        let before = shim.state().clone();
        for token in tokens[21..].chunks(1) {
            engine.feed(&mut sequence, token).unwrap();
        }
        let after = shim.state().clone();
        let counts =
            (after.launches - before.launches, after.recordings - before.recordings, after.replays - before.replays);
        assert_eq!(counts, (0, 1, 20), "{model}");
    }
}

#[test]
fn a_step_of_sixteen_sequences_is_one_graph_whichever_they_are_and_while_blocks_retire() {
    let shim = Shim::default();
    let mut options = options(Kernel::Auto, "t4", 64);
    options.settings.slots = 17;
    let mut engine = on_shim("dense", &options, &shim);
    let mut sequences = Vec::from_iter((0..17).map(|_| engine.sequence().unwrap()));
    engine.feed(&mut sequences[5], &[7; 137]).unwrap();
    let mut step = |first: usize| {
        let feeds = sequences[first..][..16].iter_mut().map(|sequence| Feed { sequence, tokens: &[3] });
        engine.step(&mut feeds.collect::<Vec<_>>()).unwrap();
        shim.state().clone()
    };
    let before = step(0);
    let [.., after] = [1, 0, 1, 0].map(step);
    assert_eq!((after.launches, after.multiplications), (before.launches, before.multiplications));
    assert_eq!((after.recordings - before.recordings, after.replays - before.replays), (1, 4));
    assert_eq!(sequences[5].layers()[0].retired_tokens(), 64);
}

#[test]
fn a_ring_goes_round_in_decode_and_in_prefill() {
    for (model, (chunk_tokens, tolerance)) in WINDOWED_MODELS
        .into_iter()
        .flat_map(|model| [(1, tolerance::F32), (4, tolerance::F32), (30, tolerance::HALF)].map(|case| (model, case)))
    {
        let found = all_logits(&mut load(model, &options(Kernel::Tuned, "f32", chunk_tokens)), &tokens(model));
        tolerance.assert(&found, &expected_logits(model), &format!("{model}, chunks of {chunk_tokens}"));
    }
}

#[test]
fn a_full_ring_takes_a_long_chunk_in_tiles() {
    let copy = copy_of("mistral");
    edit_json(&copy.path().join("config.json"), |config| config["sliding_window"] = 40.into());
    let model = copy.path().to_str().unwrap();
    let tokens: Vec<u32> = (0..150u32).map(|at| at * at % 317).collect();
    let expected = all_logits(&mut load(model, &options(Kernel::Reference, "f16", 50)), &tokens);
    let shim = Shim::default();
    let mut engine = on_shim(model, &options(Kernel::Tuned, "f16", 60), &shim);
    let mut sequence = engine.sequence().unwrap();
    let found = logits_after(&mut engine, &mut sequence, &tokens[..100]);
    tolerance::HALF.assert(&found, &expected[..found.len()], "a window of 40");

    // Two layers that took these 40 a token at a time would need 160 launches for attention alone.
    let before = shim.state().launches;
    let found = engine.feed(&mut sequence, &tokens[100..140]).unwrap();
    tolerance::HALF.assert(found, &expected[139 * 320..140 * 320], "after the ring has gone round");
    assert!(shim.state().launches - before < 60, "{}", shim.state().launches - before);
}
