//! `/v1/messages`. `scripted` thinks `sum` and says `7🦀`, or without thinking says `ok END!`.

use serde_json::{Value, json};

use crate::dialects::{MESSAGES, assert_last_prompt, events, gathered, outline, strict_server};
use crate::server::{Answer, Server, with};
use crate::structured::caller;

const COUNT: &str = "/v1/messages/count_tokens?beta=true";

fn request(more: Value) -> Value {
    with(&json!({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 64_000, "temperature": 0}), more)
}

/// The message of an error in Anthropic's form.
#[track_caller]
fn error(answer: Answer, status: u16, kind: &str) -> String {
    let body = answer.json();
    assert_eq!(body, json!({"type": "error", "error": {"type": kind, "message": body["error"]["message"]}}));
    assert_eq!(answer.status, status);
    body["error"]["message"].as_str().unwrap().into()
}

#[test]
fn thinking_and_text_are_blocks_whole_and_streamed() {
    let server = Server::start(&["scripted"]);
    let request = request(json!({"thinking": {"type": "adaptive"}}));
    let message = server.ask("/v1/messages?beta=true", &request);
    let thought = json!({"type": "thinking", "thinking": "sum", "signature": "unsigned"});
    assert_eq!(message["content"], json!([thought, {"type": "text", "text": "7🦀"}]));
    assert_eq!(message["usage"]["cache_read_input_tokens"], 0);

    let events = events(&server, MESSAGES, &request);
    let block = "content_block_start content_block_delta content_block_stop";
    assert_eq!(outline(&events), format!("message_start {block} {block} message_delta message_stop"));
    let deltas = ["thinking", "signature", "text"].map(|key| gathered(&events, &format!("/delta/{key}")));
    assert_eq!(deltas, ["sum", "unsigned", "7🦀"]);
    let last = &events[events.len() - 2];
    assert_eq!([&message["stop_reason"], &last["delta"]["stop_reason"]], ["end_turn"; 2]);
    assert_eq!([&last["usage"]["input_tokens"], &last["usage"]["output_tokens"]], [0, 9]);
    assert_eq!(last["usage"]["cache_read_input_tokens"], message["usage"]["input_tokens"]);
}

#[test]
fn each_field_means_what_it_means_at_anthropic() {
    let server = Server::start(&["scripted"]);
    let started = json!([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ok E"}]);
    let format = json!({"type": "json_schema", "schema": {"const": "a"}});
    for (more, text, reason, sequence) in [
        (
            json!({"output_config": {"effort": "high"}, "context_management": {"edits": []}}),
            "ok END!",
            "end_turn",
            None,
        ),
        (json!({"thinking": {"type": "enabled", "budget_tokens": 0}}), "7🦀", "end_turn", None),
        (json!({"thinking": {"type": "adaptive", "display": "omitted"}}), "7🦀", "end_turn", None),
        (json!({"max_tokens": 1}), "ok", "max_tokens", None),
        (json!({"stop_sequences": ["D!", "", "N", " EN"]}), "ok", "stop_sequence", Some(" EN")),
        (json!({"stop_sequences": ["k", "o"]}), "", "stop_sequence", Some("o")),
        (json!({"messages": started}), "ND!", "end_turn", None),
        (json!({"output_config": {"format": format}}), "\"a\"", "end_turn", None),
    ] {
        let message = server.ask(MESSAGES, &request(more.clone()));
        let blocks = Vec::from_iter((!text.is_empty()).then(|| json!({"type": "text", "text": text})));
        assert_eq!(message["content"], json!(blocks), "{more}");
        assert_eq!(json!([message["stop_reason"], message["stop_sequence"]]), json!([reason, sequence]), "{more}");
    }
}

#[test]
fn a_call_is_a_block_of_its_own() {
    let pieces = ["<tool_call>\n{\"name\": \"add\", ", "\"arguments\": {\"a\": ", "9}}\n</tool_call>"];
    let (server, _folder) = caller("<tool_call>", pieces);
    let schema = json!({"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]});
    let tools = ["add", "one"].map(|name| json!({"name": name, "input_schema": schema, "cache_control": {}}));
    let request = request(json!({"tools": tools, "tool_choice": {"type": "auto", "disable_parallel_tool_use": true}}));
    let message = server.ask(MESSAGES, &request);
    let call = json!({"type": "tool_use", "id": message["content"][1]["id"], "name": "add", "input": {"a": 9}});
    assert_eq!(message["content"], json!([{"type": "text", "text": "ok "}, call]));
    assert_eq!(message["stop_reason"], "tool_use");

    let events = events(&server, MESSAGES, &request);
    let second = events.iter().filter(|event| event["index"] == 1);
    assert_eq!(gathered(second.clone(), "/content_block/name"), "add");
    assert_eq!(gathered(second, "/delta/partial_json"), r#"{"a": 9}"#);

    let forced = server.ask(MESSAGES, &with(&request, json!({"tool_choice": {"type": "tool", "name": "one"}})));
    assert_eq!(json!([forced["content"][0]["name"], forced["content"][0]["input"]]), json!(["one", {"a": 1}]));
    let cut = server.ask(MESSAGES, &with(&request, json!({"max_tokens": 4})));
    assert_eq!(cut["stop_reason"], "max_tokens");
    assert_eq!(cut["content"][1]["input"], json!({"arguments": "{\"a\": "}));
}

#[test]
fn blocks_make_the_prompt_that_the_same_chat_does() {
    let (server, _folder) = strict_server();
    let text = |text: &str| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    let messages = json!([
        {"role": "user", "content": [text("Go"), text("on.")]},
        {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": "a"},
            {"type": "redacted_thinking", "data": "b"},
            text("Well"),
            {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
            {"type": "tool_use", "id": "2", "name": "f", "input": {}},
        ]},
        {"role": "user", "content": [
            {"type": "tool_result", "tool_use_id": "1", "content": [text("one")]},
            {"type": "tool_result", "tool_use_id": "2", "content": "two", "is_error": true},
            text("More."),
        ]},
        {"role": "system", "content": "Later."},
    ]);
    let system = [text("x-anthropic-billing-header: cch=12345;"), text("Be"), text("brief.")];
    let tools = json!([{"name": "f", "description": "Does.", "input_schema": {"type": "object"}}]);
    let request = request(json!({"system": system, "messages": messages, "tools": tools, "max_tokens": 1}));
    let tokens = &server.ask(MESSAGES, &request)["usage"]["input_tokens"];
    assert_eq!(server.ask(COUNT, &request), json!({"input_tokens": tokens}));

    let calls =
        [json!({"a": 1}), json!({})].map(|arguments| json!({"function": {"name": "f", "arguments": arguments}}));
    let messages = json!([
        {"role": "system", "content": "Be\nbrief."},
        {"role": "user", "content": "Go\non."},
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Well", "tool_calls": calls},
        {"role": "tool", "content": "one"},
        {"role": "tool", "content": "Error: two"},
        {"role": "user", "content": "More."},
        {"role": "user", "content": "Later."},
    ]);
    let function = json!({"name": "f", "description": "Does.", "parameters": {"type": "object"}});
    let chat = json!({"messages": messages, "tools": [{"type": "function", "function": function}]});
    assert_last_prompt(&server, &chat, tokens);
}

#[test]
fn the_key_may_come_in_either_header_and_every_error_has_anthropics_form() {
    let server = Server::start(&["scripted", "-c", "64", "--api-key", "k"]);
    let key = [("x-api-key", "k")];
    let post = |path: &str, headers: &[(&str, &str)], body: &Value| {
        server.send("POST", path, headers, body.to_string().as_bytes())
    };
    let hi = request(json!({}));
    assert_eq!(post(MESSAGES, &key, &hi).status, 200);
    assert_eq!(post(MESSAGES, &[("x-api-key", "other"), ("authorization", "Bearer k")], &hi).status, 200);
    error(post(MESSAGES, &[("x-api-key", "other")], &hi), 401, "authentication_error");
    error(post(COUNT, &[], &hi), 401, "authentication_error");
    error(post(MESSAGES, &[key[0], ("origin", "null")], &hi), 403, "permission_error");
    error(post("/v1/messages/batches", &key, &hi), 404, "not_found_error");
    error(server.send("GET", MESSAGES, &key, b""), 405, "invalid_request_error");
    error(server.send("POST", MESSAGES, &key, b"{"), 400, "invalid_request_error");
    error(post(MESSAGES, &key, &request(json!({"system": "a".repeat(2 << 20)}))), 413, "request_too_large");

    let long = request(json!({"system": "a b ".repeat(100), "stream": true}));
    let tokens = &post(COUNT, &key, &long).json()["input_tokens"];
    let message = error(post(MESSAGES, &key, &long), 400, "invalid_request_error");
    assert_eq!(message, format!("prompt is too long: {tokens} tokens > 64 maximum"));
}

#[test]
fn what_cannot_be_honoured_is_refused_by_its_own_name() {
    let (server, _folder) = strict_server();
    let user = |content: Value| json!({"messages": [{"role": "user", "content": content}]});
    let image = json!({"type": "image", "source": {"type": "base64", "data": ""}});
    for (more, param) in [
        (json!({"messages": null}), "messages"),
        (json!({"messages": [], "system": "a"}), "messages"),
        (json!({"messages": [{"role": "tool", "content": "a"}]}), "messages[0].role"),
        (user(json!(7)), "messages[0].content"),
        (user(json!([image])), "messages[0].content[0].type"),
        (json!({"stop_sequences": [1]}), "stop_sequences"),
        (json!({"thinking": {"type": "deep"}}), "thinking.type"),
        (json!({"thinking": {"type": "adaptive"}, "output_config": {"effort": "furious"}}), "output_config.effort"),
        (json!({"output_config": {"format": {"type": "yaml"}}}), "output_config.format.type"),
        (json!({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}), "tools[0].type"),
        (json!({"tools": [{"name": "f", "input_schema": {"type": "string"}}]}), "tools[0].input_schema"),
        (json!({"tool_choice": {"type": "tool"}}), "tool_choice.name"),
        (json!({"mcp_servers": [{}]}), "mcp_servers"),
        (json!({"logprobs": true}), "logprobs"),
    ] {
        let message = error(server.post(MESSAGES, &request(more)), 400, "invalid_request_error");
        assert!(message.starts_with(&format!("`{param}`")), "{message}");
    }
}
