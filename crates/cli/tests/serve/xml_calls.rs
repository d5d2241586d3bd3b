//! Tool calls in XML, through the server. `tests/clients` holds enforced ones against a validator of schemas.

use serde_json::{Value, json};

use crate::server::{CHAT, joined, unthinking, with};
use crate::structured::caller;

const TAGS: &str = "<tool_call><function=";
const CALL: [&str; 3] = [
    "<tool_call>\n<function=save>\n<parameter=text>\n12",
    "3\n</parameter>\n<parameter=copies>\n",
    "9\n</parameter>\n</function>\n</tool_call>",
];

fn with_parameters(parameters: Value, strict: bool) -> Value {
    let function = json!({"name": "save", "parameters": parameters, "strict": strict});
    unthinking(json!({"tools": [{"type": "function", "function": function}], "parallel_tool_calls": false}))
}

fn save(strict: bool) -> Value {
    let properties = json!({"text": {"type": "string"}, "copies": {"type": "integer", "minimum": 1, "maximum": 6}});
    with_parameters(json!({"type": "object", "properties": properties, "required": ["text", "copies"]}), strict)
}

#[test]
fn under_auto_a_call_is_typed_by_its_schema_and_streams() {
    let (server, _folder) = caller(TAGS, CALL);
    let choice = &server.ask(CHAT, &save(false))["choices"][0];
    assert_eq!([&choice["message"]["content"], &choice["finish_reason"]], ["ok ", "tool_calls"]);
    let expected = json!({"name": "save", "arguments": r#"{"text": "123", "copies": 9}"#});
    assert_eq!(choice["message"]["tool_calls"][0]["function"], expected);

    let chunks = server.stream(CHAT, &save(false));
    let arguments = chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/delta/tool_calls/0/function/arguments"));
    assert_eq!(Vec::from_iter(arguments), [r#"{"text": "12"#, r#"3", "copies": "#, "9}"]);
}

#[test]
fn a_strict_call_is_enforced_even_without_its_opening_tag() {
    let bare = [CALL[0].trim_start_matches("<tool_call>\n"), CALL[1], CALL[2]];
    for pieces in [CALL, bare] {
        let (server, _folder) = caller(TAGS, pieces);
        let chunks = server.stream(CHAT, &save(true));
        let arguments: Value =
            serde_json::from_str(&joined(&chunks, "/delta/tool_calls/0/function/arguments")).unwrap();
        // The 9 that the model wants is outside the schema.
        assert!(arguments["text"] == "123" && (1..=6).any(|copies| arguments["copies"] == copies), "{arguments}");
    }
}

#[test]
fn what_xml_cannot_enforce_is_refused_if_the_tool_is_strict() {
    let (server, _folder) = caller(TAGS, CALL);
    let one = |schema: Value| json!({"properties": {"a": schema}});
    let doubling = (0..12).map(|at| {
        let next = json!({"$ref": format!("#/$defs/n{}", at + 1)});
        (format!("n{at}"), json!({"anyOf": [next, next]}))
    });
    let definitions: Value = doubling.chain([("n12".into(), json!({"type": "string"}))]).collect();
    let referring: Value = (0..80).map(|at| (at.to_string(), json!({"$ref": "#/$defs/n"}))).collect();
    for (parameters, words) in [
        (json!({"minProperties": 1}), "`minProperties`"),
        (one(json!({"type": "string", "format": "unheard-of"})), "`format`"),
        (one(json!({"type": "string", "not": {"const": "a"}})), "`not`"),
        (one(json!({"$ref": "#/nowhere"})), "`$ref`"),
        (json!({"properties": {"a>b": {}}}), "name"),
        (with(&one(json!({"$ref": "#/$defs/n0"})), json!({"$defs": definitions})), "too many alternatives"),
        (json!({"properties": referring, "$defs": {"n": {"type": "array"}}}), "131072 bytes"),
    ] {
        let required = json!({"tool_choice": "required", "max_tokens": 30});
        let error = server.post(CHAT, &with(&with_parameters(parameters.clone(), true), required.clone())).error(400);
        assert_eq!(error["param"], "tools[0].function.parameters");
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
        let loose = server.ask(CHAT, &with(&with_parameters(parameters, false), required));
        assert_eq!(loose["choices"][0]["message"]["tool_calls"][0]["function"]["name"], "save");
    }
}
