//! The stated limits on a schema's size. What it costs to compile is bounded apart from these, in the helper process.

use std::collections::HashSet;

use serde_json::{Map, Value};

use crate::grammar::error::GrammarError;

/// Levels of objects and arrays in a schema's JSON.
pub const MOST_LEVELS: usize = 32;
/// The depths of everything that a schema's `$ref`s point to, added up.
pub const MOST_REFERENCED_LEVELS: usize = 1024;
/// The grammar of one schema, an answer's or a tool's.
pub const MOST_BYTES: usize = 128 << 10;
/// In such a schema. Compiling takes time that grows with their square.
pub const MOST_PROPERTIES: usize = 1000;

/// Counts references too, since llguidance follows them recursively.
pub fn check_depth(schema: &Value) -> Result<(), GrammarError> {
    if !schema.is_object() {
        return Err(GrammarError::OverLimit("must be a JSON Schema object".into()));
    }
    let mut references = HashSet::new();
    let levels = depth(schema, &mut references);
    if levels > MOST_LEVELS {
        return Err(GrammarError::OverLimit(format!("is {levels} levels deep, and the limit is {MOST_LEVELS}")));
    }
    // No chain of references is deeper than all their targets together. llguidance reads no escapes in a pointer.
    let mut referenced_levels = 0;
    for reference in references {
        let target =
            reference.strip_prefix('#').filter(|pointer| !pointer.contains('~')).and_then(|it| schema.pointer(it));
        referenced_levels += target.map_or(MOST_LEVELS, |target| depth(target, &mut HashSet::new()).max(1));
        if referenced_levels > MOST_REFERENCED_LEVELS {
            let cause = format!("refers to over {MOST_REFERENCED_LEVELS} levels of schema in all");
            return Err(GrammarError::OverLimit(cause));
        }
    }
    Ok(())
}

pub fn check_size(grammar_bytes: usize, properties: usize) -> Result<(), GrammarError> {
    check_limit(grammar_bytes, MOST_BYTES, "bytes")?;
    check_limit(properties, MOST_PROPERTIES, "properties")
}

pub fn check_limit(size: usize, most: usize, unit: &str) -> Result<(), GrammarError> {
    if size > most {
        return Err(GrammarError::OverLimit(format!("has {size} {unit} to enforce, and the limit is {most}")));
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
