//! Tool calls, found in the same way however the text is cut.

use std::sync::Arc;

use serde_json::{Value, json};
use tare_text::{CallStream, Flow, Piece, ToolTypes};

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
}

#[test]
fn what_is_no_call_stays_text() {
    let unfinished = ["<tool_call>{\"name\": \"f", r#"<tool_call>{"name": "f", "arguments": {"a": 1"#];
    for output in
        ["a < b\n\n", "x\n<tool_ca", "a\n<tool_call>\nnot JSON\n</tool_call>\nb"].into_iter().chain(unfinished)
    {
        check(output, output, &[]);
    }
}

#[test]
fn arguments_arrive_before_the_call_ends() {
    let pieces = CallStream::new(false).push("<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"b", false);
    assert_eq!(pieces, [Piece::Call("f".into()), Piece::Arguments("{\"a\": \"b".into())]);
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

fn json_call(arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>")
}

#[test]
fn slips_in_json_with_one_reading_are_mended() {
    for (written, mended) in [
        ("{\"text\": \"a\n\tb\"}", r#"{"text": "a\n\tb"}"#),
        (r#"{"text": "C:\users\d \u00e9"}"#, r#"{"text": "C:\\users\\d \u00e9"}"#),
        (r#"{"text": "print("a", "b")", "count": 1}"#, r#"{"text": "print(\"a\", \"b\")", "count": 1}"#),
        (r#"{"text": "a" "list": [1, 2,],}"#, r#"{"text": "a", "list": [1, 2]}"#),
        (
            r#"{'text': 'it\'s "so"', flag: True, 'maybe': None}"#,
            r#"{"text": "it's \"so\"", "flag": true, "maybe": null}"#,
        ),
        (r#"{"list": [{"a": 1}}"#, r#"{"list": [{"a": 1}]}"#),
    ] {
        check_with(xml, &json_call(written), "", &[["f", mended]]);
    }
    let open = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"text\": \"a\"";
    for ending in ["", "\n</tool_call>", "}", "}}}\n</tool_call>"] {
        check_with(xml, &format!("{open}{ending}"), "", &[["f", r#"{"text": "a"}"#]]);
    }
    check_with(
        xml,
        r#"<tool_call>{"name": "f", "count": 12345678901234567890123}</tool_call>"#,
        "",
        &[["f", r#"{"count": 12345678901234567890123}"#]],
    );
    check_with(
        xml,
        "<tool_call>\n<function=f>\n{\"count\": 1}\n</function>\n</tool_call>",
        "",
        &[["f", r#"{"count": 1}"#]],
    );
}

#[test]
fn a_value_gets_its_schemas_type_where_the_text_allows() {
    let written = r#"{"count": "7", "text": 7, "list": "[\"a\",]", "flag": "TRUE", "share": "much", "either": "7"}"#;
    let typed = r#"{"count": 7, "text": "7", "list": ["a"], "flag": true, "share": "much", "either": "7"}"#;
    check_with(xml, &json_call(written), "", &[["f", typed]]);
    check_with(xml, &json_call(r#"{"text": {"a": 1}}"#), "", &[["f", r#"{"text": "{\"a\": 1}"}"#]]);
    let call = xml_call("f", &[("count", "\"7\""), ("list", "['a', True]")]);
    check_with(xml, &call, "", &[["f", r#"{"count": 7, "list": ["a", true]}"#]]);
}

#[test]
fn an_xml_value_may_end_at_any_closing_tag_and_stray_text_is_kept() {
    let open = "<tool_call>\n<function=f>\n<parameter=text>\na\n";
    for (ending, text) in [
        ("</function>", ""),
        ("</tool_call>", ""),
        ("</parameter>\n", ""),
        ("</parameter>\nso\n</function>\n</tool_call>", "so"),
        (
            "</parameter>\n</function>\n</tool_call>\nIt ends with `</parameter>` always.",
            "It ends with `</parameter>` always.",
        ),
    ] {
        check_with(xml, &format!("{open}{ending}"), text, &[["f", r#"{"text": "a"}"#]]);
    }
}

#[test]
fn a_value_may_hold_an_example_of_a_call_or_only_its_closing_tags() {
    let example = xml_call("f", &[("maybe", "other"), ("text", "b")]);
    for content in [
        format!("Say:\n{example}\nDone."),
        example.clone(),
        "End with\n</parameter>\n</function>\n</tool_call>\nalways.".into(),
    ] {
        let arguments = format!(r#"{{"text": {}, "maybe": "NOTES.md"}}"#, Value::from(&*content));
        check_with(xml, &xml_call("f", &[("text", &content), ("maybe", "NOTES.md")]), "", &[["f", &arguments]]);
    }
}

#[test]
fn a_call_that_is_cut_short_is_never_taken_for_whole() {
    let example = xml_call("f", &[("maybe", "other"), ("text", "b")]);
    for (output, calls) in [
        // The fence might have been closed.
        (format!("```\n{example}"), 0),
        (format!("<tool_call>\n<function=f>\n<parameter=text>\nSay:\n{example}"), 1),
        ("<tool_call>\n<function=f>\n<parameter=text>\na\n</parameter>\n".into(), 1),
        ("<tool_call>\n{\"name\": \"f\", \"arguments\": {\"text\": \"a\"".into(), 1),
    ] {
        let mut stream = xml();
        stream.push_content(&output, Flow::Cut);
        assert_eq!((stream.calls(), stream.has_only_whole_calls()), (calls, false), "{output}");
    }
}

#[test]
fn where_nothing_is_streamed_an_unfinished_call_is_text() {
    let held = || {
        let mut stream = xml();
        stream.hold_until_whole();
        stream
    };
    let example = xml_call("f", &[("text", "b")]);
    for output in [
        json_call(r#"{"text": "rm -r bu}"#),
        json_call(r#"{"text": "a", ...}"#),
        format!("<tool_call>\n<function=f>\n<parameter=text>\nSay:\n{example}\nand"),
    ] {
        check_with(held, &output, &output, &[]);
    }
}

#[test]
fn outputs_that_other_engines_misread_keep_their_values() {
    for value in [
        "A tool call block ends with </tool_call> on its own.",
        "A parameter block ends with </parameter> here.",
        "def f():\n    return \"</parameter>\"\n",
        "Write <parameter=count>7</parameter> for a number.",
        "timeout 7\n7\", \"echo A=$A",
        "a &amp; b &lt; c",
        "",
    ] {
        let arguments = format!(r#"{{"text": {}}}"#, Value::from(value));
        check_with(xml, &xml_call("f", &[("text", value)]), "", &[["f", &arguments]]);
    }
    let both = [["f", r#"{"text": "a"}"#], ["g", r#"{"text": "b"}"#]];
    let function = |name, value| format!("<function={name}>\n<parameter=text>\n{value}</parameter>\n</function>\n");
    let [first, second] = [function("f", "a"), function("g", "b")];
    check_with(xml, &format!("<tool_call>\n{first}</tool_call>\n<tool_call>\n{second}</tool_call>"), "", &both);
    check_with(xml, &format!("<tool_call>\n{first}{second}</tool_call>"), "", &both);
    let prose = "Some models use `<function=f>`, and others <tool_call> with JSON.";
    check_with(xml, prose, prose, &[]);
}
