//! What the Responses and Messages APIs have in common, and the means to test either.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};
use tare_tests::edit_json;

use crate::server::{CHAT, Server, TEXT, endless, with};

pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";

/// Shows every part of a conversation, and like Qwen3.5's refuses a system message that is not the first.
const STRICT_TEMPLATE: &str = "{# <tool_call> #}{{ tools | tojson }}{% for message in messages %}\
    {% if message.role == 'system' and not loop.first %}{{ raise_exception('too late') }}{% endif %}\
    <|im_start|>{{ message.role }}:{{ message.reasoning_content }}|{{ message.content }}|\
    {% for call in message.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}\
    <|im_end|>{% endfor %}<|im_start|>";

pub fn strict_server() -> (Server, tempfile::TempDir) {
    let copy = tare_tests::copy_of("scripted");
    edit_json(&copy.path().join("tokenizer_config.json"), |file| file["chat_template"] = STRICT_TEMPLATE.into());
    (Server::start(&[copy.path().to_str().unwrap(), "--slots", "1"]), copy)
}

/// One slot, whose context a reply takes minutes to fill.
pub fn roomy_server() -> (Server, tempfile::TempDir) {
    let copy = tare_tests::copy_of("scripted");
    edit_json(&copy.path().join("config.json"), |file| file["max_position_embeddings"] = 1_000_000.into());
    (Server::start(&[copy.path().to_str().unwrap(), "--slots", "1", "-c", "1000000"]), copy)
}

/// Fails unless `chat` has the prompt of the server's last request, which had `tokens`.
#[track_caller]
pub fn assert_last_prompt(server: &Server, chat: &Value, tokens: &Value) {
    let usage = &server.ask(CHAT, &with(chat, json!({"max_tokens": 1})))["usage"];
    assert_eq!([&usage["prompt_tokens"], &usage["prompt_tokens_details"]["cached_tokens"]], [tokens, tokens]);
}

/// The events of a stream, each of which must be named after its type.
#[track_caller]
pub fn events(server: &Server, path: &str, body: &Value) -> Vec<Value> {
    let answer = server.post(path, &with(body, json!({"stream": true})));
    assert_eq!(answer.headers["content-type"], "text/event-stream", "{}", answer.text);
    let event = |frame: &str| {
        let (name, data) = frame.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        let event: Value = serde_json::from_str(data).unwrap();
        assert_eq!(event["type"], name);
        event
    };
    answer.text.split_terminator("\n\n").map(event).collect()
}

/// Their types, with each run of one type given once.
pub fn outline(events: &[Value]) -> String {
    let mut types: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    types.dedup();
    types.join(" ")
}

/// The strings at `pointer`, joined.
pub fn gathered<'a>(events: impl IntoIterator<Item = &'a Value>, pointer: &str) -> String {
    events.into_iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

#[test]
fn a_stream_that_waits_is_kept_alive_and_one_that_is_left_gives_up_its_place() {
    let (server, _folder) = roomy_server();
    let busy = server.open(TEXT, &endless(json!({})));
    server.await_load(1, 0);
    let messages = json!([{"role": "user", "content": "hi"}]);
    let waiting = [
        (server.open(RESPONSES, &json!({"input": "hi", "stream": true})), "event: response.in_progress", 2),
        (server.open(MESSAGES, &json!({"messages": messages, "stream": true})), "event: ping", 1),
        (server.open(CHAT, &json!({"messages": messages, "stream": true})), ":", 1),
    ];
    for (stream, heartbeat, count) in &waiting {
        let lines = BufReader::new(stream).lines().map(Result::unwrap);
        assert_eq!(lines.filter(|line| line == heartbeat).take(*count).count(), *count);
    }
    server.await_load(1, 3);
    drop(waiting);
    server.await_load(1, 0);
    drop(busy);
    server.await_load(0, 0);
}
