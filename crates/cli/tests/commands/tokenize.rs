use serde_json::Value;

use crate::{file, json, name, refuses, succeeds};

fn expected() -> Value {
    serde_json::from_str(include_str!("../../../../fixtures/text/expected.json")).unwrap()
}

#[test]
fn a_files_text_is_taken_exactly() {
    for (text, ids) in expected()["tokens"].as_object().unwrap() {
        let found = json(&["tokenize", "dense/model.gguf", "--file", name(&file(format!("\u{FEFF}{text}")))]);
        assert_eq!((&found["tokens"], found["text"].as_str()), (ids, Some(text.as_str())));
    }
}

#[test]
fn plain_output_is_a_token_list() {
    let text = "The cache stores one key and one value per token.";
    let ids: Vec<u32> = succeeds(&["tokenize", "dense", text]).stdout.split_whitespace().flat_map(str::parse).collect();
    assert_eq!(Value::from(ids), expected()["tokens"][text]);
}

#[test]
fn a_chat_renders_as_in_transformers() {
    let chats: Value = serde_json::from_str(include_str!("../../../../fixtures/text/chats.json")).unwrap();
    for (case, text) in expected()["own"].as_object().unwrap() {
        let saved = file(format!("\u{FEFF}{:#}\n", chats[case]).replace('\n', "\r\n"));
        for model in ["dense", "dense/model.gguf"] {
            assert_eq!(json(&["tokenize", model, "--chat", name(&saved)])["text"], *text, "{case}");
        }
    }
}

#[test]
fn a_bad_chat_names_its_file() {
    for (body, cause) in
        [("{\"messages\": [", "line 1"), ("{\"messages\": [{\"role\": \"x\", \"content\": \"\"}]}", "role")]
    {
        let saved = file(body);
        refuses(&["tokenize", "dense", "--chat", name(&saved)], &[name(&saved), cause]);
    }
}
