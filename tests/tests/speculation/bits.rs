//! Every row that a reply draws from has the bits that it has with no guessing.

use std::ops::ControlFlow;

use tare_engine::{CacheType, Draft, Engine, Kernel, Plan, Prompt, Request, Sampling, Split, Tokenizer};
use tare_formats::Weights;
use tare_plan::steps::Fusion;
use tare_shim::Shim;
use tare_tests::{BLOCKS_MODEL, tolerance};

use crate::script::{Script, played, repetitive};
use crate::{builder, drafted_by, options, spec};

/// A reply past two of a tiered type's blocks; its next turn, to the context's end, for a client that reads slowly; and a
/// turn that goes back.
fn conversation() -> [Script; 3] {
    let tokens = repetitive(1, 700);
    let another = [&tokens[..330], &repetitive(2, 90)].concat();
    let slow = Script { pause_at: Some(3), ..Script::new(&tokens, 600) };
    [Script::new(&tokens[..560], 41), slow, Script::new(&another, 345)]
}

fn assert_same_bits(plain: &[Script], guessing: &[Script], case: &str) {
    for (turn, (plain, guessing)) in plain.iter().zip(guessing).enumerate() {
        assert_eq!(plain.drawn, plain.tokens.len() - plain.prompt_tokens + 1);
        assert!(plain.bits() == guessing.bits(), "{case}, turn {turn}");
        assert_eq!(plain.guesses.drafted_tokens, 0);
    }
}

fn assert_some_kept_and_some_not(script: &Script, case: &str) {
    let guesses = script.guesses;
    assert!((1..guesses.drafted_tokens).contains(&guesses.accepted_tokens), "{case}: {guesses:?}");
}

#[test]
fn with_every_cache_type() {
    let names = CacheType::ALL.iter().map(CacheType::to_string).chain(["t4/q8_0".into(), "f16/t3".into()]);
    for cache in names {
        for model in [BLOCKS_MODEL, "hybrid", "flash-next"] {
            let spec = spec(model);
            let builder = builder(&spec).options(options(Kernel::Auto, &cache));
            let plain = played(builder.load().unwrap(), &conversation());
            let guessing = played(builder.draft(Draft::Ngram).draft_tokens(11).load().unwrap(), &conversation());
            assert_same_bits(&plain, &guessing, &format!("{model} {cache}"));
            guessing.iter().for_each(|turn| assert_some_kept_and_some_not(turn, &format!("{model} {cache}")));
        }
    }
}

#[test]
fn on_every_cpu_kernel() {
    let script = [Script::new(&repetitive(3, 150), 30)];
    for kernel in Kernel::available().filter(|&kernel| kernel != Kernel::Reference) {
        for model in
            ["dense", "moe", "llama", "fp8", "rare-blocks/model.gguf", "hybrid-moe", "next/model.gguf", "qwen4"]
        {
            let spec = spec(model);
            let builder = builder(&spec).options(options(kernel, "f16"));
            let plain = played(builder.load().unwrap(), &script);
            for tokens in [1, 3, 17] {
                let guessing =
                    played(builder.clone().draft(Draft::Ngram).draft_tokens(tokens).load().unwrap(), &script);
                assert_same_bits(&plain, &guessing, &format!("{model} {kernel} {tokens}"));
                assert_some_kept_and_some_not(&guessing[0], model);
            }
        }
    }
}

#[test]
fn with_every_drafter_and_with_the_count_left_open() {
    for model in ["predictor", "predictor-moe/model.gguf"] {
        let spec = spec(model);
        let plain = played(builder(&spec).load().unwrap(), &conversation());
        for draft in [Draft::Auto, Draft::PredictionLayer, drafted_by("hybrid"), drafted_by("window")] {
            let open = builder(&spec).draft(draft);
            assert_same_bits(&plain, &played(open.load().unwrap(), &conversation()), model);
            let fixed = played(open.draft_tokens(2).load().unwrap(), &conversation());
            assert_same_bits(&plain, &fixed, model);
            assert!(fixed.iter().all(|turn| turn.guesses.drafted_tokens > turn.drawn), "{model}");
        }
    }
}

#[test]
fn a_ring_takes_guesses_until_it_is_full() {
    let spec = spec("mistral");
    let script = [Script::new(&[[5, 6, 5, 6, 7].repeat(3), repetitive(4, 40)].concat(), 3)];
    let guessing = played(builder(&spec).draft(Draft::Ngram).draft_tokens(9).load().unwrap(), &script);
    assert_same_bits(&played(builder(&spec).load().unwrap(), &script), &guessing, "a ring");
    assert_some_kept_and_some_not(&guessing[0], "a ring");
}

fn planned(model: &str, kernel: Kernel, gpu: Option<Split>, fusions: &[Fusion], draft: &Draft) -> Engine {
    let spec = spec(model);
    let mut settings = options(kernel, "f32").settings;
    settings.gpu = gpu;
    settings.draft = draft.clone();
    settings.draft_tokens = Some(4);
    let plan = Plan::fused_by(&spec, &settings, fusions).unwrap();
    let driver = (kernel == Kernel::Tuned).then(|| Box::new(Shim::default()) as _);
    let engine = Engine::from_plan(plan, &Weights::map(&spec).unwrap(), kernel, driver).unwrap();
    assert_eq!(engine.fallback(), None);
    engine
}

#[test]
fn a_recurrent_state_that_no_fusion_covers_is_taken_back_too() {
    let script = [Script::new(&repetitive(5, 120), 30)];
    let [plain, guessing] =
        [Draft::Off, Draft::Ngram].map(|draft| played(planned("hybrid", Kernel::Auto, None, &[], &draft), &script));
    assert_same_bits(&plain, &guessing, "unfused");
    assert_some_kept_and_some_not(&guessing[0], "unfused");
}

#[test]
fn other_back_ends_check_guesses_within_rounding() {
    let script = [Script::new(&repetitive(5, 56), 26)];
    let shared = Split { gpu_layers: Some(2), ..Split::default() };
    let cases = [
        (Kernel::Reference, None, tolerance::F32),
        (Kernel::Portable, Some(shared), tolerance::HALF),
        (Kernel::Tuned, Some(Split::default()), tolerance::HALF),
    ];
    for (kernel, gpu, tolerance) in cases {
        let [plain, guessing] = [Draft::Off, Draft::Ngram]
            .map(|draft| played(planned("hybrid", kernel, gpu, &Fusion::ALL, &draft), &script).remove(0));
        tolerance.assert(&guessing.rows, &plain.rows, &kernel.to_string());
        assert_some_kept_and_some_not(&guessing, &kernel.to_string());
    }
}

#[test]
fn a_seed_gives_the_same_reply_at_any_temperature_and_with_penalties() {
    for model in ["dense", "hybrid-moe"] {
        let spec = spec(model);
        let tokenizer = Tokenizer::load(&spec).unwrap();
        let prompt: Prompt = tokenizer.with_start(repetitive(6, 60));
        let mut plain = builder(&spec).load().unwrap();
        let mut guessing = builder(&spec).draft(drafted_by(model)).draft_tokens(5).load().unwrap();
        let mut sequences = [&plain, &guessing].map(|engine| engine.sequence().unwrap());
        let mut all = tare_engine::Guesses::default();
        for (seed, temperature) in (0..12).zip([0.0, 0.3, 0.8, 1.5].into_iter().cycle()) {
            let penalty = (seed % 3) as f32 * 0.2;
            let sampling = Sampling {
                temperature,
                top_k: 4,
                seed: Some(seed),
                repetition_penalty: 1.0 + penalty,
                frequency_penalty: penalty,
                ..Sampling::default()
            };
            let request = Request { sampling, max_tokens: Some(50 + seed as usize), ..Request::default() };
            // Odd seeds are cancelled part of the way.
            let reply = |engine: &mut Engine, sequence: &mut _| {
                let mut calls = 0;
                let on_text = |_: &_| {
                    calls += 1;
                    if seed % 2 == 1 && calls == 20 + seed { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
                };
                engine.generate_counting_guesses(sequence, &tokenizer, &prompt, &request, on_text).unwrap()
            };
            let (expected, _) = reply(&mut plain, &mut sequences[0]);
            let (found, guesses) = reply(&mut guessing, &mut sequences[1]);
            assert_eq!((found.reply, found.decode.tokens), (expected.reply, expected.decode.tokens), "{model} {seed}");
            assert_eq!(sequences[0].tokens(), sequences[1].tokens());
            all += guesses;
        }
        assert!((50..all.drafted_tokens).contains(&all.accepted_tokens), "{all:?}");
    }
}
