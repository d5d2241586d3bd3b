//! Keys that ask for something that tare does not do. A file that has one is refused, since its results could be wrong.

use std::env;

use serde_json::Value;
use tare_files::{Fields, printable};

/// Lists, with commas between them, the keys that the user knows to be harmless.
const IGNORE_VARIABLE: &str = "TARE_IGNORE_KEYS";

/// Whether a key's value asks for anything. `harmless` lists the values that do not.
pub(crate) fn asks(value: &Value, harmless: &Value) -> bool {
    // A GGUF may write a flag as a number, and a config 1 as 1.0.
    let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
    let is_same = |other: &Value| other == value || number(other).is_some() && number(other) == number(value);
    match value {
        Value::Null => false,
        Value::Array(items) => items.iter().any(|item| asks(item, harmless)),
        Value::Object(entries) => !entries.is_empty(),
        _ => !harmless.as_array().is_some_and(|values| values.iter().any(is_same)),
    }
}

/// The keys of `table` that ask for something, each with its prefix. `table` gives each key its harmless values.
pub(crate) fn asking(keys: Fields, table: &Value) -> Vec<String> {
    let rows = table.as_object().into_iter().flatten();
    let found = rows.filter(|(key, harmless)| keys.get(key).is_some_and(|value| asks(value, harmless)));
    found.map(|(key, _)| format!("{}{key}", keys.prefix)).collect()
}

/// Why a file with these keys is refused, unless the user has waived them all.
pub(crate) fn refusal(keys: &[String]) -> Option<String> {
    let waived = env::var(IGNORE_VARIABLE).unwrap_or_default();
    let is_waived = |key: &str| waived.split(',').any(|entry| is_under(key, entry.trim()));
    let mut left = keys.iter().filter(|key| !is_waived(key));
    let first = printable(left.next()?);
    let others = match left.count() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    Some(format!(
        "tare does not apply `{first:.120}`{others}, which may change the result; name a key in {IGNORE_VARIABLE} to \
         run without it"
    ))
}

/// Whether `key` is `group`, or starts with it and a dot.
pub(crate) fn is_under(key: &str, group: &str) -> bool {
    key.strip_prefix(group).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}
