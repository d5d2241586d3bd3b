//! gpt-oss: sinks, clamped experts with biases, and rings that a snapshot saves.

use std::ops::ControlFlow;

use tare_engine::{CacheCheck, CacheType, Chat, CpuExperts, Kernel, Request, Spec, Split, Tokenizer};
use tare_formats::Weights;
use tare_tests::tolerance::{self, Tolerance};
use tare_tests::{GPT_OSS_MODELS, copy_of, edit_json, expected_logits, tokens};

use crate::hybrid_files::{converted, values};
use crate::{VOCAB, all_logits, checks, hybrid_kernels, load, logits_after, options, spec, tolerance_of};

const BF16: &str = "gpt-oss-bf16";

fn tolerance(model: &str, kernel: Kernel) -> Tolerance {
    if model == BF16 || kernel == Kernel::Reference { tolerance_of(kernel) } else { Tolerance::rounded(model) }
}

#[test]
fn every_form_matches_transformers_on_every_back_end_however_the_prompt_is_cut() {
    for model in GPT_OSS_MODELS {
        checks::on_every_back_end(model, [1, 5, 37, 150], |kernel| tolerance(model, kernel));
    }
}

#[test]
fn without_any_one_fusion_or_split_with_a_gpu_the_logits_hold() {
    checks::with_fewer_fusions(BF16, tolerance_of);
    for (model, (layers, cpu_moe)) in GPT_OSS_MODELS.into_iter().zip([(None, true), (Some(1), true), (Some(1), false)])
    {
        let mut options = options(Kernel::Portable, "f32", 37);
        options.settings.gpu =
            Some(Split { gpu_layers: layers, cpu_experts: if cpu_moe { CpuExperts::All } else { CpuExperts::None } });
        let mut engine = load(model, &options);
        Tolerance::rounded(model).assert(&all_logits(&mut engine, &tokens(model)), &expected_logits(model), model);
        assert_eq!(engine.gpu_weights_bytes(), engine.plan().gpu.as_ref().unwrap().weights_bytes, "{model}");
    }
}

/// Otherwise the fixtures could not show a fault in these parts.
#[test]
fn another_window_clamp_or_ramp_is_caught() {
    for (pointer, value) in
        [("/sliding_window", 15.into()), ("/swiglu_limit", 8.into()), ("/rope_scaling/truncate", true.into())]
    {
        let copy = copy_of(BF16);
        edit_json(&copy.path().join("config.json"), |config| *config.pointer_mut(pointer).unwrap() = value);
        let mut engine = load(copy.path().to_str().unwrap(), &options(Kernel::Reference, "f32", 64));
        assert!(
            tolerance::HALF.exceeded(&all_logits(&mut engine, &tokens(BF16)), &expected_logits(BF16)).is_some(),
            "{pointer}"
        );
    }
}

#[test]
fn in_every_cache_type_rings_and_full_layers_hold_what_the_formula_says() {
    for (&kind, kernel) in CacheType::ALL.iter().flat_map(|kind| hybrid_kernels().map(move |it| (kind, it))) {
        let mut engine = load("gpt-oss", &options(kernel, kind.name(), 64));
        let mut sequence = engine.sequence().unwrap();
        for (count, held) in [(10, 10), (200, 16)] {
            engine.feed(&mut sequence, &vec![7; count]).unwrap();
            let check = CacheCheck::new(engine.plan(), &sequence);
            assert!(check.matches() && check.layers[0].k_shape[2] == held, "{kind}, {kernel}: {check:?}");
        }
    }
}

#[test]
fn a_sink_counts_once_in_a_cache_of_several_parts() {
    for kernel in Kernel::available().filter(|kernel| !kernel.rounds_to_bf16()) {
        for chunk_tokens in [1, 37] {
            let found = all_logits(&mut load(BF16, &options(kernel, "t8", chunk_tokens)), &tokens(BF16));
            tolerance::Q8_0_CACHE.assert(&found, &expected_logits(BF16), &format!("{kernel}, {chunk_tokens}"));
        }
    }
}

#[test]
fn a_snapshot_takes_a_ring_back() {
    let (tokens, expected) = (tokens(BF16), expected_logits(BF16));
    let in_f32 = converted(BF16, "F32");
    for kernel in hybrid_kernels() {
        let mut engine = load(in_f32.path().to_str().unwrap(), &options(kernel, "f32", 16));
        let mut sequence = engine.sequence().unwrap();
        for (saved, kept) in [(30, 30), (21, 35), (5, 9)] {
            sequence.truncate(0);
            engine.feed(&mut sequence, &tokens[..saved]).unwrap();
            sequence.snapshot().unwrap();
            engine.feed(&mut sequence, &[&tokens[saved..kept], &[9; 40]].concat()).unwrap();
            assert_eq!(sequence.reusable(kept), saved);
            sequence.truncate(kept);
            let found = logits_after(&mut engine, &mut sequence, &tokens[kept..]);
            tolerance::F32.assert(&found, &expected[kept * VOCAB..], &format!("{kernel}, {saved}, {kept}"));
        }
    }
}

#[test]
fn the_next_turn_reads_only_the_last_reply_and_what_is_new() {
    let mut engine = load("gpt-oss", &options(Kernel::Reference, "f16", 48));
    let tokenizer = Tokenizer::load(&spec("gpt-oss")).unwrap();
    let mut sequence = engine.sequence().unwrap();
    let mut read = |messages: &[(&str, &str)]| {
        let mut chat = Chat::default();
        messages.iter().for_each(|(role, content)| chat.push(role, content));
        let prompt = tokenizer.chat_prompt(&chat).unwrap();
        let request = Request { max_tokens: Some(30), ..Request::default() };
        let done =
            engine.generate(&mut sequence, &tokenizer, &prompt, &request, |_| ControlFlow::Continue(())).unwrap();
        tokenizer.decode(&prompt.tokens[done.cached_tokens..])
    };
    let system = ("system", "Answer in French, and keep to what the documents say.");
    assert!(read(&[system, ("user", "one")]).starts_with("<|start|>system"));
    assert!(
        read(&[system, ("user", "one"), ("assistant", "A"), ("user", "two")]).starts_with("assistant<|channel|>final")
    );
    assert_eq!(read(&[system, ("user", "other")]), "<|message|>other<|end|><|start|>assistant");
}

#[test]
fn quantize_keeps_the_experts_bits_and_the_unrounded_ramp() {
    let file = converted("gpt-oss", "MXFP4_MOE");
    let specs = [Spec::open(file.path()).unwrap(), spec("gpt-oss/model.gguf")];
    let [ours, theirs] = specs.each_ref().map(|spec| spec.runnable().unwrap());
    assert_eq!((&specs[0].architecture, &ours.shape), (&specs[1].architecture, &theirs.shape));
    let weights = specs.each_ref().map(|spec| Weights::map(spec).unwrap());
    for weight in theirs.weights.iter().filter(|weight| weight.name.contains("_exps")) {
        assert!(values(&weights[0], weight) == values(&weights[1], weight), "{}", weight.name);
        assert_eq!(specs[0].tensor(&weight.name).unwrap().kind, specs[1].tensor(&weight.name).unwrap().kind);
    }

    let file = converted(BF16, "F32");
    let mut engine = load(file.path().to_str().unwrap(), &options(Kernel::Reference, "f32", 64));
    tolerance::F32.assert(&all_logits(&mut engine, &tokens(BF16)), &expected_logits(BF16), "F32");
}
