//! The Harmony template that a gpt-oss with none is given, against OpenAI's.

use std::fs;

use serde_json::{Value, json};
use tare_models::families::gpt_oss::HARMONY_TEMPLATE;
use tare_text::{ChatRequest, ChatTemplate};

use crate::data;

/// Every form of schema that the published template tells apart.
fn schemas() -> Vec<Value> {
    let plain = json!([
        {}, {"type": "string"}, {"type": "integer", "default": 3}, {"type": "number"}, {"type": "null"},
        {"type": "boolean", "default": false, "description": "Whether \"so\"\n<b>"},
        {"type": "string", "nullable": true, "default": "é"},
        {"type": "string", "enum": ["c", "f"], "default": "c"}, {"type": "integer", "enum": [1, 2], "default": 1},
        {"type": ["string", "null"]}, {"type": ["string"]}, {"type": ["object", "object"]},
        {"anyOf": [{"type": "string"}, {"type": "null"}], "default": null}, {"$ref": "#/$defs/Thing"},
        {"type": "array"}, {"type": "array", "items": {}, "nullable": true}, {"type": "object"},
        {"type": "object", "properties": {"items": {"type": "string"}, "type": {"type": "number"}}, "required": ["type"]},
        {"oneOf": [{"type": "string", "description": "A", "default": "a"}, {"type": "object"}], "default": "b"},
    ]);
    let nested = |schema: &Value| {
        [
            schema.clone(),
            json!({"type": "array", "items": schema}),
            json!({"type": "object", "properties": {"inner": schema, "other": schema}, "required": ["inner"]}),
            json!({"oneOf": [schema, {"type": "number"}]}),
        ]
    };
    plain.as_array().unwrap().iter().flat_map(nested).collect()
}

fn histories() -> Vec<Value> {
    let user = json!({"role": "user", "content": "Why?\n"});
    let call = |id: &str| json!({"id": id, "function": {"name": id, "arguments": "{\"a\": [\"é<\"]}"}});
    let result = |id: &str| json!({"role": "tool", "tool_call_id": id, "content": "{\"ok\": \"é\"}\n"});
    let calling = |content: &str, thinking: &str| json!({"role": "assistant", "content": content, "reasoning_content": thinking, "tool_calls": [call("f"), call("g")]});
    let answer = json!({"role": "assistant", "content": "So.", "reasoning_content": "Hm."});
    let mut histories = Vec::new();
    for role in ["system", "developer"] {
        let opening = json!({"role": role, "content": "Be brief."});
        histories.extend([json!([opening, user]), json!([opening, user, answer, opening, user])]);
    }
    for calls in [calling("", ""), calling("Wait.", ""), calling("", "Look."), calling("Wait.", "Look.")] {
        histories.push(json!([user, calls, result("f"), result("g")]));
        histories.push(json!([user, calls, result("f"), result("g"), answer, user, calls, result("f"), result("g")]));
    }
    histories
}

fn bodies() -> Vec<Value> {
    let chats: Value = serde_json::from_str(include_str!("../../../fixtures/text/chats.json")).unwrap();
    let mut bodies = Vec::from_iter(chats.as_object().unwrap().values().cloned());
    let hello = json!([{"role": "user", "content": "Hi"}]);
    let bare = json!({"type": "function", "function": {"name": "g"}});
    for schema in schemas() {
        let parameters = json!({"type": "object", "properties": {"a": schema, "b": schema}, "required": ["a"]});
        let tool = json!({"type": "function", "function": {"name": "f", "description": "F", "parameters": parameters}});
        bodies.push(json!({"messages": hello, "tools": [tool, bare]}));
    }
    for messages in histories() {
        bodies.push(json!({"messages": messages, "reasoning_effort": "high"}));
        bodies.push(json!({"messages": messages, "tools": [bare], "chat_template_kwargs": {"model_identity": "You."}}));
    }
    bodies
}

pub fn the_built_in_template_writes_what_the_published_one_does() {
    let published = fs::read_to_string(data("templates/openai-gpt-oss-120b.jinja")).unwrap();
    // Midnight may fall between two renderings.
    let undated = |source: &str| source.replace("%Y-%m-%d", "today");
    let [ours, theirs] = [HARMONY_TEMPLATE, &published].map(|source| ChatTemplate::new(undated(source), None, None));
    let mut compared = 0;
    for body in bodies() {
        let render = |template: &ChatTemplate| {
            let request = ChatRequest::take_from(&mut body.as_object().unwrap().clone()).unwrap();
            template.render_request(request).map(|rendered| rendered.text)
        };
        // Where the published one fails, ours may do better.
        if let Ok(expected) = render(&theirs) {
            assert_eq!(render(&ours).unwrap(), expected, "{body}");
            compared += 1;
        }
    }
    assert!(compared >= 100, "{compared}");
}
