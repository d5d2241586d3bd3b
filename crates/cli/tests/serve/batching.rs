//! Neither company nor an earlier request changes an answer.

use serde_json::{Value, json};

use crate::server::{CHAT, Server, TEXT, chat, ids, with};

/// With log probabilities, which show a difference in any bit of the logits.
fn greedy(prompt: &[usize]) -> Value {
    json!({"prompt": prompt, "temperature": 0, "max_tokens": 24, "logprobs": 1, "ignore_eos": true})
}

fn cached(answer: &Value) -> u64 {
    answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

#[test]
fn an_answer_is_the_same_alone_and_in_a_batch() {
    for model in ["dense", "moe"] {
        let server = Server::start(&[model, "--slots", "4", "--chunk", "48", "--device", "cpu", "--draft", "off"]);
        let more = json!({"max_tokens": 300, "cache_prompt": false});
        let requests = [(1, 5), (1, 5), (2, 700), (3, 49), (4, 1), (5, 200)];
        let requests = requests.map(|(seed, count)| with(&greedy(&ids(seed, count)), more.clone()));
        let alone = requests.each_ref().map(|request| server.ask(TEXT, request)["choices"].take());
        let steps_alone = server.metric("tare_decode_steps_total");
        let together = std::thread::scope(|scope| {
            let asking = requests.each_ref().map(|request| scope.spawn(|| server.ask(TEXT, request)["choices"].take()));
            asking.map(|thread| thread.join().unwrap())
        });
        assert!(alone == together, "{model}");
        assert_eq!(steps_alone, 6.0 * 299.0);
        assert!(server.metric("tare_decode_steps_total") < 2.0 * steps_alone, "no step was shared");
    }
}

#[test]
fn a_row_that_is_not_finite_fails_only_its_own_request() {
    let model = tare_tests::planted::Planted::with_poisoned_token("moe", 299);
    let server = Server::start(&[model.path.to_str().unwrap(), "--slots", "2", "--device", "cpu"]);
    let sound = with(&greedy(&[1, 2, 3]), json!({"max_tokens": 3000, "logit_bias": {"299": -100}}));
    let poisoned = with(&greedy(&[1, 2, 3]), json!({"logit_bias": {"299": 100}}));
    let alone = server.ask(TEXT, &sound)["choices"].take();
    std::thread::scope(|scope| {
        let asking = scope.spawn(|| server.ask(TEXT, &sound)["choices"].take());
        while !asking.is_finished() {
            assert!(server.post(TEXT, &poisoned).error(500)["message"].as_str().unwrap().contains("not finite"));
        }
        assert!(asking.join().unwrap() == alone);
    });
}

#[test]
fn a_a_b_a_and_a_prefix_of_a_each_match_a_fresh_process() {
    for cache in ["f16", "q8_0"] {
        let start = || Server::start(&["dense", "--slots", "1", "--kv", cache, "--device", "cpu"]);
        let (server, a) = (start(), ids(1, 150));
        let b = [&a[..70], &ids(2, 30)].concat();
        for (prompt, reused) in [(&a[..], 0), (&a, 150), (&b, 64), (&a, 128), (&a[..110], 96), (&a[..9], 0)] {
            let answer = server.ask(TEXT, &greedy(prompt));
            assert_eq!(cached(&answer), reused);
            assert_eq!(answer["choices"], start().ask(TEXT, &greedy(prompt))["choices"], "{cache}, {reused} reused");
        }
    }
}

#[test]
fn a_prefix_is_reused_with_every_cache_type() {
    for cache in tare_plan::CacheType::ALL.iter().map(ToString::to_string) {
        let server = Server::start(&["dense", "--slots", "1", "--kv", &cache, "--device", "cpu"]);
        let start = ids(1, 400);
        let (longer, fork) = ([&start[..], &ids(2, 100)].concat(), [&start[..230], &ids(3, 50)].concat());
        let first_logprob = |answer: &Value| answer["choices"][0]["logprobs"]["token_logprobs"][0].as_f64().unwrap();
        // A tiered cache is cut where a rounded block ends: after its first 12 tokens and three blocks of 64.
        for (prompt, reused) in [(longer, 400), (fork, if cache.starts_with('t') { 204 } else { 224 })] {
            server.ask(TEXT, &with(&greedy(&start), json!({"cache_prompt": false})));
            let reusing = server.ask(TEXT, &greedy(&prompt));
            let afresh = server.ask(TEXT, &with(&greedy(&prompt), json!({"cache_prompt": false})));
            assert_eq!((cached(&reusing), cached(&afresh)), (reused, 0), "{cache}");
            let error = (first_logprob(&reusing) - first_logprob(&afresh)).abs();
            assert!(error < if cache.starts_with('t') { 0.3 } else { 0.02 }, "{cache}: {error}");
        }
    }
}

#[test]
fn two_conversations_each_keep_their_slot() {
    let server = Server::start(&["scripted", "--slots", "2"]);
    let mut conversations =
        ["one key", "the cache"].map(|opening| (vec![json!({"role": "user", "content": opening})], 0));
    for _ in 0..3 {
        for (messages, asked) in &mut conversations {
            let answer = server.ask(CHAT, &chat(json!({"messages": messages})));
            assert_eq!(cached(&answer), *asked);
            *asked = answer["usage"]["prompt_tokens"].as_u64().unwrap();
            messages.extend([answer["choices"][0]["message"].clone(), json!({"role": "user", "content": "and?"})]);
        }
    }
}
