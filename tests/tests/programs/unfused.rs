use tare_engine::{CpuExperts, Feed, Kernel, Split};
use tare_tests::{BIASED_MODEL, BLOCKS_MODEL, FLOAT_MODELS, WINDOWED_MODELS, expected_logits, tokens, tolerance};

use crate::{all_logits, kernels, load, load_with, options, some_fusions, spec, step_names, tolerance_of};

#[test]
fn the_usual_families_are_fused_whole() {
    let attention = ["project", "attend", "output"];
    let layers = ["experts", "feed-forward", "experts"].map(|last| [&attention[..], &[last]].concat());
    assert_eq!(step_names("moe"), [&["embed"], &layers.concat()[..]].concat());
    for model in FLOAT_MODELS.into_iter().chain(WINDOWED_MODELS) {
        assert!(step_names(model).iter().all(|name| !name.starts_with("unfused")), "{model}");
    }
}

#[test]
fn a_feed_forward_that_no_fusion_covers_runs_and_shows_in_the_profile() {
    for kernel in kernels() {
        let mut engine = load(BIASED_MODEL, &options(kernel, "f32", 3));
        let found = all_logits(&mut engine, &tokens(BIASED_MODEL));
        tolerance_of(kernel).assert(&found, &expected_logits(BIASED_MODEL), &kernel.to_string());
        let profile = engine.take_profile();
        assert!(profile.operations().any(|(name, _)| name == "unfused multiply"), "{profile:?}");
    }
}

#[test]
fn without_any_one_fusion_or_all_of_them_every_back_end_matches_transformers() {
    for model in ["moe", "qwen2", "window"] {
        for (kernel, fusions) in kernels().flat_map(|kernel| some_fusions().map(move |fusions| (kernel, fusions))) {
            for chunk_tokens in [3, 64] {
                let mut engine = load_with(&spec(model), &options(kernel, "f32", chunk_tokens), &fusions);
                let found = all_logits(&mut engine, &tokens(model));
                tolerance_of(kernel).assert(
                    &found,
                    &expected_logits(model),
                    &format!("{model}, {kernel}, {fusions:?}"),
                );
            }
        }
    }
}

#[test]
fn unfused_block_types_and_interleaved_heads_match_too() {
    for kernel in Kernel::available() {
        for (model, tolerance) in [(BLOCKS_MODEL, tolerance::BLOCKS), ("llama/model.gguf", tolerance::F32)] {
            let found = all_logits(&mut load_with(&spec(model), &options(kernel, "f32", 7), &[]), &tokens(model));
            tolerance.assert(&found, &expected_logits(model), &format!("{model}, {kernel}"));
        }
    }
}

/// Only each feed's last row goes on from the last attention, and a split hands over whatever values are live.
#[test]
fn a_batch_of_unfused_steps_matches_transformers_however_it_is_split() {
    let (tokens, expected) = (tokens("moe"), expected_logits("moe"));
    let row = |count: usize| expected.chunks(expected.len() / tokens.len()).nth(count - 1).unwrap();
    let splits = [
        Split::default(),
        Split { gpu_layers: None, cpu_experts: CpuExperts::All },
        Split { gpu_layers: Some(2), cpu_experts: CpuExperts::All },
    ];
    for (kernel, fusions) in kernels().flat_map(|kernel| some_fusions().map(move |fusions| (kernel, fusions))) {
        let mut options = options(kernel, "f32", 32);
        for split in splits.into_iter().take(if options.settings.gpu.is_some() { splits.len() } else { 1 }) {
            options.settings.gpu = options.settings.gpu.and(Some(split));
            let mut engine = load_with(&spec("moe"), &options, &fusions);
            let [mut new, mut ahead] = [(); 2].map(|()| engine.sequence().unwrap());
            engine.feed(&mut ahead, &tokens[..20]).unwrap();
            let mut feeds = [
                Feed { sequence: &mut new, tokens: &tokens[..9] },
                Feed { sequence: &mut ahead, tokens: &tokens[20..22] },
            ];
            let case = format!("{kernel}, {fusions:?}, {split:?}");
            tolerance_of(kernel).assert(engine.step(&mut feeds).unwrap(), &[row(9), row(22)].concat(), &case);
            let planned = engine.plan().gpu.as_ref().map_or(0, |gpu| gpu.weights_bytes);
            assert_eq!(engine.gpu_weights_bytes(), planned, "{case}");
        }
    }
}
