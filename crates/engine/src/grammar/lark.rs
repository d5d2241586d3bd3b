//! The pieces that grammars are written with, in llguidance's dialect of Lark.

use serde_json::{Value, json};
use tare_text::harmony::{ANALYSIS, CHANNEL, END, MESSAGE, START};

/// Lark's strings are JSON's.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// Spaced as Python writes JSON. Free white space would let a weak model pad without end.
pub fn json_rule(mut schema: Value) -> String {
    schema["x-guidance"] = json!({"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": false});
    format!("%json {schema}")
}

/// `ascii_classes` names those of `\d`, `\w` and `\s` that are to match only ASCII, as `"dw"` does.
pub fn regex_rule(pattern: &str, ascii_classes: &str) -> String {
    format!("/{}/", llguidance::regex_to_lark(pattern, ascii_classes))
}

/// The grammar of a reply whose content is just what `rule` matches.
pub fn answer_alone(rule: &str, is_harmony: bool) -> String {
    if is_harmony { harmony_start(Some(rule), false) } else { format!("start: answer\nanswer: {rule}\n") }
}

/// The first rules of a whole reply in Harmony. Thinking has no text in them, since the matcher is not shown any.
///
/// `answer` is the rule for an answer, where there may be one. With `may_call`, the rule `call` is still to be added.
pub fn harmony_start(answer: Option<&str>, may_call: bool) -> String {
    let next = format!("{END} {START} \"assistant\"");
    let endings = [answer.map(|_| format!("\"final\" {MESSAGE} answer")), may_call.then(|| "call".into())];
    let endings = endings.into_iter().flatten().collect::<Vec<_>>().join(" | ");
    let answer = answer.map_or(String::new(), |rule| format!("answer: {rule}\n"));
    format!("start: {CHANNEL} (\"{ANALYSIS}\" {MESSAGE} {next} {CHANNEL})? ({endings})\n{answer}")
}
