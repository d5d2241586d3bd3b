//! Published chat templates. Expected checksums are transformers' own, written by `fixtures/make_text.py`.

use std::fs;

use serde_json::{Value, json};
use tare_text::{Chat, ChatRequest, ChatTemplate};

use crate::data;

fn template(file: &str) -> ChatTemplate {
    let source = fs::read_to_string(data("templates").join(file)).unwrap();
    ChatTemplate::new(source, Some("<|endoftext|>".into()), Some("<|im_end|>".into()))
}

fn render(file: &str, body: &Value) -> tare_text::Result<String> {
    let request = ChatRequest::take_from(&mut body.as_object().unwrap().clone()).unwrap();
    Ok(template(file).render_request(request)?.text)
}

pub fn published_templates_render_as_in_transformers() {
    let expected: Value = serde_json::from_str(include_str!("../../../fixtures/text/expected.json")).unwrap();
    let chats: Value = serde_json::from_str(include_str!("../../../fixtures/text/chats.json")).unwrap();
    for (file, checksums) in expected["published_crc32"].as_object().unwrap() {
        // A null is a chat that transformers refuses. The test below has those.
        for (name, checksum) in checksums.as_object().unwrap().iter().filter(|(_, checksum)| !checksum.is_null()) {
            let mut body = chats[name].clone();
            body["chat_template_kwargs"]["date_string"] = "1 Jan 2025".into();
            let text = render(file, &body).unwrap();
            assert_eq!(crc32fast::hash(text.as_bytes()), *checksum, "{file}, {name}: {text}");
            if body["continue_final_message"].is_null() {
                assert_eq!(template(file).render(&Chat::from_request(&body.to_string()).unwrap()).unwrap(), text);
            }
        }
    }
}

pub fn no_history_fails_or_loses_a_part_in_any_published_template() {
    let call = |name: &str, arguments: Value| json!({"id": "1", "function": {"name": name, "arguments": arguments}});
    let arguments =
        [json!("{\"a\": \"KEPT\"}"), json!("{\"a\": \"KEPT"), json!("[\"KEPT\"]"), json!("KEPT"), json!({"a": "KEPT"})];
    for file in data("templates").read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()) {
        for arguments in &arguments {
            let calls = [call("FIRST", arguments.clone()), call("SECOND", "".into()), call("THIRD", Value::Null)];
            let messages = json!([
                {"role": "system", "content": "LEADING"},
                {"role": "developer", "content": "ALSO"},
                {"role": "user", "content": "QUESTION"},
                {"role": "system", "content": "LATE"},
                {"role": "assistant", "content": "ASKING", "reasoning": "hmm", "tool_calls": calls},
                {"role": "tool", "tool_call_id": "1", "content": null},
                {"role": "function", "name": "SECOND", "content": {"a": "RESULT"}},
            ]);
            let text = render(&file, &json!({"messages": messages})).unwrap_or_else(|error| panic!("{file}: {error}"));
            for word in ["LEADING", "ALSO", "QUESTION", "LATE", "ASKING", "FIRST", "KEPT", "SECOND", "THIRD", "RESULT"]
            {
                assert!(text.contains(word), "{file} lost {word} with {arguments}: {text}");
            }
        }
    }
}

pub fn an_effort_reaches_a_template_in_a_value_that_it_takes() {
    let messages = json!([{"role": "user", "content": "Hi"}]);
    for (file, pairs) in [
        (
            "Qwen3.8.jinja",
            [("minimal", "low"), ("low", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")],
        ),
        (
            "openai-gpt-oss-120b.jinja",
            [("minimal", "low"), ("low", "low"), ("medium", "medium"), ("high", "high"), ("xhigh", "high")],
        ),
    ] {
        for (asked, taken) in pairs {
            let found = render(file, &json!({"messages": messages, "reasoning_effort": asked}));
            let expected =
                render(file, &json!({"messages": messages, "chat_template_kwargs": {"reasoning_effort": taken}}));
            assert_eq!(found.unwrap(), expected.unwrap(), "{file}, {asked}");
        }
    }
}
