//! The grammar of a tool call in Harmony.

use serde_json::Value;
use tare_text::harmony::{CONSTRAIN, MESSAGE, TO_FUNCTION};

use crate::request::tools::Function;
use tare_engine::lark::{json_rule, literal};

/// The rule `name`: a call from its channel to the end of its arguments.
pub fn call(name: &str, function: &Function, schema: Value) -> String {
    let head = literal(&format!("commentary {TO_FUNCTION}{} ", function.name));
    format!("{name}: {head} {CONSTRAIN} \"json\" {MESSAGE} {name}_arguments\n{name}_arguments: {}\n", json_rule(schema))
}
