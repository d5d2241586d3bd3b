//! The pieces that grammars are written with, in llguidance's dialect of Lark.

use serde_json::{Value, json};

/// Lark's strings are JSON's.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// Spaced as Python writes JSON. Free white space would let a weak model pad without end.
pub fn json_rule(mut schema: Value) -> String {
    schema["x-guidance"] = json!({"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": false});
    format!("%json {schema}")
}
