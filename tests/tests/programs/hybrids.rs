//! The hybrids' arithmetic, and their state beside the formula.

use tare_engine::{CacheCheck, CacheType, Feed, Kernel, LayerKind, Offload};
use tare_tests::{HYBRID_FP8_MODEL, HYBRID_MODELS, expected_logits, tokens, tolerance};

use crate::{
    VOCAB, all_logits, f16_tolerance, hybrid_kernels, load, load_with, options, some_fusions, spec, step_names,
};

#[test]
fn every_form_matches_transformers_on_every_back_end_however_the_prompt_is_cut() {
    for (model, kernel) in HYBRID_MODELS.into_iter().flat_map(|model| hybrid_kernels().map(move |it| (model, it))) {
        for chunk_tokens in [1, 2, 37, 150] {
            let found = all_logits(&mut load(model, &options(kernel, "f32", chunk_tokens)), &tokens(model));
            let case = format!("{model}, {kernel}, chunks of {chunk_tokens}");
            f16_tolerance(kernel).assert(&found, &expected_logits(model), &case);
        }
    }
}

#[test]
fn fp8_runs_with_experts_apart_and_in_one_tensor() {
    let model = HYBRID_FP8_MODEL;
    for name in ["0.mlp.experts.gate_up_proj_scale_inv", "1.mlp.experts.2.up_proj.weight_scale_inv"] {
        assert!(spec(model).tensor(&format!("model.language_model.layers.{name}")).is_some(), "{name}");
    }
    for kernel in Kernel::available() {
        let found = all_logits(&mut load(model, &options(kernel, "f32", 37)), &tokens(model));
        tolerance::F32.assert(&found, &expected_logits(model), &kernel.to_string());
    }
}

/// Otherwise the test above could not see a state that is lost between passes.
#[test]
fn the_fixtures_state_lasts_from_the_first_token_to_the_last() {
    let copy = tare_tests::copy_of("hybrid");
    // Attention would carry the first token too, so its result is silenced.
    let mut bytes = std::fs::read(copy.path().join("model.safetensors")).unwrap();
    let output = spec("hybrid").tensor("model.language_model.layers.3.self_attn.o_proj.weight").unwrap().clone();
    bytes[output.offset as usize..][..output.bytes as usize].fill(0);
    std::fs::write(copy.path().join("model.safetensors"), bytes).unwrap();
    let mut engine = load(copy.path().to_str().unwrap(), &options(Kernel::Reference, "f32", 64));
    let mut tokens = tokens("hybrid");
    let before = all_logits(&mut engine, &tokens);
    tokens[0] += 1;
    let after = all_logits(&mut engine, &tokens);
    assert!(tolerance::F32.exceeded(&after[149 * VOCAB..], &before[149 * VOCAB..]).is_some());
}

#[test]
fn the_delta_rule_and_the_shared_expert_are_fused() {
    let recurrent = ["project", "delta rule", "output", "experts"];
    let gated = ["unfused select", "unfused select", "attend", "unfused activate", "unfused multiply"];
    let expected = [&["embed"], &recurrent[..], &["project"], &gated, &["output", "experts"], &recurrent].concat();
    assert_eq!(step_names("hybrid-moe"), expected);
}

#[test]
fn without_any_one_fusion_or_all_of_them_the_logits_hold() {
    for model in ["hybrid-moe/model.gguf", "next"] {
        for (kernel, fusions) in Kernel::available().flat_map(|kernel| some_fusions().map(move |it| (kernel, it))) {
            let mut engine = load_with(&spec(model), &options(kernel, "f32", 37), &fusions);
            let case = format!("{model}, {kernel}, {fusions:?}");
            f16_tolerance(kernel).assert(&all_logits(&mut engine, &tokens(model)), &expected_logits(model), &case);
        }
    }
}

/// `hybrid-moe` ends in a recurrent layer, whose every row has to be read though only the last needs logits.
#[test]
fn a_batch_matches_transformers_however_the_model_is_split() {
    let splits = [(None, false), (None, true), (Some(2), true), (Some(1), false)];
    for (model, kernel) in HYBRID_MODELS.into_iter().flat_map(|model| hybrid_kernels().map(move |it| (model, it))) {
        let (tokens, expected) = (tokens(model), expected_logits(model));
        let row = |count: usize| &expected[(count - 1) * VOCAB..][..VOCAB];
        let mut options = options(kernel, "f32", 32);
        for (layers, cpu_moe) in splits.into_iter().take(if options.settings.gpu.is_some() { splits.len() } else { 1 })
        {
            options.settings.gpu = options.settings.gpu.and(Some(Offload { layers, cpu_moe }));
            let mut engine = load(model, &options);
            let [mut new, mut ahead] = [(); 2].map(|()| engine.sequence().unwrap());
            engine.feed(&mut ahead, &tokens[..70]).unwrap();
            let mut feeds = [
                Feed { sequence: &mut new, tokens: &tokens[..19] },
                Feed { sequence: &mut ahead, tokens: &tokens[70..72] },
            ];
            let case = format!("{model}, {kernel}, {layers:?}, {cpu_moe}");
            f16_tolerance(kernel).assert(engine.step(&mut feeds).unwrap(), &[row(19), row(72)].concat(), &case);
            let on_gpu = ahead.ledger().iter().filter(|layer| layer.on_gpu).map(|layer| layer.allocated_bytes).sum();
            let planned = engine.plan().gpu.as_ref().map_or((0, 0), |gpu| (gpu.weights_bytes, gpu.kv_bytes));
            assert_eq!((engine.gpu_weights_bytes(), on_gpu), planned, "{case}");
        }
    }
}

#[test]
fn no_bit_depends_on_the_threads() {
    for model in ["hybrid", "hybrid-moe"] {
        let [one, three] = [1, 3].map(|threads| {
            let mut options = options(Kernel::available().last().unwrap(), "f16", 37);
            options.settings.threads = threads;
            all_logits(&mut load(model, &options), &tokens(model))
        });
        assert!(one == three, "{model}");
    }
}

#[test]
fn in_every_cache_type_each_layer_holds_what_the_formula_says() {
    // 6 matrices of 16 × 16, and 3 past inputs of 2 × 2 × 16 + 6 × 16 channels, in f32.
    const LAYER_BYTES: u64 = 4 * (6 * 16 * 16 + 3 * 160);
    for (&kind, kernel) in CacheType::ALL.iter().flat_map(|kind| hybrid_kernels().map(move |it| (kind, it))) {
        let mut engine = load("hybrid", &options(kernel, kind.name(), 64));
        let mut sequence = engine.sequence().unwrap();
        assert_eq!(sequence.layer_kinds(), [[LayerKind::Recurrent; 3].as_slice(), &[LayerKind::Attention]].concat());
        assert_eq!(engine.plan().state_bytes(), 3 * LAYER_BYTES);
        for count in [1, 250] {
            engine.feed(&mut sequence, &vec![7; count]).unwrap();
            let check = CacheCheck::new(engine.plan(), &sequence);
            assert!(check.matches(), "{kind}, {kernel}: {check:?}");
            assert!(check.layers[..3].iter().all(|layer| layer.used_bytes == LAYER_BYTES));
        }
    }
}

/// The prompt is long enough for a tiered type to retire a block.
#[test]
fn an_eight_bit_cache_costs_only_its_rounding() {
    for kernel in Kernel::available() {
        for cache in ["q8_0", "t8"] {
            let found = all_logits(&mut load("hybrid", &options(kernel, cache, 37)), &tokens("hybrid"));
            tolerance::Q8_0_CACHE.assert(&found, &expected_logits("hybrid"), &format!("{kernel}, {cache}"));
        }
    }
}
