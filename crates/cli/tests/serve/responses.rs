//! `/v1/responses`. `scripted` thinks `sum` and says `7🦀`, or without thinking says `ok END!`.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::dialects::{RESPONSES, assert_last_prompt, events, gathered, outline, roomy_server, strict_server};
use crate::server::{Server, with};
use crate::structured::caller;

fn request(more: Value) -> Value {
    with(&json!({"input": "hi", "temperature": 0}), more)
}

fn unthinking(more: Value) -> Value {
    with(&request(json!({"reasoning": {"effort": "none"}})), more)
}

/// The finished response of a stream, whose events must be in sequence and have given each item whole.
#[track_caller]
fn finished(events: &[Value]) -> &Value {
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));
    let response = &events.last().unwrap()["response"];
    let done = events.iter().filter(|event| event["type"] == "response.output_item.done");
    assert_eq!(done.map(|event| event["item"].clone()).collect::<Value>(), response["output"]);
    response
}

#[test]
fn thinking_and_text_are_items_whole_and_streamed() {
    let server = Server::start(&["scripted"]);
    let request = request(json!({"instructions": "Add.", "store": false, "include": ["reasoning.encrypted_content"]}));
    let events = events(&server, RESPONSES, &request);
    let item = |text| {
        format!("output_item.added content_part.added {text}.delta {text}.done content_part.done output_item.done")
    };
    let expected = format!("created in_progress {} {} completed", item("reasoning_text"), item("output_text"));
    assert_eq!(outline(&events).replace("response.", ""), expected);
    assert_eq!(gathered(&events, "/delta"), "sum7🦀");

    for response in [finished(&events), &server.ask(RESPONSES, &request)] {
        assert_eq!([&response["status"], &response["instructions"]], ["completed", "Add."]);
        assert_eq!(response["output"][0]["content"], json!([{"type": "reasoning_text", "text": "sum"}]));
        assert_eq!(
            response["output"][1]["content"],
            json!([{"type": "output_text", "text": "7🦀", "annotations": []}])
        );
        assert_eq!(response["usage"]["output_tokens"], 9);
        assert_eq!(response["usage"]["output_tokens_details"]["reasoning_tokens"], 3);
    }
}

#[test]
fn a_reply_that_meets_its_limit_is_incomplete() {
    let server = Server::start(&["scripted"]);
    let request = request(json!({"max_output_tokens": 4}));
    let events = events(&server, RESPONSES, &request);
    assert_eq!(events.last().unwrap()["type"], "response.incomplete");
    for response in [finished(&events), &server.ask(RESPONSES, &request)] {
        assert_eq!(response["incomplete_details"]["reason"], "max_output_tokens");
        assert_eq!(gathered(response["output"].as_array().unwrap(), "/status"), "completedincomplete");
    }
}

#[test]
fn a_call_comes_back_as_the_kind_of_tool_that_was_offered() {
    let function = json!({"type": "function", "name": "run", "parameters": {"type": "object"}});
    let custom =
        json!({"type": "custom", "name": "run", "format": {"type": "grammar", "syntax": "regex", "definition": ".*"}});
    let inside = |tool: &Value| json!({"type": "namespace", "name": "shell", "description": "", "tools": [tool]});
    let arguments = r#"{"input": "a\nb"}"#;
    for (tool, spelled, kind, key, text) in [
        (function.clone(), "run", "function_call", "arguments", arguments),
        (inside(&function), "shell.run", "function_call", "arguments", arguments),
        (inside(&custom), "shell.run", "custom_tool_call", "input", "a\nb"),
    ] {
        let opening = format!("<tool_call>\n{{\"name\": \"{spelled}\", ");
        let pieces = [&opening, r#""arguments": {"input": "a\"#, "nb\"}}\n</tool_call>"];
        let (server, _folder) = caller("<tool_call>", pieces);
        let request = unthinking(json!({"tools": [{"type": "web_search"}, tool], "parallel_tool_calls": false}));
        let events = events(&server, RESPONSES, &request);
        assert_eq!(gathered(events.iter().filter(|event| event["output_index"] == 1), "/delta"), text);
        for response in [finished(&events), &server.ask(RESPONSES, &request)] {
            let call = &response["output"][1];
            assert_eq!([&call["type"], &call["name"], &call[key], &call["status"]], [kind, "run", text, "completed"]);
            assert_eq!(call["namespace"].as_str(), spelled.strip_suffix(".run"));
            assert_eq!(response["tools"], request["tools"]);
        }
    }
}

#[test]
fn a_schema_and_a_choice_of_tool_are_enforced() {
    let (server, _folder) = caller("<tool_call>", ["x1", "x2", "x3"]);
    let schema = json!({"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]});
    let schema = with(&schema, json!({"additionalProperties": false}));
    let format =
        json!({"text": {"format": {"type": "json_schema", "name": "answer", "strict": true, "schema": schema}}});
    assert_eq!(server.ask(RESPONSES, &unthinking(format))["output"][0]["content"][0]["text"], r#"{"a": 1}"#);

    let tools = ["f", "g"].map(|name| json!({"type": "function", "name": name, "parameters": schema}));
    let named = json!({"type": "function", "name": "g"});
    for choice in [json!({"type": "allowed_tools", "mode": "required", "tools": [named]}), named] {
        let request = unthinking(json!({"tools": tools, "tool_choice": choice, "parallel_tool_calls": false}));
        let call = &server.ask(RESPONSES, &request)["output"][0];
        assert_eq!([&call["name"], &call["arguments"]], ["g", r#"{"a": 1}"#]);
    }
}

#[test]
fn items_make_the_prompt_that_the_same_chat_does() {
    let (server, _folder) = strict_server();
    let text = |kind: &str, text: &str| json!([{"type": kind, "text": text}]);
    let input = json!([
        {"type": "message", "role": "developer", "content": text("input_text", "Rules.")},
        {"type": "additional_tools", "tools": [{"type": "tool_search"}, {"type": "function", "name": "h"}]},
        {"role": "user", "content": "Go."},
        {"type": "reasoning", "summary": text("summary_text", "Short."), "content": text("reasoning_text", "Long.")},
        {"type": "message", "role": "assistant", "content": text("output_text", "Well")},
        {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{\"a\": 1}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "raw"},
        {"type": "message", "role": "assistant", "content": text("output_text", "!")},
        {"type": "function_call_output", "call_id": "1", "output": "one"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": text("input_text", "two")},
        {"type": "reasoning", "summary": [], "encrypted_content": "abc"},
        {"role": "developer", "content": "Later."},
    ]);
    let function = json!({"name": "f", "description": "Does.", "parameters": {"type": "object"}});
    let tools = [with(&json!({"type": "function", "strict": false}), function.clone())];
    let request = json!({"instructions": "Be.", "input": input, "tools": tools, "max_output_tokens": 1});
    let tokens = &server.ask(RESPONSES, &request)["usage"]["input_tokens"];

    let calls = json!([
        {"function": {"name": "n.f", "arguments": {"a": 1}}}, {"function": {"name": "g", "arguments": {"input": "raw"}}},
    ]);
    let messages = json!([
        {"role": "system", "content": "Be.\n\nRules."},
        {"role": "user", "content": "Go."},
        {"role": "assistant", "reasoning_content": "Long.", "content": "Well!", "tool_calls": calls},
        {"role": "tool", "content": "one"},
        {"role": "tool", "content": "two"},
        {"role": "user", "content": "Later."},
    ]);
    let tools = [function, json!({"name": "h"})].map(|function| json!({"type": "function", "function": function}));
    let chat = json!({"messages": messages, "tools": tools});
    assert_last_prompt(&server, &chat, tokens);
    assert_eq!(server.ask(RESPONSES, &request)["usage"]["input_tokens_details"]["cached_tokens"], *tokens);
}

#[test]
fn what_a_stream_keeps_is_counted_against_the_buffers_and_given_back() {
    let (server, _folder) = roomy_server();
    let used = |memory: &Value| memory["ledger"]["request_buffers_bytes"].as_u64().unwrap();
    let label = "a".repeat(500_000);
    let endless = request(json!({"logit_bias": [["#", 1000]], "metadata": {"label": label}, "stream": true}));
    let stream = server.open(RESPONSES, &endless);
    // The body has gone by then, so these are the fields to be repeated, and then the reply so far.
    let at_first = used(&server.await_load(1, 0));
    assert!(at_first > 500_000);
    let lines = BufReader::new(&stream).lines().map(Result::unwrap);
    assert_eq!(lines.filter(|line| line == "event: response.output_text.delta").take(10_000).count(), 10_000);
    assert!(used(&server.get("/v1/memory").json()) > 500_000 + 3 * 10_000);
    drop(stream);
    server.await_memory(|memory| used(memory) == 0);
}

#[test]
fn a_prompt_that_is_too_long_fails_inside_a_stream() {
    let server = Server::start(&["scripted", "-c", "64"]);
    let request = request(json!({"input": "a b ".repeat(100)}));
    let error = server.post(RESPONSES, &request).error(400);
    assert_eq!([&error["code"], &error["param"]], ["context_length_exceeded", "input"]);
    let events = events(&server, RESPONSES, &request);
    assert_eq!(outline(&events), "response.created response.failed");
    assert_eq!(events[1]["response"]["error"], json!({"code": error["code"], "message": error["message"]}));
    assert_eq!(server.log().matches("context_length_exceeded: prompt is too long").count(), 2);
}

#[test]
fn what_cannot_be_honoured_is_refused_by_its_own_name() {
    let (server, _folder) = strict_server();
    let function = json!({"type": "function", "name": "f"});
    let inner = json!({"type": "namespace", "name": "n", "tools": [with(&function, json!({"parameters": 1}))]});
    let image = json!([{"type": "input_image", "image_url": "picture.png"}]);
    for (more, param) in [
        (json!({"input": null}), "input"),
        (json!({"input": []}), "input"),
        (json!({"input": [7]}), "input[0]"),
        (json!({"input": [{"role": "user"}]}), "input[0].content"),
        (json!({"input": [{"role": "tool", "content": "a"}]}), "input[0].role"),
        (json!({"input": [{"role": "user", "content": image}]}), "input[0].content[0].type"),
        (json!({"input": [{"type": "item_reference", "id": "a"}]}), "input[0].type"),
        (json!({"input": [{"type": "function_call", "name": "f"}]}), "input[0].call_id"),
        (json!({"previous_response_id": "resp_1"}), "previous_response_id"),
        (json!({"prompt": {"id": "a"}}), "prompt"),
        (json!({"background": true}), "background"),
        (json!({"truncation": "auto"}), "truncation"),
        (json!({"include": ["message.output_text.logprobs"]}), "include"),
        (json!({"options": {"n": 2}}), "n"),
        (json!({"max_output_tokens": 1.5}), "max_output_tokens"),
        (json!({"text": {"format": {"type": "yaml"}}}), "text.format.type"),
        (json!({"tools": [{"type": "file_search"}]}), "tools[0].type"),
        (json!({"tools": [function, function]}), "tools[1].name"),
        (json!({"tools": [{"type": "web_search"}, inner]}), "tools[1].tools[0].parameters"),
        (json!({"tool_choice": {"type": "web_search"}}), "tool_choice.type"),
    ] {
        let error = server.post(RESPONSES, &request(more)).error(400);
        assert_eq!(error["param"], param);
        assert!(error["message"].as_str().unwrap().starts_with(&format!("`{param}`")), "{error}");
    }
}
