//! Images in each API.

use serde_json::{Value, json};
use tare_engine::{Spec, Tokenizer};
use tare_tests::fixtures;
use tare_tests::vision::{base64, cases, image_part, picture};

use crate::server::{CHAT, Server, folder_of, path, with};

const MODEL: &str = "vision/qwen3.5";
const QUESTION: &str = "The cache stores";

fn asking(parts: Value) -> Value {
    json!({"messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 8})
}

fn question() -> Value {
    json!({"type": "text", "text": QUESTION})
}

fn block(bytes: &[u8]) -> Value {
    json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": base64(bytes)}})
}

fn text_of(tokens: &[u32]) -> String {
    Tokenizer::load(&Spec::open(fixtures().join(MODEL)).unwrap()).unwrap().decode(tokens)
}

#[test]
fn every_api_gives_transformers_answer() {
    let server = Server::start(&[MODEL, "--kv", "f32"]);
    let cases = cases("qwen3.5");
    for case in &cases {
        let answer = server.ask(CHAT, &with(&asking(json!([])), json!({"messages": case.messages})));
        assert_eq!(answer["choices"][0]["message"]["content"], text_of(&case.greedy), "{}", case.name);
        assert_eq!(answer["usage"]["prompt_tokens"], case.tokens.len());
    }
    let file = picture("plain.png");
    let expected = json!(text_of(&cases[0].greedy));
    let messages = asking(json!([block(&file), question()]));
    assert_eq!(server.ask("/v1/messages", &messages)["content"][0]["text"], expected);
    assert_eq!(server.ask("/v1/messages/count_tokens", &messages)["input_tokens"], cases[0].tokens.len());

    let parts = json!([{"type": "input_image", "image_url": image_part(&file)["image_url"]["url"]}, question()]);
    let responses = json!({"input": [{"role": "user", "content": parts}], "temperature": 0, "max_output_tokens": 8});
    assert_eq!(server.ask("/v1/responses", &responses)["output"][0]["content"][0]["text"], expected);

    let ollama = json!({"stream": false, "options": {"temperature": 0, "num_predict": 8}});
    let message = json!({"role": "user", "content": QUESTION, "images": [base64(&file)]});
    assert_eq!(server.ask("/api/chat", &with(&ollama, json!({"messages": [message]})))["message"]["content"], expected);
    let generate = with(&ollama, json!({"prompt": QUESTION, "images": [base64(&file)]}));
    assert_eq!(server.ask("/api/generate", &generate)["response"], expected);
    let capabilities = &server.get("/api/tags").json()["models"][0]["capabilities"];
    assert!(capabilities.as_array().unwrap().contains(&json!("vision")));
}

#[test]
fn a_tools_image_reaches_the_model() {
    let server = Server::start(&[MODEL]);
    let file = picture("plain.png");
    let messages = |result: Value| {
        let turns = json!([
            {"role": "user", "content": "Look"},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "shot", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": result}]},
        ]);
        let usage = server.ask("/v1/messages", &json!({"messages": turns, "max_tokens": 1}))["usage"].take();
        usage["input_tokens"].as_u64().unwrap() + usage["cache_read_input_tokens"].as_u64().unwrap()
    };
    let responses = |output: Value| {
        let input = json!([
            {"role": "user", "content": "Look"},
            {"type": "function_call", "call_id": "a", "name": "shot", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": output},
        ]);
        server.ask("/v1/responses", &json!({"input": input, "max_output_tokens": 1}))["usage"]["input_tokens"]
            .as_u64()
            .unwrap()
    };
    // The picture's 96 rows, between two control tokens.
    assert_eq!(messages(json!([block(&file), question()])) - messages(json!([question()])), 98);
    let part = json!({"type": "input_image", "image_url": image_part(&file)["image_url"]["url"]});
    assert_eq!(responses(json!([part, question()])) - responses(json!([question()])), 98);
}

#[test]
fn a_bad_image_is_refused_by_name_and_no_address_is_opened() {
    let server = Server::start(&[MODEL]);
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let at = |url: String| json!({"type": "image_url", "image_url": {"url": url}});
    let file = picture("plain.png");
    let bad = [
        (at(format!("http://{}/a.png", listener.local_addr().unwrap())), "no file or address is opened"),
        (
            at(format!("file://{}", fixtures().join("vision/images/plain.png").display())),
            "no file or address is opened",
        ),
        (at("data:image/png;base64,@@".into()), "not base64"),
        (image_part(b"%PDF-1.7"), "not a PNG, JPEG, WebP or GIF"),
        (image_part(&file[..200]), "damaged"),
    ];
    for (part, words) in &bad {
        let error = server.post(CHAT, &asking(json!([question(), part]))).error(400);
        let message = error["message"].as_str().unwrap();
        assert!(message.contains("messages[0].content[1]") && message.contains(words), "{message}");
    }
    assert!(listener.accept().is_err());

    // In an earlier turn it would come with every request.
    let turns = json!([
        {"role": "user", "content": [bad[0].0]},
        {"role": "assistant", "content": "ok"},
        {"role": "user", "content": "and"},
    ]);
    server.ask(CHAT, &json!({"messages": turns, "max_tokens": 1}));
    let many = Value::from(vec![image_part(&file); 200]);
    assert_eq!(server.post(CHAT, &asking(many)).error(400)["code"], "context_length_exceeded");
}

#[test]
fn a_screenshot_that_was_cut_short_is_refused_once_and_then_left_out() {
    let server = Server::start(&[MODEL]);
    let cut = block(&picture("plain.png")[..200]);
    let turns = json!([
        {"role": "user", "content": "Look"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "shot", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [cut]}]},
    ]);
    let request = json!({"messages": turns, "max_tokens": 1});
    let is_refused = |request: &Value| {
        let answer = server.post("/v1/messages", request);
        answer.status == 400 && answer.text.contains("damaged")
    };
    assert!(is_refused(&request));
    server.ask("/v1/messages", &request);
    assert!(is_refused(&asking(json!([cut]))));
}

#[test]
fn a_screenshot_may_be_over_the_limit_on_a_body_and_text_may_not() {
    let folder = folder_of(&[("seeing", MODEL)]);
    for arguments in [&[MODEL][..], &["--models", path(&folder)]] {
        let server = Server::start(arguments);
        let mut file = picture("plain.png");
        file.resize(5 << 20, 0);
        let answer = server.ask(CHAT, &asking(json!([image_part(&file), question()])));
        assert_eq!(answer["usage"]["prompt_tokens"], cases("qwen3.5")[0].tokens.len());
        server.post(CHAT, &asking("word ".repeat(1 << 20).into())).error(413);
        let result = json!({"role": "tool", "content": {"data": "A".repeat(30 << 20)}});
        server.post(CHAT, &json!({"messages": [{"role": "user", "content": "Look"}, result]})).error(413);
        let memory = server.get("/v1/memory").json();
        assert!(
            memory["ledger"]["peak_rss_bytes"].as_u64().unwrap() < memory["plan"]["total_bytes"].as_u64().unwrap(),
            "{memory}"
        );
    }
}

#[test]
fn without_its_tower_a_model_still_reads_text() {
    for flags in [["--max-image-tokens", "0"], ["--memory", "300MB"]] {
        let server = Server::start(&[&[MODEL], &flags[..]].concat());
        server.ask(CHAT, &asking(json!([question()])));
        server.post(CHAT, &asking(json!([image_part(&picture("plain.png"))]))).error(400);
        assert_eq!(server.log().contains("reads only text here"), flags[0] == "--memory");
    }
}
