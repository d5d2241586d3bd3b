//! The types in which 0.1.0 described a model.
#![allow(deprecated)]

use tare_engine::Kernel;
use tare_formats::{Family, Part, RopeScaling, Slot};
use tare_plan::steps::Fusion;
use tare_tests::{expected_logits, tokens, tolerance};

use crate::{all_logits, load_with, options, spec};

#[test]
fn a_decoder_shape_is_refused_for_a_model_that_it_would_misdescribe() {
    for (model, words) in [("mistral", "`mistral`"), ("window", "sliding window"), ("biases", "mlp_bias")] {
        spec(model).check_runs().unwrap();
        let refusal = spec(model).decoder().unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[test]
fn a_blueprint_lists_the_tensors_of_the_gguf_with_their_slots() {
    let spec = spec("moe-tied/model.gguf");
    let blueprint = spec.blueprint.as_ref().unwrap();
    assert!(blueprint.family == Family::Qwen3Moe && blueprint.head_norms);
    let expected = blueprint.expected().unwrap();
    assert_eq!(expected.len(), spec.tensors.len());
    for tensor in &expected {
        let stored = spec.holder(tensor.slot.unwrap()).unwrap();
        assert_eq!((&stored.name, &stored.shape), (&tensor.name, &tensor.shape));
    }
    assert_eq!(spec.holder(Slot::Layer(1, Part::KeyNorm)).unwrap().name, "blk.1.attn_k_norm.weight");
}

#[test]
fn what_a_program_changes_in_a_blueprint_still_counts() {
    let mut plain = spec("yarn");
    let yarn =
        std::mem::replace(&mut plain.blueprint.as_mut().unwrap().rope.as_mut().unwrap().scaling, RopeScaling::None);
    let run =
        |spec| all_logits(&mut load_with(&spec, &options(Kernel::Reference, "f32", 64), &Fusion::ALL), &tokens("yarn"));
    assert!(tolerance::HALF.exceeded(&run(plain.clone()), &expected_logits("yarn")).is_some());
    plain.blueprint.as_mut().unwrap().rope.as_mut().unwrap().scaling = yarn;
    tolerance::F32.assert(&run(plain), &expected_logits("yarn"), "yarn");
}
