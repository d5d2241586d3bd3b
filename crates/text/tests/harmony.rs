//! Replies in gpt-oss's Harmony.

use tare_formats::Spec;
use tare_text::harmony::MARKERS;
use tare_text::{CallStream, Delta, Piece, ReplyStream, Thinking, Tokenizer};

/// The reasoning, the content and the calls. `[end]` stands for the marker `<|end|>`, and text comes a byte at a time.
fn read(thinking: Thinking, calls: Option<CallStream>, stops: &[&str], reply: &str) -> [String; 3] {
    let mut stream = ReplyStream::new(thinking, &Vec::from_iter(stops.iter().map(|&stop| stop.into())));
    stream.read_harmony(calls.is_some());
    let mut whole = Delta::default();
    for part in reply.split(['[', ']']) {
        match format!("<|{part}|>") {
            marker if MARKERS.contains(&&*marker) => whole.append(&stream.push_added(&marker, true)),
            _ => part.bytes().for_each(|byte| whole.append(&stream.push(&[byte]))),
        }
    }
    whole.append(&stream.finish());
    let pieces =
        calls.map_or(Vec::new(), |mut calls| [calls.push_calls(stream.take_calls()), calls.push("", true)].concat());
    let spelled = pieces.into_iter().map(|piece| match piece {
        Piece::Call(name) => format!("{name}:"),
        Piece::Text(text) | Piece::Arguments(text) => text,
    });
    [whole.reasoning, whole.content, spelled.collect()]
}

const THOUGHT: &str = "[channel]analysis[message]é?[end][start]assistant";

#[test]
fn channels_become_reasoning_content_and_calls() {
    for (rest, content, calls) in [
        ("[channel]final[message] 🦀\n", " 🦀\n", ""),
        ("[channel]final [constrain]json[message]{}", "{}", ""),
        ("[channel]commentary to=functions.f [constrain]json[message]{\"a\": 1}", "", "f:{\"a\": 1}"),
        (" to=functions.f[channel]commentary json[message]{}", "", "f:{}"),
        ("[channel]analysis to=functions.a.b[constrain]json[message]", "", "a.b:{}"),
        (
            "[channel]commentary[message]Wait.[end][start]assistant[channel]commentary to=functions.f[message]1",
            "Wait.",
            "f:{\"arguments\":\"1\"}",
        ),
        ("[channel]commentary[message]Wait.[end][start]assistant[channel]final[message]7", "Wait.\n\n7", ""),
        ("[channel]final[message]<|end|><think><tool_call>", "<|end|><think><tool_call>", ""),
        ("[channel]fin", "", ""),
        ("[channel]final Hello there.", "Hello there.", ""),
        ("[channel]final [constrain]JSON[message]{}", "{}", ""),
        (
            "[channel]final[message]It ends with `[end]`, after [message].",
            "It ends with `<|end|>`, after <|message|>.",
            "",
        ),
        ("[channel]commentary to=functions.f {\"a\": 1,}", "", "f:{\"a\": 1}"),
        (
            "[channel]commentary to=functions.f[message]{\"a\": \"x[start]y[end]\"",
            "",
            "f:{\"a\": \"x<|start|>y<|end|>\"}",
        ),
        ("[channel]final[message]```\nto=functions.f {}\n```", "```\nto=functions.f {}\n```", ""),
    ] {
        let found = read(
            Thinking::Possible,
            Some(CallStream::apart(false, Default::default())),
            &[],
            &format!("{THOUGHT}{rest}"),
        );
        assert_eq!(found, ["é?", content, calls], "{rest}");
    }
}

#[test]
fn a_reply_that_strays_from_the_format_loses_no_text() {
    let long = "x".repeat(600);
    for (reply, reasoning, content) in [
        ("Hello.", "", "Hello."),
        (&long, "", &long),
        ("[channel]analysis[message]a[channel]final[message]b", "a", "b"),
        ("[message]b", "", "b"),
        ("Hello.[channel]final[message]b", "", "Hello.\n\nb"),
        ("[channel]final[message]a[end]b c", "", "a\n\nb c"),
        ("[channel]commentary to=functions.unoffered[message]{}", "", "{}"),
        ("[channel]analysis to=python[message]1 + 1", "1 + 1", ""),
    ] {
        assert_eq!(read(Thinking::Possible, None, &[], reply), [reasoning, content, ""]);
    }
}

#[test]
fn stop_strings_end_only_the_content_and_one_call_may_be_the_limit() {
    let reply = format!("{THOUGHT}[channel]final[message]a?b");
    assert_eq!(read(Thinking::Possible, None, &["?", "final"], &reply), ["é?", "a", ""]);
    let two = "[channel]commentary to=functions.f[message]{}[end][start]assistant[channel]commentary to=functions.g[message]{}";
    let calls =
        |only_one| read(Thinking::Possible, Some(CallStream::apart(only_one, Default::default())), &[], two)[2].clone();
    assert_eq!([calls(false), calls(true)], ["f:{}g:{}", "f:{}"]);
}

#[test]
fn a_prompt_may_end_inside_a_message() {
    assert_eq!(Thinking::after("<|start|>assistant"), Thinking::Possible);
    assert_eq!(Thinking::after("<|channel|>analysis<|message|>"), Thinking::Open);
    assert_eq!(Thinking::after("<|channel|>final<|message|>"), Thinking::Off);
    assert_eq!(read(Thinking::Open, None, &[], "a[end][start]assistant[channel]final[message]b"), ["a", "b", ""]);
}

#[test]
fn a_gguf_and_its_checkpoint_split_alike_and_end_at_an_answer_or_a_call() {
    let [json, gguf] = ["gpt-oss", "gpt-oss/model.gguf"].map(|model| {
        Tokenizer::load(&Spec::open(format!("{}/../../fixtures/{model}", env!("CARGO_MANIFEST_DIR"))).unwrap()).unwrap()
    });
    let text = "it's 12345 aB/\n/ IT'S e\u{301}<|end|>The cacheStores";
    assert_eq!(gguf.encode(text).unwrap(), json.encode(text).unwrap());
    for tokenizer in [json, gguf] {
        assert!(tokenizer.speaks_harmony());
        assert_eq!(tokenizer.decode(tokenizer.end_tokens()), "<|endoftext|><|return|><|call|>");
        assert_eq!(tokenizer.sampling_defaults().temperature, Some(1.0));
    }
}
