//! Whatever copies a sequence's state between passes must find all of the last pass's work done.

use std::sync::Arc;

use tare_backends::{Cuda, Feed, Keep, Model, Runner};
use tare_cuda::Driver;
use tare_engine::Kernel;
use tare_formats::{Spec, Weights};
use tare_plan::{CpuExperts, Split};
use tare_shim::Shim;
use tare_tests::{expected_logits, fixtures, tokens, tolerance};

use crate::{load, options};

const VOCAB: usize = 320;

/// Transformers' logits after the model's first `count` tokens.
fn expected_after(model: &str, count: usize) -> Vec<f32> {
    expected_logits(model)[(count - 1) * VOCAB..count * VOCAB].to_vec()
}

#[test]
fn a_snapshot_after_a_pass_that_gave_no_logits_holds_that_pass() {
    let last_layers = Split { gpu_layers: Some(2), cpu_experts: CpuExperts::None };
    let experts_on_host = Split { gpu_layers: None, cpu_experts: CpuExperts::All };
    for (model, split, chunk_tokens, tolerance) in [
        ("hybrid", None, 1, tolerance::F32),
        ("hybrid", None, 4, tolerance::F32),
        ("hybrid", Some(last_layers), 1, tolerance::HALF),
        ("hybrid-moe", Some(experts_on_host), 1, tolerance::HALF),
    ] {
        let tokens = tokens(model);
        let mut options = options(Kernel::Tuned, "f32", chunk_tokens);
        options.settings.gpu = split;
        let mut engine = load(model, &options);
        let mut sequence = engine.sequence().unwrap();
        engine.feed(&mut sequence, &tokens[..12]).unwrap();
        // Reading the kept tokens again asks for no logits, and ends in a pass of one token.
        sequence.truncate(9);
        engine.resume(&mut sequence).unwrap();
        sequence.snapshot().unwrap();
        engine.feed(&mut sequence, &tokens[20..23]).unwrap();

        sequence.truncate(9);
        let found = engine.feed(&mut sequence, &tokens[9..10]).unwrap();
        tolerance.assert(found, &expected_after(model, 10), &format!("{model}, {split:?}, chunks of {chunk_tokens}"));
    }
}

#[test]
fn no_token_is_lost_when_one_wrong_guess_follows_another() {
    let tokens = tokens("hybrid");
    let engine = load("hybrid", &options(Kernel::Tuned, "f32", 4));
    let mut sequence = engine.sequence().unwrap();
    let steps = engine.plan().steps();
    let gpu = engine.plan().gpu.as_ref().unwrap();
    let driver: Arc<dyn Driver> = Arc::new(Shim::default());
    let weights = Weights::map(&Spec::open(fixtures().join("hybrid")).unwrap()).unwrap();
    let model = Model::offloaded(steps.clone(), &weights, gpu.placement, Some(&driver), true).unwrap();
    let mut runner = Runner::new(steps.clone(), Box::new(Cuda::new(model.into(), driver, &gpu.scratch).unwrap()));

    runner.pass(&mut [Feed { sequence: &mut sequence, tokens: &tokens[..3] }], Keep::All).unwrap();
    let mut logits = [0.0; VOCAB];
    for (position, &token) in tokens[..7].iter().enumerate().skip(3) {
        let guessed = [token, 0, 0];
        runner.verify(&mut Feed { sequence: &mut sequence, tokens: &guessed }).unwrap();
        runner.logits(0, &mut logits).unwrap();
        tolerance::F32.assert(&logits, &expected_after("hybrid", position + 1), &format!("position {position}"));
        runner.commit(Feed { sequence: &mut sequence, tokens: &guessed }, 1).unwrap();
    }
}
