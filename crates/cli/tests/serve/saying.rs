//! A model that says given tokens, and what the server makes of them: which is text, which is thinking, and which is a call.

use std::fs;

use serde_json::{Value, json};
use tare_tests::{copy_of, edit_json, write_zero_checkpoint};

use crate::server::{CHAT, Server, TEXT, chat, joined, tare, with};

const HIDDEN: usize = 64;
const F16_ONE: [u8; 2] = [0x00, 0x3c];
const F16_EIGHT: [u8; 2] = [0x00, 0x48];
const END: &str = "<|endoftext|>";

/// A model that answers a prompt which ends in a newline with `pieces`, each one token. A piece is always followed as it was the first time.
pub fn saying(pieces: &[&str]) -> tempfile::TempDir {
    let model = copy_of("scripted");
    let mut ids = Vec::new();
    edit_json(&model.path().join("tokenizer.json"), |file| {
        ids.push(file["model"]["vocab"]["Ċ"].as_u64().unwrap() as usize);
        let added = file["added_tokens"].as_array_mut().unwrap();
        for piece in pieces {
            if !added.iter().any(|token| token["content"] == *piece) {
                added.push(with(&added[3], json!({"id": 302 + added.len(), "content": piece})));
            }
            ids.push(302 + added.iter().position(|token| token["content"] == *piece).unwrap());
        }
    });
    edit_json(&model.path().join("tokenizer_config.json"), |file| {
        file["chat_template"] =
            format!("{{# <tool_call><function= #}}{}", file["chat_template"].as_str().unwrap()).into();
    });
    write_zero_checkpoint(
        model.path(),
        &serde_json::from_slice(&fs::read(model.path().join("config.json")).unwrap()).unwrap(),
    );

    let path = model.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&bytes[8..start]).unwrap();
    let mut set = |tensor: &str, index: usize, value: [u8; 2]| {
        let at = start + header[tensor]["data_offsets"][0].as_u64().unwrap() as usize + 2 * index;
        bytes[at..at + 2].copy_from_slice(&value);
    };
    // Each token that is followed has a channel of its own.
    for (channel, pair) in ids.windows(2).enumerate().filter(|(at, pair)| !ids[..*at].contains(&pair[0])) {
        set("model.embed_tokens.weight", pair[0] * HIDDEN + channel, F16_ONE);
        set("model.norm.weight", channel, F16_ONE);
        set("lm_head.weight", pair[1] * HIDDEN + channel, F16_EIGHT);
    }
    fs::write(path, bytes).unwrap();
    model
}

fn serving(model: &tempfile::TempDir, flags: &[&str]) -> Server {
    Server::start(&[&[model.path().to_str().unwrap()], flags].concat())
}

fn offering(strict: bool) -> Value {
    let parameters = json!({"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]});
    let function = json!({"name": "bash", "parameters": parameters, "strict": strict});
    chat(json!({"tools": [{"type": "function", "function": function}], "max_tokens": 50}))
}

/// The reasoning, the content, the arguments and the finish reason, which are the same whole and streamed.
#[track_caller]
fn outcome(server: &Server, request: &Value) -> [String; 4] {
    let choice = server.ask(CHAT, request)["choices"][0].take();
    let keys = ["reasoning_content", "content", "tool_calls/0/function/arguments"];
    let pointers =
        |holder| [keys.map(|key| format!("/{holder}/{key}")).as_slice(), &["/finish_reason".into()]].concat();
    let whole =
        pointers("message").into_iter().map(|at| choice.pointer(&at).and_then(Value::as_str).unwrap_or("").into());
    let whole: Vec<String> = whole.collect();
    let chunks = server.stream(CHAT, request);
    assert_eq!(Vec::from_iter(pointers("delta").iter().map(|at| joined(&chunks, at))), whole);
    whole.try_into().unwrap()
}

const OPEN: &str = "<tool_call>\n<function=bash>\n<parameter=command>\n";
const CLOSE: &str = "\n</parameter>\n</function>\n</tool_call>";

#[test]
fn special_tokens_in_a_value_or_an_answer_come_back_as_written() {
    let model = saying(&[OPEN, "START = \"", "<|im_start|>", "\"; END = \"", "<|im_end|>", "\" ", CLOSE, END]);
    let expected = json!({"command": "START = \"<|im_start|>\"; END = \"<|im_end|>\" "});
    let [_, content, arguments, reason] = outcome(&serving(&model, &[]), &offering(false));
    assert_eq!((&*content, serde_json::from_str::<Value>(&arguments).unwrap(), &*reason), ("", expected, "tool_calls"));

    let model = saying(&["It opens with ", "<|im_start|>", "!!", END]);
    let server = serving(&model, &[]);
    assert_eq!(outcome(&server, &chat(json!({})))[1], "It opens with <|im_start|>!!");
    assert_eq!(outcome(&server, &chat(json!({"skip_special_tokens": true})))[1], "It opens with !!");
    assert_eq!(server.ask(TEXT, &json!({"prompt": "a\n", "temperature": 0}))["choices"][0]["text"], "It opens with !!");
}

#[test]
fn only_the_token_ends_the_thinking() {
    let model = saying(&["<think>", "It is </th", "ink> there", "</think>", "Yes.", END]);
    assert_eq!(outcome(&serving(&model, &[]), &chat(json!({}))), ["It is </think> there", "Yes.", "", "stop"]);
}

#[test]
fn a_call_in_a_fence_is_text_even_for_a_strict_tool() {
    let pieces = ["Use `", "<function=bash>` so:\n```\n", OPEN, "rm -r build", CLOSE, "\n```"];
    let model = saying(&[&pieces[..], &[END]].concat());
    let server = serving(&model, &[]);
    for strict in [false, true] {
        assert_eq!(outcome(&server, &offering(strict)), ["", &pieces.concat(), "", "stop"]);
    }
}

#[test]
fn a_call_counts_after_an_open_fence_in_open_thinking_and_without_its_closing_tags() {
    for (pieces, reasoning, content) in [
        (&["So:\n```sh\nls\n", OPEN, "pwd", CLOSE, END][..], "", "So:\n```sh\nls"),
        (&["<think>", "I will.\n", OPEN, "pwd", CLOSE, END], "I will.", ""),
        (&[OPEN, "pwd", "\n</function>", END], "", ""),
    ] {
        let found = outcome(&serving(&saying(pieces), &[]), &offering(false));
        assert_eq!(found, [reasoning, content, r#"{"command": "pwd"}"#, "tool_calls"]);
    }
}

#[test]
fn a_value_may_hold_an_example_even_where_the_call_is_enforced() {
    let example =
        ["<tool_call>\n<function=other>\n", "<parameter=path>\nx\n</parameter>\n</function>\n", "</tool_call>\nEOF"];
    let model = saying(&[&[OPEN, "cat <<EOF\n"], &example[..], &[CLOSE, END]].concat());
    let server = serving(&model, &[]);
    let expected = format!(r#"{{"command": {}}}"#, json!(format!("cat <<EOF\n{}", example.concat())));
    for strict in [false, true] {
        assert_eq!(outcome(&server, &offering(strict)), ["", "", &expected, "tool_calls"]);
    }
}

#[test]
fn a_call_that_the_model_leaves_unfinished_never_ends_with_tool_calls() {
    let model = saying(&[OPEN, "rm -r bu", END]);
    let server = serving(&model, &[]);
    let choice = server.ask(CHAT, &offering(false))["choices"][0].take();
    assert_eq!([&choice["message"]["content"], &choice["finish_reason"]], [&format!("{OPEN}rm -r bu"), "stop"]);
    assert_eq!(joined(&server.stream(CHAT, &offering(false)), "/finish_reason"), "stop");
}

#[test]
fn thinking_that_loops_is_closed_and_a_default_budget_closes_it_sooner() {
    // Nothing leads to `</think>`, which is followed by an answer.
    let model = saying(&["<think>", "Wait, ", "again. ", "Wait, ", "</think>", "Done.", END]);
    let request = chat(json!({}));
    let server = serving(&model, &[]);
    let [reasoning, content, _, reason] = outcome(&server, &request);
    assert_eq!([reasoning, content, reason], ["Wait, again. ".repeat(200), "Done.".into(), "stop".into()]);
    assert!(server.log().contains("thinking repeated itself"));

    let server = serving(&model, &["--reasoning-budget", "3"]);
    assert_eq!(outcome(&server, &request)[..2], ["Wait, again. Wait, ", "Done."]);
    assert_eq!(outcome(&server, &with(&request, json!({"thinking_budget_tokens": 1})))[0], "Wait, ");

    let arguments = ["run", model.path().to_str().unwrap(), "hi", "--temp", "0", "--reasoning-budget", "2"];
    let report: Value = serde_json::from_slice(&tare(&arguments).output().unwrap().stdout).unwrap();
    assert_eq!([&report["reasoning"], &report["text"]], ["Wait, again. ", "Done."]);
}
