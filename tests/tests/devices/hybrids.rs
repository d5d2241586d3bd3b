use tare_engine::Kernel;
use tare_plan::{CpuExperts, Split};
use tare_tests::{HYBRID_FP8_MODEL, HYBRID_MODELS, expected_logits, tokens, tolerance};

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
fn a_family_that_the_tuned_kernels_lack_takes_the_portable_path_and_says_why() {
    for (model, tolerance) in
        [("flash-next", tolerance::F32), ("qwen4", tolerance::F32), ("gpt-oss-bf16", tolerance::HALF)]
    {
        let mut engine = crate::on_shim(model, &options(Kernel::Tuned, "f32", 37), &tare_shim::Shim::default());
        assert!(
            engine.kernel() == Kernel::Portable && engine.fallback().unwrap().contains("no sinks or index"),
            "{model}"
        );
        tolerance.assert(&all_logits(&mut engine, &tokens(model)), &expected_logits(model), model);
    }
}
