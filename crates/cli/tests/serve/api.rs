//! Answers, in the API's form. `scripted` says set lines, and `dense` has transformers' logits beside it.

use serde_json::{Value, json};

use crate::server::{CHAT, Server, TEXT, chat, endless, ids, joined, unthinking, with};

#[test]
fn thinking_is_set_apart_and_a_split_character_arrives_whole() {
    let server = Server::start(&["scripted"]);
    let answer = server.ask(CHAT, &chat(json!({"model": "scripted"})));
    let message = json!({"role": "assistant", "content": "7🦀", "refusal": null, "reasoning_content": "sum"});
    assert_eq!(answer["choices"], json!([{"index": 0, "message": message, "logprobs": null, "finish_reason": "stop"}]));
    assert_eq!(answer["usage"]["completion_tokens"], 9);
    assert_eq!(answer["usage"]["completion_tokens_details"]["reasoning_tokens"], 3);

    let chunks = server.stream(CHAT, &chat(json!({"stream_options": {"include_usage": true}})));
    let deltas: Vec<_> = chunks.iter().map(|chunk| chunk["choices"][0]["delta"].clone()).collect();
    let opening = json!({"role": "assistant", "content": ""});
    let expected = json!([opening, {"reasoning_content": "sum"}, {"content": "7"}, {"content": "🦀"}, {}, null]);
    assert_eq!(Value::from(deltas), expected);
    assert_eq!(joined(&chunks, "/finish_reason"), "stop");
    assert_eq!(chunks[5]["usage"]["total_tokens"], answer["usage"]["total_tokens"]);

    let opened = server.ask(CHAT, &chat(json!({"chat_template_kwargs": {"open_think": true}})));
    assert_eq!(opened["choices"][0]["message"], message);
}

#[test]
fn stop_strings_and_limits_end_a_reply() {
    let server = Server::start(&["scripted", "-c", "64"]);
    for (more, content, reason) in [
        (json!({}), "ok END!", "stop"),
        (json!({"stop": "END"}), "ok ", "stop"),
        (json!({"stop": ["x", "END"], "max_completion_tokens": 4}), "ok EN", "length"),
        (json!({"chat_template_kwargs": null, "reasoning_effort": "none", "max_tokens": 1}), "ok", "length"),
    ] {
        let choice = &server.ask(CHAT, &unthinking(more.clone()))["choices"][0];
        assert_eq!([&choice["message"]["content"], &choice["finish_reason"]], [content, reason]);
        let chunks = server.stream(CHAT, &unthinking(more));
        assert_eq!([joined(&chunks, "/delta/content"), joined(&chunks, "/finish_reason")], [content, reason]);
    }
    let filled = &server.ask(TEXT, &endless(json!({})))["choices"][0];
    assert_eq!([&filled["text"], &filled["finish_reason"]], [&"#".repeat(64), "length"]);
    assert_eq!(server.ask(TEXT, &endless(json!({"max_tokens": null})))["choices"][0]["text"], "#".repeat(16));
}

#[test]
fn a_prompt_past_the_context_is_refused_with_both_numbers_before_any_stream() {
    let server = Server::start(&["dense", "-c", "64"]);
    server.ask(TEXT, &json!({"prompt": ids(1, 64)}));
    for (prompt, tokens) in
        [(json!(ids(1, 65)), "65"), (json!("#".repeat(100_000)), "100000"), (json!(ids(1, 50_000)), "50000")]
    {
        let error = server.post(TEXT, &json!({"prompt": prompt, "stream": true})).error(400);
        let message = format!("prompt is too long: {tokens} tokens > 64 maximum");
        assert_eq!([&error["code"], &error["message"]], ["context_length_exceeded", &message]);
    }
}

#[test]
fn log_probabilities_are_those_of_transformers_whatever_the_sampling() {
    let server = Server::start(&["dense", "--kv", "f32", "--kernel", "reference"]);
    let logits = tare_tests::expected_logits("dense");
    let last = &logits[logits.len() - 320..];
    let log_total = last.iter().map(|logit| f64::from(*logit).exp()).sum::<f64>().ln();
    let mut expected: Vec<f64> = last.iter().map(|logit| f64::from(*logit) - log_total).collect();
    let request =
        json!({"prompt": tare_tests::tokens("dense"), "max_tokens": 1, "logprobs": 5, "logit_bias": {"40": 100}});
    let scored = &server.ask(TEXT, &request)["choices"][0]["logprobs"];
    assert!((scored["token_logprobs"][0].as_f64().unwrap() - expected[40]).abs() < 1e-3, "{scored}");
    expected.sort_by(|a, b| b.total_cmp(a));
    let listed = scored["top_logprobs"][0].as_object().unwrap();
    assert_eq!(listed.len(), 6);
    assert!(listed.values().zip(&expected[..5]).all(|(a, b)| (a.as_f64().unwrap() - b).abs() < 1e-3), "{scored}");
}

#[test]
fn greedy_replies_are_those_of_transformers() {
    let server = Server::start(&["dense"]);
    let prompt = tare_tests::tokens("dense");
    for penalty in [1.0, 1.5] {
        let expected = tare_tests::expected_reply("dense", penalty);
        let spelled = server.ask(TEXT, &json!({"prompt": expected, "echo": true, "max_tokens": 0}));
        let request = json!({"prompt": prompt, "temperature": 0, "max_tokens": 24, "repetition_penalty": penalty});
        let answer = server.ask(TEXT, &request);
        assert_eq!(
            answer["choices"][0]["text"],
            spelled["choices"][0]["text"].as_str().unwrap().replace("<|im_end|>", "")
        );
        assert_eq!(answer["usage"]["completion_tokens"], expected.len());
    }
}

#[test]
fn a_seed_repeats_a_reply_and_each_choice_is_its_own() {
    let server = Server::start(&["dense"]);
    let request = json!({"prompt": ["a", "b"], "n": 2, "temperature": 2, "seed": -7, "ignore_eos": true});
    let texts =
        |answer: &Value| [0, 1, 2, 3].map(|index| answer["choices"][index]["text"].as_str().unwrap().to_owned());
    let first = server.ask(TEXT, &request);
    assert_eq!([&first["usage"]["prompt_tokens"], &first["usage"]["completion_tokens"]], [2, 64]);
    assert_ne!(texts(&first)[0], texts(&first)[1]);
    assert_ne!(texts(&first), texts(&server.ask(TEXT, &with(&request, json!({"seed": 7})))));
    let chunks = server.stream(TEXT, &request);
    for (index, text) in texts(&first).iter().enumerate() {
        let own: Vec<_> = chunks.iter().filter(|chunk| chunk["choices"][0]["index"] == index).cloned().collect();
        assert_eq!(&joined(&own, "/text"), text);
    }
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let server = Server::start(&["scripted"]);
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "picture.png"}}]}]);
    let faults = json!({
        "messages": image, "temperature": "warm", "top_p": "high", "n": 0, "max_tokens": 1.5, "seed": 0.5, "stop": [1],
        "logit_bias": {"320": 1}, "top_logprobs": 3, "presence_penalty": 300, "modalities": ["audio"],
        "functions": [{"name": "f"}], "web_search_options": {}, "reasoning_effort": "furious", "mirostat": 2,
        "tool_choice": "required", "stream": "yes", "response_format": "json", "grammar": "root ::= \"a\"",
        "typical_p": 0.9, "use_beam_search": true, "documents": [{"text": "a"}], "enable_thinking": "no",
    });
    for (name, value) in faults.as_object().unwrap() {
        assert_eq!(server.post(CHAT, &chat(json!({name: value}))).error(400)["param"], **name);
    }
    for (name, value) in json!({"suffix": "x", "best_of": 2, "prompt": [320]}).as_object().unwrap() {
        let request = with(&json!({"prompt": "a", "logprobs": 0}), json!({name: value}));
        assert_eq!(server.post(TEXT, &request).error(400)["param"], **name);
    }
    for body in [&b""[..], b"[]", b"{\"prompt\":", b"{\"prompt\": \"\xff\"}", "[".repeat(9999).as_bytes()] {
        assert_eq!(server.send("POST", TEXT, &[], body).error(400)["code"], "invalid_json");
    }
    server.get("/v1/images").error(404);
    server.get(CHAT).error(405);
    server.ask(CHAT, &chat(json!({"store": false, "user": "me", "audio": null, "tools": [], "n": 1})));
}

#[test]
fn any_name_reaches_the_only_model_and_none_of_two() {
    let other = chat(json!({"model": "../dense"}));
    let server = Server::start(&["scripted"]);
    for _ in 0..2 {
        assert_eq!(server.ask(CHAT, &other)["model"], "scripted");
    }
    server.get("/v1/models/dense").error(404);
    assert_eq!(server.log().matches("another model go to scripted").count(), 1);

    let server = Server::start(&["scripted", "dense"]);
    assert_eq!(server.post(CHAT, &other).error(404)["code"], "model_not_found");
    assert_eq!(server.post(CHAT, &chat(json!({}))).error(400)["param"], "model");
}
