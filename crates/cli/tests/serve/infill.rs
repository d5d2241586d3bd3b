//! Fill in the middle: `suffix` on `/v1/completions`, and `/infill`.

use serde_json::{Value, json};
use tare_tests::edit_json;

use crate::dialects::gathered;
use crate::server::{CHAT, Server, TEXT, chat, with};

const INFILL: &str = "/infill";
const MIDDLE: &str = "ok one\n    two\n\n  three\nfour";

/// `scripted`, which after `<|fim_middle|>` writes [`MIDDLE`] and then begins another file.
fn filler() -> (Server, tempfile::TempDir) {
    let copy = tare_tests::copy_of("scripted");
    edit_json(&copy.path().join("tokenizer.json"), |file| {
        for (old, new) in [
            ("X", "<|fim_prefix|>"),
            ("Y", "<|fim_suffix|>"),
            ("Z", "<|repo_name|>"),
            ("ĊĊ", "<|fim_middle|>"),
            ("E", "one\n  "),
            ("N", "  two\n\n "),
            ("D", " three\nfour"),
            ("!", "<|file_sep|>"),
        ] {
            let token = with(&file["added_tokens"][3], json!({"id": file["model"]["vocab"][old], "content": new}));
            file["added_tokens"].as_array_mut().unwrap().push(token);
        }
    });
    (Server::start(&[copy.path().to_str().unwrap(), "--slots", "1"]), copy)
}

fn request(more: Value) -> Value {
    with(&json!({"input_prefix": "a", "input_suffix": "b", "temperature": 0}), more)
}

/// Fails unless `text` was the prompt of the server's last request, which had `tokens`.
#[track_caller]
fn assert_last_prompt(server: &Server, text: &str, tokens: &Value) {
    let usage = &server.ask(TEXT, &json!({"prompt": text, "max_tokens": 1}))["usage"];
    assert_eq!([&usage["prompt_tokens"], &usage["prompt_tokens_details"]["cached_tokens"]], [tokens, tokens]);
}

#[test]
fn a_suffix_puts_each_prompt_between_the_markers() {
    let (server, _folder) = filler();
    let ids = server.ask("/tokenize", &json!({"content": "a"}))["tokens"].take();
    for prompt in [json!("a"), ids] {
        let answer = server.ask(TEXT, &json!({"prompt": prompt, "suffix": "b", "temperature": 0}));
        assert_eq!([&answer["choices"][0]["text"], &answer["choices"][0]["finish_reason"]], [MIDDLE, "stop"]);
        assert_last_prompt(&server, "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>", &answer["usage"]["prompt_tokens"]);
    }
    assert_eq!(server.post(TEXT, &json!({"prompt": "a", "suffix": "b", "echo": true})).error(400)["param"], "echo");
    assert_eq!(server.post(CHAT, &chat(json!({"suffix": "b"}))).error(400)["param"], "suffix");
}

#[test]
fn other_files_go_first_and_can_be_read_ahead() {
    let (server, _folder) = filler();
    let text = "let a = 1;\n".repeat(20);
    let extra = json!({"input_extra": [{"filename": "a.rs", "text": text, "time": [1, 2]}], "id_slot": 0});
    let ahead = json!({"input_prefix": "", "input_suffix": "", "n_predict": 0, "response_fields": [""]});
    assert_eq!(server.ask(INFILL, &with(&extra, ahead)), json!({}));

    let answer = server.ask(INFILL, &with(&request(extra), json!({"prompt": "ok"})));
    assert_eq!([&answer["content"], &answer["stop_type"]], [&MIDDLE[2..], "eos"]);
    let [cached, read] = ["cache_n", "prompt_n"].map(|key| answer["timings"][key].as_u64().unwrap());
    assert!(cached > 4 * read && answer["tokens_evaluated"] == cached + read, "{answer}");
    let files = format!("<|repo_name|>project\n<|file_sep|>a.rs\n{text}<|file_sep|>current\n");
    let prompt = files + "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>ok";
    assert_last_prompt(&server, &prompt, &answer["tokens_evaluated"]);
}

#[test]
fn a_middle_ends_with_its_block_or_at_a_limit() {
    let (server, _folder) = filler();
    for (more, content, stop_type, word) in [
        (json!({"n_indent": 0, "t_max_predict_ms": 600_000}), MIDDLE, "eos", ""),
        (json!({"n_indent": 4}), "ok one\n    two\n\n", "limit", ""),
        (json!({"n_indent": 2}), "ok one\n    two\n\n  three\n", "limit", ""),
        (json!({"n_indent": 4, "n_predict": 3}), "ok one\n  ", "limit", ""),
        (json!({"stop": ["two", "wo\n"]}), "ok one\n    ", "word", "two"),
    ] {
        let answer = server.ask(INFILL, &request(more.clone()));
        assert_eq!([&answer["content"], &answer["stop_type"], &answer["stopping_word"]], [content, stop_type, word]);
        let stream = server.post(INFILL, &with(&request(more), json!({"stream": true}))).text;
        let chunks = stream.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok());
        let chunks: Vec<Value> = chunks.collect();
        assert_eq!([gathered(&chunks, "/content"), gathered(&chunks, "/stop_type")], [content, stop_type]);
    }
    // Left alone, these lines would fill the context.
    let lines = json!({"logit_bias": [["one\n  ", 1000]], "t_max_predict_ms": 1});
    let answer = server.ask(INFILL, &request(lines));
    assert!(answer["content"].as_str().unwrap().ends_with("one\n") && answer["tokens_predicted"].as_u64() < Some(2000));

    let chosen = request(json!({"response_fields": ["content", "timings/predicted_n", "content", "unknown"]}));
    assert_eq!(server.ask(INFILL, &chosen), json!({"content": MIDDLE, "timings/predicted_n": 6}));
}

#[test]
fn a_faulty_request_and_a_model_without_the_markers_are_refused() {
    let (server, _folder) = filler();
    let faults = json!({"input_suffix": null, "input_extra": "a", "prompt": [1], "n": 2, "n_probs": 1, "n_indent": -1});
    for (name, value) in faults.as_object().unwrap() {
        assert_eq!(server.post(INFILL, &request(json!({name: value}))).error(400)["param"], **name);
    }
    let server = Server::start(&["scripted"]);
    for (path, body) in [(INFILL, request(json!({}))), (TEXT, json!({"prompt": "a", "suffix": "b"}))] {
        let expected = "scripted cannot fill in the middle, since it has no <|fim_prefix|> token";
        assert_eq!(server.post(path, &body).error(400)["message"], expected);
    }
    server.ask(TEXT, &json!({"prompt": "a", "suffix": ""}));
}
