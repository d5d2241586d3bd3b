//! The stated limits on a schema's size. What it costs to compile is bounded apart from these, in the helper process.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::{Refusal, Result};
use crate::limits;

/// Counts references too, since llguidance follows them recursively.
pub fn check_depth(param: &str, schema: &Value) -> Result<()> {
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
pub fn properties(value: &Value) -> usize {
    let listed = value["properties"].as_object().map_or(0, Map::len);
    let inner = value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(Map::values));
    listed.max(value["required"].as_array().map_or(0, Vec::len)) + inner.map(properties).sum::<usize>()
}
