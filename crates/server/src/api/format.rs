//! Reads `response_format`, and writes the grammar that it and the tools hold a reply to.

use std::collections::HashSet;

use serde_json::{Map, Value, json};
use tare_text::{CALL_CLOSE, CALL_OPEN};

use super::fields::Fields;
use super::tools::Tools;
use super::{Refusal, Result};
use crate::limits;
use crate::model::Model;

/// The schema of the content, if it is to be JSON.
pub fn schema(fields: &mut Fields) -> Result<Option<Value>> {
    let Some(format) = fields.value("response_format") else { return Ok(None) };
    let mut format = Fields::of("response_format", format)?;
    let schema = match format.need::<String>("type")?.as_str() {
        "text" => None,
        "json_object" => Some(any_object()),
        "json_schema" => {
            let mut given = Fields::of(&format.name("json_schema"), format.need("json_schema")?)?;
            // A schema is enforced whether or not it is strict.
            given.flag("strict")?;
            given.take::<String>("name")?;
            given.take::<String>("description")?;
            let schema = given.value("schema").unwrap_or_else(any_object);
            check_schema(&given.name("schema"), &schema)?;
            given.finish().and(Ok(Some(schema)))?
        }
        _ => return Err(Refusal::invalid(&format.name("type"), "must be text, json_object or json_schema")),
    };
    format.finish().and(Ok(schema))
}

fn any_object() -> Value {
    json!({"type": "object"})
}

/// llguidance walks a schema recursively, references included, so its depth is bounded here.
pub fn check_schema(param: &str, schema: &Value) -> Result<()> {
    if !schema.is_object() {
        return Err(Refusal::invalid(param, "must be a JSON Schema object"));
    }
    let mut references = HashSet::new();
    let levels = depth(schema, &mut references);
    if levels > limits::SCHEMA_DEPTH {
        return Err(Refusal::invalid(
            param,
            format!("is {levels} levels deep, and the limit is {}", limits::SCHEMA_DEPTH),
        ));
    }
    // No chain of references is deeper than all their targets together. llguidance reads no escapes in a pointer.
    let mut left = limits::REFERENCED_LEVELS;
    for reference in references {
        let target =
            reference.strip_prefix('#').filter(|pointer| !pointer.contains('~')).and_then(|it| schema.pointer(it));
        let levels = target.map_or(limits::SCHEMA_DEPTH, |target| depth(target, &mut HashSet::new()).max(1));
        left = left.checked_sub(levels).ok_or_else(|| {
            Refusal::invalid(param, format!("refers to over {} levels of schema in all", limits::REFERENCED_LEVELS))
        })?;
    }
    Ok(())
}

/// The levels of objects and arrays in `value`. Gathers each `$ref` on the way.
fn depth<'a>(value: &'a Value, references: &mut HashSet<&'a str>) -> usize {
    references.extend(value["$ref"].as_str());
    match value {
        Value::Array(items) => 1 + items.iter().map(|item| depth(item, references)).max().unwrap_or(0),
        Value::Object(entries) => 1 + entries.values().map(|entry| depth(entry, references)).max().unwrap_or(0),
        _ => 0,
    }
}

/// The properties that a schema names, at any depth.
fn properties(value: &Value) -> usize {
    let listed = value["properties"].as_object().map_or(0, Map::len);
    let inner = value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(Map::values));
    listed.max(value["required"].as_array().map_or(0, Vec::len)) + inner.map(properties).sum::<usize>()
}

/// A grammar that is known to compile, or `None` where the reply is free.
pub fn grammar(model: &Model, tools: &Tools, schema: Option<Value>) -> Result<Option<String>> {
    let checked = |grammar: String, properties: usize, param: &str| {
        let sizes = [(grammar.len(), limits::SCHEMA_BYTES, "bytes"), (properties, limits::PROPERTIES, "properties")];
        if let Some((size, most, unit)) = sizes.into_iter().find(|(size, most, _)| size > most) {
            return Err(Refusal::invalid(param, format!("has {size} {unit} to enforce, and the limit is {most}")));
        }
        let compiled = model.constraint(&grammar).map(drop);
        compiled.map_err(|cause| Refusal::bad("invalid_schema", format!("`{param}`: {cause}")).about(param))?;
        Ok(Some(grammar))
    };
    let in_answer = schema.as_ref().map_or(0, properties);
    let answer = schema.map(|schema| format!("answer: {}\n", json_rule(schema)));
    if let Some(answer) = &answer {
        let alone = checked(format!("start: answer\n{answer}"), in_answer, "response_format")?;
        if tools.callable.is_empty() {
            return Ok(alone);
        }
    }
    let (open, close) = (literal(CALL_OPEN), literal(&format!("}}\n{CALL_CLOSE}")));
    let calls = format!("{open} call ({} call)*", literal(&format!("\n{CALL_OPEN}")));
    let start = match answer {
        _ if tools.required => format!("start: {calls}\n"),
        Some(answer) => format!("start: answer | {calls}\n{answer}"),
        None if tools.narrowed || tools.callable.iter().any(|function| function.strict) => {
            format!("start: (opening call)* TEXT\nopening[lazy]: TEXT {open}\nTEXT: /(?s:.*)/\n")
        }
        None => return Ok(None),
    };
    let with_calls = |every_schema: bool| {
        let names: Vec<_> = (0..tools.callable.len()).map(|index| format!("call_{index}")).collect();
        let mut grammar = format!("{start}call: ({}) {close}\n", names.join(" | "));
        let mut in_all = in_answer;
        for (name, function) in names.iter().zip(&tools.callable) {
            let head = literal(&format!("\n{{\"name\": {}, \"arguments\": ", literal(&function.name)));
            let schema = if every_schema || function.strict { function.parameters.clone() } else { any_object() };
            in_all += properties(&schema);
            grammar += &format!("{name}: {head} {name}_arguments\n{name}_arguments: {}\n", json_rule(schema));
        }
        checked(grammar, in_all, "tools")
    };
    // A tool that is not strict may use keywords that cannot be enforced. Its arguments are then any object.
    with_calls(true).or_else(|_| with_calls(false))
}

/// Lark's strings are JSON's.
fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// Spaced as Python writes JSON. Free white space would let a weak model pad without end.
fn json_rule(mut schema: Value) -> String {
    schema["x-guidance"] = json!({"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": false});
    format!("%json {schema}")
}
