//! Requests as the clients of llama.cpp, vLLM and Ollama send them. `scripted` thinks `sum` and says `7🦀`, or without
//! thinking says `ok END!`.

use serde_json::{Value, json};

use crate::server::{CHAT, Server, TEXT, chat, endless, ids, unthinking, with};

fn said(server: &Server, request: &Value) -> [String; 3] {
    let choice = server.ask(CHAT, request)["choices"][0].take();
    let parts = [&choice["message"]["reasoning_content"], &choice["message"]["content"], &choice["finish_reason"]];
    parts.map(|part| part.as_str().unwrap_or_default().into())
}

fn text(server: &Server, request: &Value) -> String {
    server.ask(TEXT, request)["choices"][0]["text"].as_str().unwrap().into()
}

#[test]
fn each_spelling_means_what_it_means_elsewhere() {
    let server = Server::start(&["scripted"]);
    let (thought, plain) = (["sum", "7🦀", "stop"], ["", "ok END!", "stop"]);
    for (more, expected) in [
        (json!({"max_tokens": -1, "n_predict": -1, "seed": -1, "top_k": -1, "model": "", "stop": [null, ""]}), thought),
        (json!({"keep_alive": "5m", "store": true, "stream_options": {"continuous_usage_stats": true}}), thought),
        (json!({"mirostat": 0, "typical_p": 1.0, "grammar": "", "functions": [], "response_format": {}}), thought),
        (
            json!({"temperature": -1, "top_p": "0.9", "n": 1.0, "logit_bias": [], "tool_choice": {"type": "auto"}}),
            thought,
        ),
        (json!({"reasoning_effort": "low"}), thought),
        (json!({"reasoning_effort": "High", "think": true}), thought),
        (json!({"enable_thinking": false}), plain),
        (json!({"think": false}), plain),
        (json!({"reasoning": {"effort": "none"}}), plain),
        (json!({"thinking": {"type": "disabled"}}), plain),
        (json!({"enable_thinking": false, "chat_template_kwargs": {"enable_thinking": true}}), thought),
        (json!({"max_tokens": 2.0}), ["sum", "", "length"]),
        (json!({"options": {"num_predict": 2, "num_ctx": 8192}}), ["sum", "", "length"]),
        (json!({"max_tokens": 0}), ["", "", "length"]),
        (json!({"include_reasoning": false}), ["", "7🦀", "stop"]),
        (json!({"reasoning_format": "none"}), ["", "<think>sum</think>7🦀", "stop"]),
        (json!({"thinking_token_budget": 0}), ["", "7🦀", "stop"]),
        (json!({"stop": "</think>"}), ["sum", "", "stop"]),
        (json!({"stop_token_ids": [306]}), ["sum", "", "stop"]),
        (json!({"think": false, "stop": "EN", "include_stop_str_in_output": true}), ["", "ok EN", "stop"]),
        (json!({"think": false, "logit_bias": [["E", false], ["!", 1000]], "max_tokens": 2}), ["", "!!", "length"]),
    ] {
        assert_eq!(said(&server, &chat(more.clone())), expected, "{more}");
    }
    let longer = server.ask(CHAT, &unthinking(json!({"min_tokens": 12, "max_tokens": 12})));
    assert_eq!(longer["usage"]["completion_tokens"], 12);
}

#[test]
fn a_stop_string_that_is_a_special_token_stops() {
    let server = Server::start(&["scripted"]);
    let opener = endless(json!({"logit_bias": {"303": 100}, "max_tokens": 2}));
    for (more, expected, reason) in [
        (json!({}), "", "length"),
        (json!({"stop": "<|im_start|>"}), "", "stop"),
        (json!({"stop": "<|im_start|><|im_start|>"}), "", "stop"),
        (json!({"skip_special_tokens": false}), "<|im_start|><|im_start|>", "length"),
    ] {
        let choice = &server.ask(TEXT, &with(&opener, more))["choices"][0];
        assert_eq!([&choice["text"], &choice["finish_reason"]], [expected, reason]);
    }
}

#[test]
fn a_final_message_goes_on() {
    let server = Server::start(&["scripted"]);
    let messages = json!([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ok E"}]);
    let request = chat(json!({"messages": messages, "continue_final_message": true}));
    assert_eq!(said(&server, &request), ["", "ND!", "stop"]);
    assert_eq!(said(&server, &with(&request, json!({"add_generation_prompt": false}))), ["", "ND!", "stop"]);
    let both = with(&request, json!({"add_generation_prompt": true}));
    assert_eq!(server.post(CHAT, &both).error(400)["param"], "continue_final_message");
}

#[test]
fn a_history_goes_on_whatever_it_holds() {
    let server = Server::start(&["scripted"]);
    let prompt_tokens =
        |body: &str| server.send("POST", CHAT, &[], body.as_bytes()).json()["usage"]["prompt_tokens"].as_u64();
    let history = |arguments: &str, result: &str| {
        let call = format!(
            r#"{{"role": "assistant", "tool_calls": [{{"function": {{"name": "f", "arguments": {arguments}}}}}]}}"#
        );
        format!(r#"{{"messages": [{call}, {{"role": "tool", "content": {result}}}]}}"#)
    };
    for (odd, clean) in [
        (history(r#""""#, "null"), history(r#""{}""#, r#""""#)),
        (history("{}", r#""\ud83e \\ud83e \ud83e\udd80""#), history("{}", "\"\u{fffd} \\\\ud83e 🦀\"")),
        (format!("\u{feff}{}", history("{}", "7")), history("{}", r#""7""#)),
    ] {
        assert!(prompt_tokens(&clean).is_some() && prompt_tokens(&odd) == prompt_tokens(&clean), "{odd}");
    }
}

#[test]
fn penalties_and_seeds_follow_llama_cpp() {
    let server = Server::start(&["dense"]);
    let greedy = json!({"prompt": tare_tests::tokens("dense"), "temperature": 0, "max_tokens": 24});
    let reply = |more| text(&server, &with(&greedy, more));
    let (free, penalised) = (reply(json!({})), reply(json!({"repetition_penalty": 1.5})));
    assert_ne!(free, penalised);
    for (window, expected) in
        [(Value::Null, &penalised), (json!(-1), &penalised), (json!(100), &penalised), (json!(0), &free)]
    {
        assert_eq!(&reply(json!({"repeat_penalty": 1.5, "repeat_last_n": window})), expected, "{window}");
    }
    let random = json!({"temperature": 5, "top_k": 0, "seed": -1, "ignore_eos": true});
    assert_ne!(reply(random.clone()), reply(random));
}

#[test]
fn a_reply_is_held_to_any_servers_field_for_its_form() {
    let server = Server::start(&["dense"]);
    let schema = json!({"const": "a/b"});
    for (more, expected) in [
        (json!({"json_schema": schema}), "\"a/b\""),
        (json!({"format": schema, "response_format": {"type": "json_object"}}), "\"a/b\""),
        (json!({"response_format": {"type": "json_object", "schema": schema}}), "\"a/b\""),
        (json!({"guided_json": schema.to_string()}), "\"a/b\""),
        (json!({"structured_outputs": {"json": schema}}), "\"a/b\""),
        (json!({"structured_outputs": {"regex": "a/b{2}"}}), "a/bb"),
        (json!({"guided_choice": ["a \"b\""]}), "a \"b\""),
    ] {
        assert_eq!(said(&server, &unthinking(more.clone()))[1], expected, "{more}");
        assert_eq!(text(&server, &with(&json!({"prompt": "a"}), more)), expected);
    }
    assert_eq!(
        server.post(CHAT, &chat(json!({"json_schema": schema, "guided_regex": "a"}))).error(400)["param"],
        "guided_regex"
    );
}

#[test]
fn each_prompt_has_the_whole_context_and_may_mix_text_with_ids() {
    let server = Server::start(&["dense", "-c", "4096"]);
    let prompts: Vec<_> = (0..128).map(|seed| ids(seed, 170)).collect();
    assert_eq!(server.ask(TEXT, &json!({"prompt": prompts, "max_tokens": 1}))["usage"]["prompt_tokens"], 128 * 170);
    let echoed = server.ask(TEXT, &json!({"prompt": [["a", 305, "b"], "c", [306]], "echo": true, "max_tokens": 0}));
    assert_eq!([0, 1, 2].map(|index| &echoed["choices"][index]["text"]), ["a<think>b", "c", "</think>"]);
    for prompt in [json!(7), json!([1, -1, 2]), json!({"a": 1}), json!([[[1]]]), json!([1, [2]]), json!([])] {
        assert_eq!(server.post(TEXT, &json!({"prompt": prompt})).error(400)["param"], "prompt", "{prompt}");
    }
}

#[test]
fn a_prefix_is_reused_only_under_the_same_salt() {
    let server = Server::start(&["dense", "--slots", "1"]);
    let cached = |salt: Value| {
        let answer = server.ask(TEXT, &json!({"prompt": ids(1, 50), "max_tokens": 1, "cache_salt": salt}));
        answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };
    assert_eq!([json!("a"), json!("a"), json!("b"), Value::Null].map(cached), [0, 50, 0, 0]);
}
