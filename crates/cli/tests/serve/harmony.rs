//! gpt-oss's channels and calls, through every API.

use serde_json::{Value, json};

use crate::server::{CHAT, Server, TEXT, chat, format, joined, with};
use crate::structured::{self, one_digit};

/// With this in its prompt, `scripted-harmony` calls `save` with `{"a": 9}`. Without, it says `ok`.
const CUE: &str = "final ok";

#[track_caller]
fn assert_one_digit(text: &Value) {
    structured::assert_one_digit(text.as_str().unwrap());
}

fn offering(function: Value) -> Value {
    let function = with(&json!({"name": "save", "parameters": one_digit()}), function);
    chat(json!({"tools": [{"type": "function", "function": function}]}))
}

#[test]
fn a_chat_has_reasoning_and_then_an_answer_or_a_call() {
    let server = Server::start(&["scripted-harmony"]);
    for request in [chat(json!({})), offering(json!({})), offering(json!({"strict": true}))] {
        let choice = &server.ask(CHAT, &request)["choices"][0];
        let message = &choice["message"];
        assert_eq!(
            [&message["reasoning_content"], &message["content"], &choice["finish_reason"]],
            ["sum", "ok", "stop"]
        );
    }
    let calling = offering(json!({"description": CUE}));
    let choice = &server.ask(CHAT, &calling)["choices"][0];
    assert_eq!([&choice["message"]["reasoning_content"], &choice["finish_reason"]], ["sum", "tool_calls"]);
    assert_eq!(choice["message"]["tool_calls"][0]["function"], json!({"name": "save", "arguments": "{\"a\": 9}"}));
    let chunks = server.stream(CHAT, &calling);
    let streamed = ["reasoning_content", "content", "tool_calls/0/function/name", "tool_calls/0/function/arguments"];
    assert_eq!(streamed.map(|key| joined(&chunks, &format!("/delta/{key}"))), ["sum", "", "save", "{\"a\": 9}"]);

    let unread = server.ask(CHAT, &chat(json!({"reasoning_format": "none"})));
    let spelled = "<|channel|>analysis<|message|>sum<|end|><|start|>assistant<|channel|>final<|message|>ok";
    assert_eq!(unread["choices"][0]["message"]["content"], spelled);
    assert_eq!(server.post(CHAT, &offering(json!({"name": "a b"}))).error(400)["param"], "tools");
}

#[test]
fn messages_and_responses_have_them_too() {
    let server = Server::start(&["scripted-harmony"]);
    let question = json!([{"role": "user", "content": "hi"}]);
    let tools = json!([{"name": "save", "description": CUE, "input_schema": one_digit()}]);
    let request = json!({"messages": question, "max_tokens": 99, "thinking": {"type": "enabled", "budget_tokens": 50}});
    let blocks = server.ask("/v1/messages", &request)["content"].take();
    assert_eq!([&blocks[0]["thinking"], &blocks[1]["text"]], ["sum", "ok"]);
    let answer = server.ask("/v1/messages", &with(&request, json!({"tools": tools})));
    assert_eq!([&answer["content"][1]["name"], &answer["stop_reason"]], ["save", "tool_use"]);
    assert_eq!(answer["content"][1]["input"], json!({"a": 9}));

    let items = server.ask("/v1/responses", &json!({"input": "hi"}))["output"].take();
    assert_eq!([&items[0]["content"][0]["text"], &items[1]["content"][0]["text"]], ["sum", "ok"]);
    let tools =
        json!([{"type": "function", "name": "save", "description": CUE, "parameters": one_digit(), "strict": false}]);
    let items = server.ask("/v1/responses", &json!({"input": "hi", "tools": tools}))["output"].take();
    assert_eq!([&items[1]["name"], &items[1]["arguments"]], ["save", "{\"a\": 9}"]);
}

#[test]
fn the_effort_reaches_the_template_and_no_thinking_is_the_least() {
    let server = Server::start(&["scripted-harmony"]);
    for (more, level) in [
        (json!({}), "medium"),
        (json!({"reasoning_effort": "xhigh"}), "high"),
        (json!({"reasoning": {"effort": "low"}}), "low"),
        (json!({"reasoning_effort": "none"}), "low"),
    ] {
        let tokens =
            server.ask("/tokenize", &with(&json!({"messages": chat(json!({}))["messages"]}), more))["tokens"].take();
        let prompt = server.ask("/detokenize", &json!({"tokens": tokens})).to_string();
        assert!(prompt.contains(&format!("Reasoning: {level}<")), "{prompt}");
    }
}

#[test]
fn a_budget_ends_the_thinking_and_a_message_can_be_continued() {
    let server = Server::start(&["scripted-harmony"]);
    let message =
        server.ask(CHAT, &chat(json!({"reasoning_budget_tokens": 0, "max_tokens": 4})))["choices"][0]["message"].take();
    assert!(message["reasoning_content"].is_null() && message["content"] == "sum", "{message}");

    let begun = json!([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "{\"a\": "}]);
    let answer = server.ask(CHAT, &chat(json!({"messages": begun, "continue_final_message": true})));
    assert_eq!(answer["choices"][0]["message"]["content"], "9}");
}

#[test]
fn thinking_stays_free_before_a_schema_or_a_strict_call() {
    let server = Server::start(&["scripted-harmony"]);
    let message = &server.ask(CHAT, &chat(format(one_digit())))["choices"][0]["message"];
    assert_eq!(message["reasoning_content"], "sum");
    assert_one_digit(&message["content"]);
    let message = &server.ask(CHAT, &offering(json!({"description": CUE, "strict": true})))["choices"][0]["message"];
    assert_eq!(message["reasoning_content"], "sum");
    assert_one_digit(&message["tool_calls"][0]["function"]["arguments"]);
}

#[test]
fn a_schema_and_a_required_call_are_enforced_on_random_weights() {
    let server = Server::start(&["gpt-oss/model.gguf"]);
    for seed in 0..12 {
        let random = json!({"temperature": 2, "seed": seed, "reasoning_budget_tokens": 5, "max_tokens": 200});
        let choice = &server.ask(CHAT, &with(&chat(format(one_digit())), random.clone()))["choices"][0];
        assert_one_digit(&choice["message"]["content"]);
        assert_eq!(choice["finish_reason"], "stop");

        let required = with(&with(&offering(json!({})), random), json!({"tool_choice": "required"}));
        let choice = &server.ask(CHAT, &required)["choices"][0];
        assert_one_digit(&choice["message"]["tool_calls"][0]["function"]["arguments"]);
        assert_eq!(choice["finish_reason"], "tool_calls");
    }
    let raw = with(&json!({"prompt": "a", "max_tokens": 50}), format(one_digit()));
    assert_one_digit(&server.ask(TEXT, &raw)["choices"][0]["text"]);
}
