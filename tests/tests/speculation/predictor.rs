//! A hybrid's prediction layer, against transformers.

use std::sync::Arc;

use tare_backends::{Backend, Cpu, Feed, Keep, Model, Products, Reference, Runner, Threads};
use tare_cpu::Isa;
use tare_engine::{Draft, Kernel, Plan, Sequence, Spec};
use tare_formats::Weights;
use tare_tests::{expected_logits, tokens, tolerance};

use crate::script::{Script, played};
use crate::{builder, options, spec};

const MODELS: [&str; 4] = ["predictor", "predictor/model.gguf", "predictor-moe", "predictor-moe/model.gguf"];

/// Every token's state and logits.
fn pass(spec: &Spec, weights: &Weights, isa: Option<Isa>, tokens: &[u32], given: &[f32]) -> [Vec<f32>; 2] {
    let mut settings = options(Kernel::Auto, "f32").settings;
    settings.chunk_tokens = tokens.len();
    let plan = Plan::new(spec, &settings).unwrap();
    let model = Arc::new(Model::new(plan.steps().clone(), weights).unwrap());
    let backend: Box<dyn Backend> = match isa {
        Some(isa) => Box::new(Cpu::new(model.clone(), isa, &plan.scratch, Threads::start(2).unwrap()).unwrap()),
        None => Box::new(Reference::new(model.clone(), &candle_core::Device::Cpu, Products::Exact)),
    };
    let mut runner = Runner::new(plan.steps().clone(), backend);
    let memories = plan.steps().model.states.iter().map(|state| (state.memory, None));
    let mut sequence = Sequence::new(memories, &settings).unwrap();
    runner.pass_given(&mut [Feed { sequence: &mut sequence, tokens }], Keep::All, given).unwrap();
    let (mut states, mut logits) = (Vec::new(), vec![0.0; tokens.len() * spec.vocab()]);
    runner.states(&model, &mut states).unwrap();
    runner.logits(0, &mut logits).unwrap();
    [states, logits]
}

#[test]
fn its_logits_are_transformers() {
    for model in MODELS {
        let (spec, tokens) = (spec(model), tokens(model));
        let weights = Weights::map(&spec).unwrap();
        for isa in Isa::available().map(Some).chain([None]) {
            let [states, _] = pass(&spec, &weights, isa, &tokens[..tokens.len() - 1], &[]);
            let [_, logits] =
                pass(&spec.predictor().unwrap(), &weights.predictor().unwrap(), isa, &tokens[1..], &states);
            tolerance::F32.assert(&logits, &expected_logits(model), model);
        }
    }
}

#[test]
fn its_chain_of_guesses_is_transformers_for_a_prompt_and_for_the_next_turn() {
    for model in MODELS {
        let (spec, tokens) = (spec(model), tokens(model));
        let engine = builder(&spec).draft(Draft::PredictionLayer).draft_tokens(3).load().unwrap();
        let turns = played(engine, &[Script::new(&tokens[..89], 68), Script::new(&tokens[..121], 96)]);
        assert_eq!([0, 1].map(|turn| turns[turn].guesses.accepted_tokens), [15, 18], "{model}");
    }
}
