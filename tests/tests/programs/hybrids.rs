//! The hybrids' arithmetic, and their state beside the formula.

use tare_engine::{CacheCheck, CacheType, Kernel, LayerKind};
use tare_tests::{HYBRID_FP8_MODEL, HYBRID_MODELS, expected_logits, tokens, tolerance};

use crate::{VOCAB, all_logits, checks, f16_tolerance, hybrid_kernels, load, options, spec, step_names};

#[test]
fn every_form_matches_transformers_on_every_back_end_however_the_prompt_is_cut() {
    for model in HYBRID_MODELS {
        checks::on_every_back_end(model, [1, 2, 37, 150], f16_tolerance);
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
        checks::with_fewer_fusions(model, f16_tolerance);
    }
}

/// `hybrid-moe` ends in a recurrent layer, whose every row has to be read though only the last needs logits.
#[test]
fn a_batch_matches_transformers_however_the_model_is_split() {
    for model in HYBRID_MODELS {
        checks::in_a_batch(model, 70..72, f16_tolerance);
    }
}

#[test]
fn no_bit_depends_on_the_threads() {
    ["hybrid", "hybrid-moe"].into_iter().for_each(checks::same_bits_on_any_threads);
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
