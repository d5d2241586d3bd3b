//! What each drafter adds to the plan, and what `auto` takes.

use tare_engine::{Draft, Kernel, Plan, Split};
use tare_formats::Role;

use crate::{builder, drafted_by, options, spec};

fn plan(model: &str, draft: Draft) -> Plan {
    builder(&spec(model)).draft(draft).admit().unwrap().plan().clone()
}

#[test]
fn each_part_is_what_the_files_and_shapes_give() {
    assert_eq!(plan("dense", Draft::Ngram).total_bytes(), plan("dense", Draft::Off).total_bytes());
    // 18 rows of one layer's 160 mixed channels, 96 gates, and a strength and a step for each of 6 heads.
    assert_eq!(plan("predictor", Draft::Ngram).draft_bytes(), 18 * (160 + 96 + 12) * 4);

    let with_layer = plan("predictor/model.gguf", Draft::PredictionLayer);
    let stored = with_layer.spec().tensors.iter().filter(|tensor| tensor.role == Role::Prediction);
    let [weights, cache, ..] = with_layer.draft().parts().map(|(_, bytes)| bytes);
    assert_eq!(weights, stored.map(|tensor| tensor.bytes).sum::<u64>());
    assert_eq!(cache, with_layer.sequence_bytes() - with_layer.state_bytes());

    let small = plan("hybrid", Draft::Off);
    let drafted = plan("dense", drafted_by("hybrid"));
    let [weights, cache, ..] = drafted.draft().parts().map(|(_, bytes)| bytes);
    let window = small.spec().window_tokens().unwrap().min(700) as u64;
    assert_eq!([weights, cache], [small.weights_bytes(), small.cache.bytes(window).unwrap() + small.state_bytes()]);
    assert_eq!(drafted.total_bytes(), plan("dense", Draft::Off).total_bytes() + drafted.draft_bytes());
}

#[test]
fn auto_takes_what_fits_and_a_named_drafter_is_refused_if_it_does_not() {
    let spec = spec("predictor");
    let [off, lookup, both] = [Draft::Off, Draft::Ngram, Draft::Auto].map(|it| plan("predictor", it).total_bytes());
    let within = |draft: Draft, bytes: u64| builder(&spec).draft(draft).memory_bytes(bytes).admit();
    for (bytes, expected) in [(both, "ngram mtp"), (both - 1, "ngram"), (lookup, "ngram"), (lookup - 1, ""), (off, "")]
    {
        assert_eq!(within(Draft::Auto, bytes).unwrap().plan().draft().drafters().join(" "), expected);
    }
    assert!(within(Draft::PredictionLayer, both - 1).is_err());
}

#[test]
fn auto_is_off_where_the_bits_could_differ_and_passes_over_a_layer_that_cannot_run() {
    let model = spec("predictor");
    let mut on_gpu = options(Kernel::Portable, "f16");
    on_gpu.settings.gpu = Some(Split::default());
    for options in [options(Kernel::Reference, "f16"), on_gpu] {
        let admission = builder(&model).options(options).draft(Draft::Auto).admit().unwrap();
        assert_eq!((admission.plan().draft().tokens, admission.plan().draft_bytes()), (0, 0));
    }
    assert_eq!(plan("hybrid-fp8", Draft::Auto).draft().drafters(), ["ngram"]);
    for (model, cause) in [("hybrid-fp8", "prediction layer: tensor"), ("dense", "no prediction layer")] {
        let refusal = builder(&spec(model)).draft(Draft::PredictionLayer).admit().unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}
