use std::ops::ControlFlow;

use tare_engine::{Completion, Engine, Feed, Generation, Kernel, Request, Sampling, Sequence, Stop};
use tare_tests::{expected_reply, tokens};
use tare_text::{Chat, Delta, Prompt, Tokenizer};

use crate::{load, options, spec};

struct Session {
    engine: Engine,
    sequence: Sequence,
    tokenizer: Tokenizer,
    deltas: Vec<Delta>,
}

impl Session {
    fn new(model: &str, cache: &str) -> Self {
        let engine = load(model, &options(Kernel::fastest_in_f32(), cache));
        let tokenizer = Tokenizer::load(&spec(model)).unwrap();
        Self { sequence: engine.sequence().unwrap(), engine, tokenizer, deltas: Vec::new() }
    }

    fn ask(&mut self, prompt: &Prompt, request: &Request) -> Completion {
        self.deltas.clear();
        let keep = |delta: &Delta| {
            self.deltas.push(delta.clone());
            ControlFlow::Continue(())
        };
        self.engine.generate(&mut self.sequence, &self.tokenizer, prompt, request, keep).unwrap()
    }
}

fn at_most(tokens: usize) -> Request {
    Request { max_tokens: Some(tokens), ..Request::default() }
}

#[test]
fn greedy_replies_are_transformers_with_and_without_a_penalty() {
    for model in ["dense", "dense/model.gguf", "moe"] {
        for repetition_penalty in [1.0, 1.5] {
            let request = Request { sampling: Sampling { repetition_penalty, ..Sampling::default() }, ..at_most(24) };
            let reply = Session::new(model, "f32").ask(&tokens(model).into(), &request).reply;
            assert_eq!(reply.tokens, expected_reply(model, repetition_penalty), "{model}");
        }
    }
}

#[test]
fn a_reused_cache_answers_as_a_fresh_one() {
    let a = tokens("moe");
    let b = [&a[..10], &[1, 2, 3]].concat();
    for cache in ["f32", "f16", "q8_0"] {
        let mut reused = Session::new("moe", cache);
        for (prompt, cached) in [(&a[..], 0), (&a, 40), (&b, 10), (&a, 10), (&a[..17], 16)] {
            let prompt = prompt.to_vec().into();
            let completion = reused.ask(&prompt, &at_most(8));
            assert_eq!(completion.cached_tokens, cached);
            assert_eq!(completion.reply, Session::new("moe", cache).ask(&prompt, &at_most(8)).reply, "{cache}");
        }
    }
}

#[test]
fn generations_can_share_a_batch() {
    let mut options = options(Kernel::fastest_in_f32(), "f32");
    options.settings.slots = 2;
    let (mut engine, tokenizer) = (load("moe", &options), Tokenizer::load(&spec("moe")).unwrap());
    let (prompt, penalties) = (Prompt::from(tokens("moe")), [1.0, 1.5]);
    let mut requests = penalties.map(|repetition_penalty| {
        let request = Request { sampling: Sampling { repetition_penalty, ..Sampling::default() }, ..at_most(24) };
        let generation = Generation::new(&prompt, &request, 128).unwrap();
        (engine.sequence().unwrap(), prompt.tokens.clone(), generation)
    });
    while !requests[0].1.is_empty() {
        let mut feeds = requests.each_mut().map(|(sequence, tokens, _)| Feed { sequence, tokens });
        let logits = engine.step(&mut feeds).unwrap();
        for ((_, next, generation), row) in requests.iter_mut().zip(logits.chunks_mut(320)) {
            generation.accept(&tokenizer, row).unwrap();
            *next = generation.next_token().into_iter().collect();
        }
    }
    let replies = requests.map(|(_, _, generation)| generation.into_reply().tokens);
    assert_eq!(replies, penalties.map(|penalty| expected_reply("moe", penalty)));
}

#[test]
fn thinking_streams_apart_whoever_opens_the_block() {
    let mut session = Session::new("scripted", "f16");
    for template_opens in [false, true] {
        let mut chat = Chat::user("3 + 4?");
        chat.variables.insert("open_think".into(), template_opens.into());
        let reply = session.ask(&session.tokenizer.chat_prompt(&chat).unwrap(), &Request::default()).reply;
        assert_eq!((&*reply.reasoning, &*reply.content, reply.stop), ("sum", "7🦀", Stop::EndToken));
        let pieces = session.deltas.iter().filter(|delta| !delta.is_empty());
        let pieces: Vec<_> = pieces.map(|delta| (&*delta.reasoning, &*delta.content)).collect();
        assert_eq!(pieces, [("sum", ""), ("", "7"), ("", "🦀")]);
    }
}

#[test]
fn each_ending_has_its_reason() {
    let mut session = Session::new("scripted", "f16");
    let stop = vec!["END".to_owned()];
    for (prompt, request, content, reason) in [
        ("\n\n", Request::default(), "ok END!", Stop::EndToken),
        ("\n\n", Request { stop: stop.clone(), ..Request::default() }, "ok ", Stop::StopString),
        ("\n\n", Request { stop, ..at_most(4) }, "ok EN", Stop::MaxTokens),
        ("\n\n", at_most(0), "", Stop::MaxTokens),
        (&"#".repeat(126), at_most(50), "###", Stop::ContextFull),
        (&"#".repeat(128), Request::default(), "#", Stop::ContextFull),
    ] {
        let reply = session.ask(&session.tokenizer.raw_prompt(prompt).unwrap(), &request).reply;
        assert_eq!((&*reply.content, reply.stop), (content, reason));
    }
}

#[test]
fn the_caller_can_cancel() {
    let Session { mut engine, mut sequence, tokenizer, .. } = Session::new("scripted", "f16");
    let (prompt, request) = (tokenizer.raw_prompt("#").unwrap(), Request::default());
    let reply =
        engine.generate(&mut sequence, &tokenizer, &prompt, &request, |_| ControlFlow::Break(())).unwrap().reply;
    assert_eq!((&*reply.content, reply.stop), ("#", Stop::Cancelled));
}

#[test]
fn log_probabilities_are_the_models_own_whatever_steers_the_reply() {
    let prompt = tokens("dense");
    let expected = tare_tests::expected_logits("dense");
    let last = &expected[expected.len() - expected.len() / prompt.len()..];
    let log_total = last.iter().map(|logit| logit.exp()).sum::<f32>().ln();
    let sampling = Sampling { logit_bias: vec![(7, 1000.0)], top_logprobs: Some(1), ..Sampling::default() };
    let reply = Session::new("dense", "f32").ask(&prompt.into(), &Request { sampling, ..at_most(3) }).reply;
    assert_eq!((&reply.tokens[..], reply.logprobs.len()), (&[7; 3][..], 3));
    assert!((reply.logprobs[0].drawn.1 - (last[7] - log_total)).abs() < 1e-3, "{:?}", reply.logprobs[0]);
    assert_eq!(reply.logprobs[0].likeliest[0].0, expected_reply("dense", 1.0)[0]);
}

#[test]
fn a_reply_keeps_to_its_least_length_and_to_its_grammar() {
    let mut session = Session::new("dense", "f32");
    let prompt = tokens("dense").into();
    let eager = vec![(session.tokenizer.end_tokens()[0], 1000.0)];
    let sampling = Sampling { logit_bias: eager, min_tokens: 5, ..Sampling::default() };
    let reply = session.ask(&prompt, &Request { sampling, ..at_most(20) }).reply;
    assert_eq!((reply.tokens.len(), reply.stop), (6, Stop::EndToken));

    let grammars = tare_engine::Grammars::new(&session.tokenizer, session.engine.vocab()).unwrap();
    let grammar = Some(grammars.json_schema(serde_json::json!({"const": [1, "ü"]})).unwrap());
    let reply =
        session.ask(&prompt, &Request { sampling: Sampling { grammar, ..Sampling::default() }, ..at_most(20) }).reply;
    assert_eq!((&*reply.content, reply.stop), (r#"[1, "ü"]"#, Stop::EndToken));
}
