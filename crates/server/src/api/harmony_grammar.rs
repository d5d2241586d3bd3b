//! The grammar of a whole reply in Harmony. Thinking has no text in it, since the matcher is not shown any.

use serde_json::Value;
use tare_text::harmony::{ANALYSIS, CHANNEL, CONSTRAIN, END, MESSAGE, START, TO_FUNCTION};

use super::lark::{json_rule, literal};
use super::tools::Function;

/// `answer` is the rule for an answer, where there may be one. With `may_call`, the rule `call` is still to be added.
pub fn start(answer: Option<&str>, may_call: bool) -> String {
    let next = format!("{END} {START} \"assistant\"");
    let endings = [answer.map(|_| format!("\"final\" {MESSAGE} answer")), may_call.then(|| "call".into())];
    let endings = endings.into_iter().flatten().collect::<Vec<_>>().join(" | ");
    let answer = answer.map_or(String::new(), |rule| format!("answer: {rule}\n"));
    format!("start: {CHANNEL} (\"{ANALYSIS}\" {MESSAGE} {next} {CHANNEL})? ({endings})\n{answer}")
}

/// The rule `name`: a call from its channel to the end of its arguments.
pub fn call(name: &str, function: &Function, schema: Value) -> String {
    let head = literal(&format!("commentary {TO_FUNCTION}{} ", function.name));
    format!("{name}: {head} {CONSTRAIN} \"json\" {MESSAGE} {name}_arguments\n{name}_arguments: {}\n", json_rule(schema))
}
