//! Writes a conversation's calls, results and thinking into its messages' text, in Qwen3's tags.

use serde_json::{Value, json};

use crate::calls::{CALL_CLOSE, CALL_OPEN};
use crate::conversation::pairing::calls_of;
use crate::reply::{THINK_CLOSE, THINK_OPEN};
use crate::template::control::Marks;
use crate::template::python;

const RESULT_OPEN: &str = "<tool_response>";
const RESULT_CLOSE: &str = "</tool_response>";
/// All that this file marks as control tokens, where the vocabulary has them.
pub(crate) const TAGS: [&str; 6] = [CALL_OPEN, CALL_CLOSE, RESULT_OPEN, RESULT_CLOSE, THINK_OPEN, THINK_CLOSE];

pub(crate) fn said(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// Adds text to the last message if that has this role, since some templates want the roles to alternate.
pub(crate) fn append(messages: &mut Vec<Value>, role: &str, text: &str) {
    match messages.last_mut().filter(|last| last["role"] == role).map(|last| &mut last["content"]) {
        Some(Value::String(content)) => *content += &format!("\n\n{text}"),
        _ => messages.push(said(role, text)),
    }
}

/// What a string spells in JSON, even where it has been quoted twice. Anything else stays as it is.
pub(crate) fn parsed(value: Value) -> Value {
    value.as_str().and_then(|text| serde_json::from_str(text).ok()).map_or(value, parsed)
}

/// The message with its calls after its content.
pub(crate) fn spell_calls(mut message: Value, marks: &Marks) -> Value {
    let mut lines = Vec::new();
    lines.extend(message["content"].as_str().filter(|content| !content.is_empty()).map(String::from));
    for call in calls_of(&message) {
        let function = &call["function"];
        let body = json!({"name": function["name"], "arguments": parsed(function["arguments"].clone())});
        lines.push(between(CALL_OPEN, &python::dumps(&body), CALL_CLOSE, marks));
    }
    message["content"] = lines.join("\n").into();
    if let Value::Object(keys) = &mut message {
        keys.shift_remove("tool_calls");
    }
    message
}

pub(crate) fn spell_result(content: &str, marks: &Marks) -> String {
    between(RESULT_OPEN, content, RESULT_CLOSE, marks)
}

fn between(open: &str, text: &str, close: &str, marks: &Marks) -> String {
    format!("{}\n{text}\n{}", marks.mark(open), marks.mark(close))
}

/// A past reply whose thinking was left in its content, with that block's two tags as control tokens. Templates look for
/// them there. A tag anywhere else in the reply is text.
pub(crate) fn mark_think_block(reply: &str, marks: &Marks) -> String {
    let open = reply.trim_start().strip_prefix(THINK_OPEN).map(|rest| reply.len() - rest.len() - THINK_OPEN.len());
    let close_on_own_line = reply.find(&format!("\n{THINK_CLOSE}\n")).map(|newline| newline + 1);
    let close = match open {
        Some(_) => close_on_own_line.or(reply.find(THINK_CLOSE)),
        // The prompt had opened the block.
        None => close_on_own_line.filter(|&close| !reply[..close].contains(THINK_OPEN)),
    };
    let mut marked = reply.to_owned();
    for (start, tag) in [(close, THINK_CLOSE), (open, THINK_OPEN)] {
        if let Some(start) = start {
            marked.replace_range(start..start + tag.len(), &marks.mark(tag));
        }
    }
    marked
}
