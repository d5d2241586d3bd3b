//! Tool calls, found in the same way however the text is cut.

use tare_text::{CallStream, Piece};

/// The text, and each call's name and arguments.
fn read(pieces: &[&str], only_one: bool) -> (String, Vec<[String; 2]>) {
    let (mut stream, mut text, mut calls) = (CallStream::new(only_one), String::new(), Vec::<[String; 2]>::new());
    for (index, piece) in pieces.iter().enumerate() {
        for found in stream.push(piece, index + 1 == pieces.len()) {
            match found {
                Piece::Text(more) => text += &more,
                Piece::Call(name) => calls.push([name, String::new()]),
                Piece::Arguments(more) => calls.last_mut().unwrap()[1] += &more,
            }
        }
    }
    assert_eq!(stream.calls(), calls.len());
    (text, calls)
}

#[track_caller]
fn check(output: &str, text: &str, calls: &[[&str; 2]]) {
    let expected = (text.to_owned(), calls.iter().map(|call| call.map(String::from)).collect());
    for (at, _) in output.char_indices() {
        assert_eq!(read(&[&output[..at], &output[at..]], false), expected, "cut at {at}");
    }
    assert_eq!(read(&output.split("").collect::<Vec<_>>(), false), expected);
}

const ADD: &str = "<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": [1, {}]}}\n</tool_call>";
const ADDED: [&str; 2] = ["add", r#"{"a": [1, {}]}"#];

#[test]
fn calls_are_set_apart_from_the_text_round_them() {
    check(ADD, "", &[ADDED]);
    check(&format!("Voilà.\n{ADD}\n{ADD}\n"), "Voilà.", &[ADDED; 2]);
    assert_eq!(read(&[ADD, ADD], true).1.len(), 1);
}

#[test]
fn a_tag_or_a_brace_in_a_string_ends_nothing() {
    let arguments = r#"{"s":"é \"} </tool_call> \\"}"#;
    check(&format!(r#"<tool_call>{{"name":"f","arguments":{arguments}}}</tool_call>"#), "", &[["f", arguments]]);
    check(&format!(r#"<tool_call>{{"arguments":{arguments},"name":"f"}}</tool_call>"#), "", &[["f", arguments]]);
}

#[test]
fn rarer_forms_are_calls_too() {
    check(r#"<tool_call>{"name": "now"}</tool_call>"#, "", &[["now", "{}"]]);
    check(r#"<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}"#, "", &[["f", r#"{"a": 1}"#]]);
    check(r#"<tool_call>{"name": "f", "arguments": {"a": 1"#, "", &[["f", r#"{"a": 1"#]]);
}

#[test]
fn what_is_no_call_stays_text() {
    for output in ["a < b\n\n", "x\n<tool_ca", "a\n<tool_call>\nnot JSON\n</tool_call>\nb", "<tool_call>{\"name\": \"f"]
    {
        check(output, output, &[]);
    }
}

#[test]
fn arguments_arrive_before_the_call_ends() {
    let pieces = CallStream::new(false).push("<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a", false);
    assert_eq!(pieces, [Piece::Call("f".into()), Piece::Arguments("{\"a".into())]);
}
