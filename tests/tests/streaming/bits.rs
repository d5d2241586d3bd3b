use std::sync::Arc;

use serde_json::json;
use tare_engine::{
    Answer, CpuExperts, Draft, Engine, Kernel, Options, Prompt, Request, Scheduler, Spec, Split, Streaming, Tokenizer,
};
use tare_formats::Weights;
use tare_plan::Plan;
use tare_tests::experts::many_experts;
use tare_tests::{GPT_OSS_MODELS, QWEN4_MODELS, fixtures};

use crate::{bits, builder, options, streamed, tokens};

#[test]
fn every_format_gives_the_bits_of_the_mapped_file() {
    let checkpoints = ["moe", "moe-step", "moe-tied", "fp8", "hybrid-moe", "hybrid-fp8", "next"];
    let ggufs = ["moe-tied/model.gguf", "blocks/model.gguf", "next/model.gguf"];
    for model in [&checkpoints[..], &ggufs, &QWEN4_MODELS[..3], &GPT_OSS_MODELS].concat() {
        let spec = Spec::open(fixtures().join(model)).unwrap();
        let expected = bits(&mut builder(&spec).load().unwrap(), 41);
        for share in [0.0, 0.7, 1.0] {
            let mut engine = streamed(&builder(&spec), share).load().unwrap();
            assert!(bits(&mut engine, 41) == expected, "{model}, {share}");
            assert!(engine.expert_reads().misses > 0, "{model}");
        }
    }
}

#[test]
fn any_size_of_cache_and_of_pass_gives_the_same_bits() {
    let mut passes = Vec::new();
    for (fixture, cache) in [("moe", "f16"), ("moe", "t4"), ("hybrid-moe", "f16")] {
        let model = many_experts(fixture, json!({"moe_intermediate_size": 128}));
        let spec = Spec::open(model.path()).unwrap();
        let builder = builder(&spec).cache(cache.parse().unwrap(), cache.parse().unwrap());
        // Its last chunk has one token, whose attention rounds otherwise.
        let expected = bits(&mut builder.load().unwrap(), 16 * 20 + 1);
        for share in [0.0, 0.1, 0.5, 0.9, 1.0] {
            let mut engine = streamed(&builder, share).load().unwrap();
            assert!(bits(&mut engine, 16 * 20 + 1) == expected, "{fixture}, {cache}, {share}");
            passes.push(engine.plan().pass_tokens());
        }
    }
    assert!(passes.contains(&16) && passes.iter().any(|&tokens| tokens > 32), "{passes:?}");
}

#[test]
fn experts_that_no_fusion_covers_stream_too() {
    let model = many_experts("moe", json!({}));
    let spec = Spec::open(model.path()).unwrap();
    let weights = Weights::map(&spec).unwrap();
    let admitted = streamed(&builder(&spec), 0.0).admit().unwrap().plan().clone();
    let streaming = Plan::fused_by(&spec, &admitted.settings, &[]).unwrap();
    let mapped = streaming.changed(|settings| settings.streaming = Streaming::Off).unwrap();
    let [found, expected] =
        [streaming, mapped].map(|plan| bits(&mut Engine::from_plan(plan, &weights, Kernel::Auto, None).unwrap(), 41));
    assert!(found == expected);
}

#[test]
fn experts_beside_a_gpu_stream_and_are_never_lent_to_it() {
    let model = many_experts("moe", json!({}));
    let spec = Spec::open(model.path()).unwrap();
    let weights = Weights::map(&spec).unwrap();
    for (layers, cpu_moe) in [(None, true), (Some(1), false)] {
        let mut options = Options { kernel: Kernel::Portable, ..options() };
        options.settings.gpu =
            Some(Split { gpu_layers: layers, cpu_experts: if cpu_moe { CpuExperts::All } else { CpuExperts::None } });
        let builder = builder(&spec).options(options).chunk_tokens(16);
        let plans = [streamed(&builder, 0.3), builder].map(|it| it.admit().unwrap().plan().clone());
        let on_shim = |plan: &Plan| {
            Engine::from_plan(plan.clone(), &weights, Kernel::Tuned, Some(Box::new(tare_shim::Shim::default())))
                .unwrap()
        };
        let [mut streaming, mut mapped] = plans.each_ref().map(on_shim);
        assert!(bits(&mut streaming, 20) == bits(&mut mapped, 20), "{layers:?}");
        assert!(streaming.kernel() == Kernel::Tuned && streaming.expert_reads().misses > 0);

        let longer = |plan: &Plan| plan.with(&tare_engine::Settings { chunk_tokens: 400, ..plan.settings.clone() });
        let mut engine = on_shim(&longer(&plans[0]).unwrap());
        let mut sequence = engine.sequence().unwrap();
        engine.feed(&mut sequence, &tokens(tare_plan::GpuScratch::BORROWING_TOKENS)).unwrap();
        assert!(engine.prompt_reads().misses >= 40, "{:?}", engine.prompt_reads());
    }
}

#[test]
fn several_conversations_and_guesses_give_the_same_replies() {
    let mixture = many_experts("moe", json!({"moe_intermediate_size": 128}));
    let small = Draft::Model(Arc::new(Spec::open(fixtures().join("dense")).unwrap()));
    let predictor = fixtures().join("predictor-moe");
    for (model, draft) in [(mixture.path(), small), (&predictor, Draft::PredictionLayer)] {
        let spec = Spec::open(model).unwrap();
        let tokenizer = Tokenizer::load(&spec).unwrap();
        let builder = builder(&spec).slots(3).draft(draft).draft_tokens(3);
        let [found, expected] = [streamed(&builder, 0.4), builder].map(|builder| {
            let mut scheduler = Scheduler::new(builder.load().unwrap()).unwrap();
            for (id, length) in [(0, 97), (1, 5), (2, 49), (3, 30)] {
                let request = Request { max_tokens: Some(10 + 10 * id), ..Request::default() };
                let prompt = Prompt { tokens: tokens(length), ..tokenizer.raw_prompt("a").unwrap() };
                scheduler.submit(Answer::new(id, &tokenizer, prompt, &request, 400).unwrap());
            }
            while !scheduler.is_idle() {
                scheduler.step();
            }
            let replies = std::iter::from_fn(|| scheduler.take_ended()).map(|it| it.into_reply().unwrap().tokens);
            std::collections::BTreeSet::from_iter(replies)
        });
        assert!(found.len() == 4 && found == expected);
    }
}
