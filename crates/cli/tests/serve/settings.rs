//! A model's own settings stand where a request gives none.

use serde_json::{Value, json};
use tare_tests::{copy_of, edit_json};

use crate::server::{CHAT, Server, TEXT, ids, unthinking, with};

#[test]
fn a_models_penalties_are_the_defaults() {
    for key in ["presence_penalty", "frequency_penalty"] {
        let model = copy_of("moe");
        edit_json(&model.path().join("generation_config.json"), |settings| settings[key] = json!(-50));
        let server = Server::start(&[model.path().to_str().unwrap()]);
        let body = json!({"prompt": ids(1, 8), "temperature": 0, "max_tokens": 12});
        let text = |more: Value| server.ask(TEXT, &with(&body, more))["choices"][0]["text"].clone();
        assert_eq!(text(json!({})), text(json!({key: -50})), "{key}");
        assert_ne!(text(json!({})), text(json!({key: 0})), "{key}");
    }
}

#[test]
fn a_models_stop_strings_stand_unless_the_request_has_its_own() {
    let model = copy_of("scripted");
    edit_json(&model.path().join("generation_config.json"), |settings| settings["stop_strings"] = json!(["END"]));
    let server = Server::start(&[model.path().to_str().unwrap()]);
    for (more, content) in [(json!({}), "ok "), (json!({"stop": "!"}), "ok END")] {
        assert_eq!(server.ask(CHAT, &unthinking(more))["choices"][0]["message"]["content"], content);
    }
}
