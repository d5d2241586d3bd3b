//! Tool calls, found in the same way however the text is cut.

use std::sync::Arc;

use serde_json::{Value, json};
use tare_text::{CallStream, Piece, ToolTypes};

/// The text, and each call's name and arguments.
fn read(mut stream: CallStream, pieces: &[&str]) -> (String, Vec<[String; 2]>) {
    let (mut text, mut calls) = (String::new(), Vec::<[String; 2]>::new());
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
    check_with(CallStream::default, output, text, calls);
}

#[track_caller]
fn check_with(stream: fn() -> CallStream, output: &str, text: &str, calls: &[[&str; 2]]) {
    let expected = (text.to_owned(), calls.iter().map(|call| call.map(String::from)).collect());
    for (at, _) in output.char_indices() {
        assert_eq!(read(stream(), &[&output[..at], &output[at..]]), expected, "cut at {at}");
    }
    assert_eq!(read(stream(), &output.split("").collect::<Vec<_>>()), expected);
}

const ADD: &str = "<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": [1, {}]}}\n</tool_call>";
const ADDED: [&str; 2] = ["add", r#"{"a": [1, {}]}"#];

#[test]
fn calls_are_set_apart_from_the_text_round_them() {
    check(ADD, "", &[ADDED]);
    check(&format!("Voilà.\n{ADD}\n{ADD}\n"), "Voilà.", &[ADDED; 2]);
    assert_eq!(read(CallStream::new(true), &[ADD, ADD]).1.len(), 1);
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

fn tools() -> Arc<ToolTypes> {
    let properties = json!({
        "text": {"type": "string"}, "count": {"type": "integer"}, "share": {"type": "number"}, "flag": {"type": "boolean"},
        "list": {"type": "array"}, "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "free": {},
        "point": {"$ref": "#/$defs/point"}, "level": {"enum": ["1", "2"]}, "either": {"type": ["string", "integer"]},
        "wrapped": {"allOf": [{"$ref": "#/$defs/count"}]}, "cycle": {"$ref": "#/properties/cycle"},
    });
    let definitions = json!({"point": {"type": "object"}, "count": {"type": "integer"}});
    let mut tools = ToolTypes::default();
    tools.add("f", &json!({"properties": properties, "$defs": definitions}));
    tools.add("g", &json!({"$ref": "#/$defs/all", "$defs": {"all": {"properties": {"text": {"type": "string"}}}}}));
    Arc::new(tools)
}

fn xml() -> CallStream {
    CallStream::xml(false, tools())
}

fn xml_call(name: &str, parameters: &[(&str, &str)]) -> String {
    let each = parameters.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n"));
    format!("<tool_call>\n<function={name}>\n{}</function>\n</tool_call>", String::from_iter(each))
}

#[test]
fn xml_calls_are_set_apart_from_the_text_round_them() {
    let call = xml_call("f", &[("text", "é"), ("count", "7")]);
    let found = ["f", r#"{"text": "é", "count": 7}"#];
    check_with(xml, &format!("Voilà.\n\n{call}\n{}\n", xml_call("now", &[])), "Voilà.", &[found, ["now", "{}"]]);
    check_with(xml, &xml_call("g", &[("text", "7")]), "", &[["g", r#"{"text": "7"}"#]]);
    assert_eq!(read(CallStream::xml(true, tools()), &[&call, &call]).1.len(), 1);
}

#[test]
fn an_xml_value_takes_the_type_that_its_schema_allows() {
    for (key, text, json) in [
        ("text", "7", r#""7""#),
        ("text", "null", r#""null""#),
        ("text", "", r#""""#),
        ("count", " -7 ", "-7"),
        ("count", "123456789012345678901234567890", "123456789012345678901234567890"),
        ("count", "7.5", r#""7.5""#),
        ("count", "seven", r#""seven""#),
        ("share", "7", "7"),
        ("share", "1e-3", "1e-3"),
        ("flag", "True", "true"),
        ("flag", "false", "false"),
        ("list", r#"[1, "a"]"#, r#"[1, "a"]"#),
        ("list", "[1,", r#""[1,""#),
        ("maybe", "null", "null"),
        ("maybe", "None", "null"),
        ("maybe", "7", r#""7""#),
        ("maybe", r#""a""#, r#""\"a\"""#),
        ("point", r#"{"x": 1}"#, r#"{"x": 1}"#),
        ("level", "1", r#""1""#),
        ("either", "7", "7"),
        ("either", "007", r#""007""#),
        ("wrapped", "7", "7"),
        ("cycle", "7", "7"),
        ("free", "[]", "[]"),
        ("free", "None", r#""None""#),
        ("unlisted", "true", "true"),
    ] {
        check_with(xml, &xml_call("f", &[(key, text)]), "", &[["f", &format!(r#"{{"{key}": {json}}}"#)]]);
    }
}

#[test]
fn an_xml_string_keeps_every_character_and_any_tag_that_does_not_end_it() {
    let tags =
        "a</parameter>b\n</parameter>\nc\n<parameter=text>\n<parameter=other>\n</function>\nd<tool_call></tool_call><";
    for text in ["\n  a \"b\" \\n\t\n", "if a < b && c > d {}", tags] {
        for key in ["text", "maybe"] {
            let text = text.replace("=text", &format!("={key}"));
            let arguments = format!(r#"{{"{key}": {}, "count": 1}}"#, Value::from(&*text));
            check_with(xml, &xml_call("f", &[(key, &text), ("count", "1")]), "", &[["f", &arguments]]);
        }
    }
}

#[test]
fn an_xml_call_with_a_tag_or_a_newline_left_out_is_still_one() {
    let call = xml_call("f", &[("text", "a"), ("count", "1")]);
    for slip in [
        call.replace("<tool_call>\n", ""),
        call.replace("\n</tool_call>", ""),
        call.replace("</function>\n", ""),
        call.replace("\n</function>\n</tool_call>", ""),
        call.replace("</parameter>\n", ""),
        call.replace('\n', ""),
    ] {
        check_with(xml, &slip, "", &[["f", r#"{"text": "a", "count": 1}"#]]);
    }
}

#[test]
fn what_is_no_xml_call_stays_text() {
    for output in
        ["a < b\n\n", "x\n<tool_ca", "<tool_call>\nprose\n</tool_call>", "write <function=name>", "<function=f"]
    {
        check_with(xml, output, output, &[]);
    }
}

#[test]
fn an_xml_string_arrives_as_it_is_written_and_one_that_is_cut_short_stays_unfinished() {
    let start = "<tool_call>\n<function=f>\n<parameter=text>\nfn main";
    assert_eq!(xml().push(start, false), [Piece::Call("f".into()), Piece::Arguments(r#"{"text": "fn main"#.into())]);
    check_with(xml, start, "", &[["f", r#"{"text": "fn main"#]]);
}
