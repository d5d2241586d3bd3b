//! Schemas and tool calls. Random weights write JSON only where it is enforced.

use serde_json::{Value, json};
use tare_tests::edit_json;

use crate::server::{CHAT, Server, chat, format, joined, unthinking, with};

pub fn one_digit() -> Value {
    let digit = json!({"type": "integer", "minimum": 1, "maximum": 6});
    json!({"type": "object", "properties": {"a": digit}, "required": ["a"], "additionalProperties": false})
}

#[track_caller]
pub fn assert_one_digit(text: &str) {
    assert!((1..=6).any(|digit| text == format!("{{\"a\": {digit}}}")), "{text}");
}

fn tools(strict: bool) -> Value {
    let tool =
        |name| json!({"type": "function", "function": {"name": name, "parameters": one_digit(), "strict": strict}});
    json!({"tools": [tool("add"), tool("roll")]})
}

/// `scripted`, with a template that asks for calls in `tags`, and with the letters of its `END` spelling `pieces` instead.
pub fn caller(tags: &str, pieces: [&str; 3]) -> (Server, tempfile::TempDir) {
    let copy = tare_tests::copy_of("scripted");
    edit_json(&copy.path().join("tokenizer.json"), |file| {
        for (letter, piece) in ["E", "N", "D"].into_iter().zip(pieces) {
            let token = with(&file["added_tokens"][3], json!({"id": file["model"]["vocab"][letter], "content": piece}));
            file["added_tokens"].as_array_mut().unwrap().push(token);
        }
    });
    edit_json(&copy.path().join("tokenizer_config.json"), |file| {
        file["chat_template"] = format!("{{# {tags} #}}{}", file["chat_template"].as_str().unwrap()).into();
    });
    (Server::start(&[copy.path().to_str().unwrap()]), copy)
}

#[test]
fn a_schema_is_enforced_on_random_weights() {
    let server = Server::start(&["dense"]);
    for seed in 0..20 {
        let request = with(&unthinking(format(one_digit())), json!({"temperature": 2, "top_k": 0, "seed": seed}));
        let choice = &server.ask(CHAT, &request)["choices"][0];
        assert_one_digit(choice["message"]["content"].as_str().unwrap());
        assert_eq!(choice["finish_reason"], "stop");
    }
    let object = unthinking(json!({"response_format": {"type": "json_object"}, "max_tokens": 1}));
    assert_eq!(server.ask(CHAT, &object)["choices"][0]["message"]["content"], "{");
}

#[test]
fn thinking_stays_free_before_a_schema() {
    let server = Server::start(&["scripted"]);
    let message = &server.ask(CHAT, &chat(format(one_digit())))["choices"][0]["message"];
    assert_eq!(message["reasoning_content"], "sum");
    assert_one_digit(message["content"].as_str().unwrap());
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused() {
    let server = Server::start(&["scripted"]);
    let deep = (0..40).fold(json!({}), |inner, _| json!({"type": "array", "items": inner}));
    let chain = |links: usize| {
        let link = |at: usize| (format!("n{at}"), json!({"allOf": [{"$ref": format!("#/$defs/n{}", at + 1)}]}));
        let definitions: Value = (0..links).map(link).chain([(format!("n{links}"), json!({"const": 1}))]).collect();
        json!({"$defs": definitions, "$ref": "#/$defs/n0"})
    };
    for (schema, words) in [
        (json!({"required": (0..1001).map(|name| name.to_string()).collect::<Value>()}), "1001 properties"),
        (chain(1500), "1024 levels"),
        (json!({"$ref": "#"}), "no text"),
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"$ref": format!("{}/health", server.url)}), "$ref"),
        (json!({"$ref": "dense/config.json"}), "$ref"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (json!({"const": "a".repeat(200_000)}), "131072"),
        (deep, "limit is 32"),
    ] {
        let error = server.post(CHAT, &with(&chat(format(schema)), json!({"stream": true}))).error(400);
        assert!(error["param"].as_str().unwrap().starts_with("response_format"), "{error}");
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
    }
    assert!(!server.get("/metrics").text.contains("status=\"200\""), "the server fetched the reference");
    assert_eq!(server.ask(CHAT, &unthinking(format(chain(341))))["choices"][0]["message"]["content"], "1");
}

#[test]
fn a_models_own_call_is_found_whole_and_in_chunks() {
    let (server, _folder) =
        caller("<tool_call>", ["<tool_call>\n{\"name\": \"add\", ", "\"arguments\": {\"a\": ", "9}}\n</tool_call>"]);
    let request = unthinking(tools(false));
    let choice = &server.ask(CHAT, &request)["choices"][0];
    assert_eq!([&choice["message"]["content"], &choice["finish_reason"]], ["ok !", "tool_calls"]);
    assert_eq!(choice["message"]["tool_calls"][0]["function"], json!({"name": "add", "arguments": "{\"a\": 9}"}));

    let chunks = server.stream(CHAT, &request);
    let calls: Vec<_> = chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/delta/tool_calls/0")).collect();
    assert_eq!(calls[0]["function"], json!({"name": "add", "arguments": "{\"a\": "}));
    assert_eq!(calls[1..], [&json!({"index": 0, "function": {"arguments": "9}"}})]);

    let single = server.ask(CHAT, &with(&request, json!({"parallel_tool_calls": false})));
    assert_eq!(single["choices"][0]["message"]["content"], "ok ");
    let none = server.ask(CHAT, &with(&request, json!({"tool_choice": "none"})));
    assert!(none["choices"][0]["finish_reason"] == "stop" && none["choices"][0]["message"]["tool_calls"].is_null());

    // The 9 that the model wants is outside the schema.
    let strict = server.stream(CHAT, &with(&unthinking(tools(true)), json!({"parallel_tool_calls": false})));
    assert_eq!(joined(&strict, "/delta/content"), "ok ");
    assert_one_digit(&joined(&strict, "/delta/tool_calls/0/function/arguments"));
}

#[test]
fn tool_choice_forces_a_call() {
    let server = Server::start(&["dense"]);
    let roll = json!({"type": "function", "function": {"name": "roll"}});
    let allowed = json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [roll]}});
    for (tool_choice, names) in [(json!("required"), &["add", "roll"][..]), (roll, &["roll"]), (allowed, &["roll"])] {
        for seed in 0..5 {
            let more = json!({"tool_choice": tool_choice, "temperature": 2, "seed": seed});
            let choice = &server.ask(CHAT, &with(&unthinking(tools(false)), more))["choices"][0];
            assert!(choice["finish_reason"] == "tool_calls" && choice["message"]["content"].is_null(), "{choice}");
            for call in choice["message"]["tool_calls"].as_array().unwrap() {
                assert!(names.contains(&call["function"]["name"].as_str().unwrap()));
                assert_one_digit(call["function"]["arguments"].as_str().unwrap());
            }
        }
    }
    let unknown = json!({"tool_choice": {"type": "function", "function": {"name": "other"}}});
    assert_eq!(server.post(CHAT, &with(&chat(tools(false)), unknown)).error(400)["param"], "tool_choice");
    // This template never tells the model how to call.
    assert_eq!(server.post(CHAT, &chat(tools(false))).error(400)["param"], "tools");
}

/// The arguments of a forced call, from a model that would always rather write a comma.
fn arguments_when_eager(server: &Server, parameters: Value) -> String {
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": true}}]);
    let more = json!({
        "tools": tools, "tool_choice": "required", "parallel_tool_calls": false, "logit_bias": {",": 100}, "max_tokens": 100,
    });
    let call = server.ask(CHAT, &unthinking(more))["choices"][0]["message"]["tool_calls"][0].take();
    call["function"]["arguments"].as_str().unwrap().into()
}

#[test]
fn an_enforced_call_invents_no_properties() {
    let server = Server::start(&["dense"]);
    let object = |key: &str, value| json!({"type": "object", "properties": {key: value}, "required": [key]});
    let one = object("a", json!({"const": 1}));
    let referred = with(&object("b", json!({"anyOf": [{"$ref": "#/$defs/one"}]})), json!({"$defs": {"one": one}}));
    for (parameters, expected) in [
        (one.clone(), r#"{"a": 1}"#),
        (object("not", one.clone()), r#"{"not": {"a": 1}}"#),
        (referred, r#"{"b": {"a": 1}}"#),
        (object("b", json!({"allOf": [{"const": 1}]})), r#"{"b": 1}"#),
    ] {
        assert_eq!(arguments_when_eager(&server, parameters), expected);
    }
    // These ask for more than `a`.
    for more in [
        json!({"additionalProperties": true}),
        json!({"required": ["a", "b"]}),
        json!({"allOf": [object("b", json!({"const": 2}))]}),
    ] {
        let arguments = arguments_when_eager(&server, with(&one, more));
        assert!(arguments.starts_with(r#"{"a": 1,"#), "{arguments}");
    }
}
