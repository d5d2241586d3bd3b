//! Keeps an enforced call to the properties that its tool lists. JSON Schema allows others unless it says not to, and a
//! small model then invents them.

use serde_json::Value;

/// Beside any of these, several schemas describe one object, and none lists all that it may have.
#[rustfmt::skip]
const COMBINING: [&str; 9] = [
    "allOf", "oneOf", "not", "if", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties",
    "minProperties",
];
/// Each of these says what an object holds, so two of them combine too.
const DESCRIBING: [&[&str]; 4] = [&["properties", "required"], &["$ref"], &["anyOf"], &["const", "enum"]];
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];

/// Sets `additionalProperties` to false on each object that lists its properties and is silent on others. A schema that
/// combines descriptions anywhere is closed only at its top, and only if the top does not.
pub fn close(schema: &mut Value) {
    if !combines_anywhere(schema) {
        close_throughout(schema);
    } else if !combines(schema) && !refers_to_top(schema) {
        close_one(schema);
    }
}

fn combines(schema: &Value) -> bool {
    let has_any = |keys: &[&str]| keys.iter().any(|key| schema.get(key).is_some());
    has_any(&COMBINING) || DESCRIBING.iter().filter(|keys| has_any(keys)).count() > 1
}

fn combines_anywhere(schema: &mut Value) -> bool {
    combines(schema) || inner(schema).into_iter().any(combines_anywhere)
}

fn refers_to_top(value: &Value) -> bool {
    match value {
        Value::Object(entries) => value["$ref"] == "#" || entries.values().any(refers_to_top),
        Value::Array(items) => items.iter().any(refers_to_top),
        _ => false,
    }
}

fn close_throughout(schema: &mut Value) {
    inner(schema).into_iter().for_each(close_throughout);
    close_one(schema);
}

fn close_one(schema: &mut Value) {
    let Some(listed) = schema["properties"].as_object().filter(|listed| !listed.is_empty()) else { return };
    let is_listed = |name: &Value| name.as_str().is_some_and(|name| listed.contains_key(name));
    if schema["required"].as_array().into_iter().flatten().all(is_listed)
        && schema.get("additionalProperties").is_none()
    {
        schema["additionalProperties"] = false.into();
    }
}

/// The schemas that stand directly inside one, apart from those under a keyword that combines.
fn inner(schema: &mut Value) -> Vec<&mut Value> {
    let mut found = Vec::new();
    for (key, value) in schema.as_object_mut().into_iter().flatten() {
        let is_named = ["properties", "patternProperties"].iter().chain(&DEFINITIONS).any(|name| name == key);
        let is_direct = ["items", "prefixItems", "additionalProperties", "anyOf"].contains(&key.as_str());
        match (value, is_direct) {
            (Value::Array(items), true) => found.extend(items),
            (value, true) => found.push(value),
            (Value::Object(entries), false) if is_named => found.extend(entries.values_mut()),
            _ => {}
        }
    }
    found
}
