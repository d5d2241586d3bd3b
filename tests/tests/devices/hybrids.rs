use std::collections::BTreeSet;

use tare_engine::Kernel;
use tare_plan::steps::{NoKernel, Step};
use tare_plan::{CpuExperts, Split};
use tare_tests::{GPT_OSS_MODELS, HYBRID_FP8_MODEL, HYBRID_MODELS, expected_logits, tokens, tolerance};

use crate::{all_logits, load, logits_after, options};

#[test]
fn the_tuned_kernels_match_transformers_in_decode_and_in_prefill() {
    for (model, few) in HYBRID_MODELS.into_iter().chain([HYBRID_FP8_MODEL]).zip([1, 4, 3].into_iter().cycle()) {
        // Any rounding to bf16 makes the FP8 one choose other experts at some positions.
        let long = (model != HYBRID_FP8_MODEL).then_some((23, "f16", tolerance::HALF));
        // An f32 cache would keep a long pass off the tiled attention.
        for (chunk_tokens, cache, tolerance) in [(few, "f32", tolerance::F32)].into_iter().chain(long) {
            let found = all_logits(&mut load(model, &options(Kernel::Tuned, cache, chunk_tokens)), &tokens(model));
            tolerance.assert(&found, &expected_logits(model), &format!("{model}, chunks of {chunk_tokens}"));
        }
    }
}

#[test]
fn snapshots_are_planned_and_kept_where_their_state_is() {
    let tokens = tokens("hybrid");
    let mut options = options(Kernel::Tuned, "f32", 4);
    options.settings.gpu = Some(Split { gpu_layers: Some(2), cpu_experts: CpuExperts::None });
    let mut engine = load("hybrid", &options);
    let mut sequence = engine.sequence().unwrap();
    for piece in tokens[..15].chunks(5) {
        engine.feed(&mut sequence, piece).unwrap();
        sequence.snapshot().unwrap();
    }
    let plan = engine.plan();
    let on_side = |on_gpu| {
        let states = sequence.recurrent_layers().iter().filter(|layer| layer.device.is_some() == on_gpu);
        states.map(|layer| 3 * 4 * (layer.matrices.elem_count() + layer.past.elem_count()) as u64).sum::<u64>()
    };
    let [on_host, on_gpu] = [false, true].map(on_side);
    assert!(on_host > 0 && on_gpu > 0);
    assert_eq!((plan.snapshot_bytes(), plan.gpu.as_ref().unwrap().snapshot_bytes), (on_host, on_gpu));
    assert_eq!(sequence.snapshot_bytes(), on_host + on_gpu);

    sequence.truncate(12);
    let found = logits_after(&mut engine, &mut sequence, &tokens[12..20]);
    tolerance::HALF.assert(&found, &expected_logits("hybrid")[12 * 320..20 * 320], "after a cut");
}

#[test]
fn sinks_streams_and_an_index_match_transformers_on_the_tuned_path() {
    for (model, few) in
        GPT_OSS_MODELS.into_iter().chain(["flash-next", "qwen4", "qwen4-moe"]).zip([1, 4, 3].into_iter().cycle())
    {
        let expected = expected_logits(model);
        let found = all_logits(&mut load(model, &options(Kernel::Tuned, "f32", few)), &tokens(model));
        tolerance::F32.assert(&found, &expected, &format!("{model}, chunks of {few}"));

        // Rounding swaps two experts or groups at the odd position, and a recurrent state carries that on for a while.
        let found = all_logits(&mut load(model, &options(Kernel::Tuned, "f16", 37)), &tokens(model));
        let rows = found.chunks(320).zip(expected.chunks(320));
        let near = rows.filter(|(found, expected)| tolerance::HALF.exceeded(found, expected).is_none()).count();
        assert!(4 * near > 3 * tokens(model).len(), "{model}: {near} rows are near");
    }
}

#[test]
fn with_an_index_every_matrix_is_still_multiplied_by_a_tuned_kernel() {
    let engine = load("flash-next", &options(Kernel::Tuned, "f16", 4));
    let steps = engine.plan().steps();
    let is_heavy = |step: &&Step| !step.products(&steps.model).is_empty() || step.attention().is_some();
    // The fixture's gates come through 12 channels, where the real model's have 320.
    let lacks =
        BTreeSet::from_iter(steps.list.iter().filter(is_heavy).filter_map(|step| steps.gpu_kernel_for(step).err()));
    assert_eq!(Vec::from_iter(lacks), [NoKernel::Width(12)]);
}
