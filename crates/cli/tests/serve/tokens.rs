//! `/tokenize` and `/detokenize`, against transformers' ids.

use serde_json::{Value, json};

use crate::server::{CHAT, Server, chat, unthinking};

#[test]
fn texts_go_to_transformers_ids_and_back_in_either_form() {
    let expected: Value = serde_json::from_str(include_str!("../../../../fixtures/text/expected.json")).unwrap();
    let server = Server::start(&["dense"]);
    for (text, ids) in expected["tokens"].as_object().unwrap() {
        for key in ["content", "prompt"] {
            let found = server.ask("/tokenize", &json!({key: text}));
            assert_eq!((&found["tokens"], &found["count"]), (ids, &json!(ids.as_array().unwrap().len())));
        }
    }
    let text = "One key, <|im_end|> 🦀";
    let ids = server.ask("/tokenize", &json!({"content": text}))["tokens"].take();
    assert_eq!(server.ask("/detokenize", &json!({"tokens": ids})), json!({"content": text, "prompt": text}));
}

#[test]
fn a_piece_that_is_not_text_is_its_bytes() {
    let server = Server::start(&["dense"]);
    let found = server.ask("/tokenize", &json!({"content": "a🦀", "with_pieces": true}));
    let pieces: Value = found["tokens"].as_array().unwrap().iter().map(|token| token["piece"].clone()).collect();
    assert_eq!(pieces, json!(["a", [0xf0], [0x9f], [0xa6], [0x80]]));
}

#[test]
fn a_chat_is_counted_as_it_is_read_and_a_text_past_the_context_too() {
    let server = Server::start(&["dense", "-c", "128"]);
    for request in [chat(json!({"max_tokens": 1})), unthinking(json!({"max_tokens": 1}))] {
        assert_eq!(server.ask("/tokenize", &request)["count"], server.ask(CHAT, &request)["usage"]["prompt_tokens"]);
    }
    let long = server.ask("/tokenize", &json!({"prompt": "🦀".repeat(1000)}));
    assert_eq!([&long["count"], &long["max_model_len"]], [4000, 128]);
}

#[test]
fn faults_are_named() {
    let server = Server::start(&["dense"]);
    for (path, body, words) in [
        ("/tokenize", json!({}), "exactly one"),
        ("/tokenize", json!({"content": "a", "prompt": "a"}), "exactly one"),
        ("/tokenize", json!({"prompt": [1]}), "`prompt` must be a text"),
        ("/tokenize", json!({"content": "a", "parse_special": "no"}), "`parse_special`"),
        ("/detokenize", json!({}), "`tokens` is required"),
        ("/detokenize", json!({"tokens": [-1]}), "`tokens` is malformed"),
        ("/detokenize", json!({"tokens": [320]}), "outside the vocabulary"),
    ] {
        let error = server.post(path, &body).error(400);
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
    }
}
