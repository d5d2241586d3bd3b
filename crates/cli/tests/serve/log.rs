//! What the server tells its operator.
#![cfg(unix)]

use serde_json::json;

use crate::server::{CHAT, Server, TEXT, chat, ids};

#[test]
fn each_request_has_one_line_without_its_text() {
    let server = Server::start(&["scripted", "-c", "64"]);
    let messages = json!([{"role": "user", "content": "private"}]);
    let request = chat(json!({"messages": messages, "keep_alive": "private", "a\nb": 1}));
    let prompt_tokens = server.ask(CHAT, &request)["usage"]["prompt_tokens"].take();
    server.stream(CHAT, &request);
    server.post(TEXT, &json!({"prompt": "private".repeat(100)})).error(400);
    server.post(CHAT, &json!({"messages": "private"})).error(400);
    server.post(CHAT, &json!({"messages": [{"role": "private", "content": ""}]})).error(400);
    server.post(CHAT, &chat(json!({"json_schema": {"type": "private"}}))).error(400);
    server.send("POST", TEXT, &[], b"\"private\"").error(400);
    server.get("/absent?private").error(404);

    let log = server.log();
    let count = |words: &[&str]| log.lines().filter(|line| words.iter().all(|word| line.contains(word))).count();
    let tokens = format!("prompt {prompt_tokens} tokens");
    assert_eq!(
        count(&["POST /v1/chat/completions 200 in ", &tokens, "reply 9 tokens, the first after", "stop"]),
        2,
        "{log}"
    );
    assert_eq!(count(&["POST /v1/completions 400", "context_length_exceeded", "> 64 maximum"]), 1, "{log}");
    assert_eq!([count(&["400", "`messages`"]), count(&["GET /absent 404"]), count(&["POST /"])], [2, 1, 7], "{log}");
    assert_eq!([count(&["`keep_alive` is ignored"]), count(&["`a\\nb` is ignored"])], [1, 1], "{log}");
    assert!(!log.contains("private") && !log.contains('🦀'), "{log}");
}

#[test]
fn a_long_prompt_shows_its_progress() {
    let server = Server::start(&["dense", "--device", "cpu"]);
    server.ask(TEXT, &json!({"prompt": ids(1, 4096), "max_tokens": 1}));
    let log = server.log();
    assert!(log.matches("prompt progress").count() >= 3 && log.contains("of 4096 tokens"), "{log}");
}

#[test]
fn a_log_that_no_one_reads_stops_nothing() {
    let server = Server::start(&["scripted"]);
    let path = format!("/{}", "a".repeat(80));
    (0..2000).for_each(|_| drop(server.get(&path).error(404)));
    server.ask(CHAT, &chat(json!({})));
}

#[test]
fn a_template_that_does_not_parse_is_said_at_the_start() {
    let model = tare_tests::copy_of("scripted");
    std::fs::write(model.path().join("chat_template.jinja"), "{% if %}").unwrap();
    let server = Server::start(&[model.path().to_str().unwrap()]);
    server.ask(TEXT, &json!({"prompt": "a"}));
    let log = server.log();
    assert!(log.split_once("listening on").unwrap().0.contains("syntax error"), "{log}");
}
