//! Brings a message, in whichever spelling a client replays it, to one form: a lower-case `role`, a string `content`,
//! and for the assistant a string `reasoning_content` and a list `tool_calls`, where it has them.

use serde_json::{Map, Value, json};

use crate::template::python;

pub(crate) type Message = Map<String, Value>;

/// Where clients put a past reply's thinking: as text, or as a list of blocks that hold text.
const REASONING_KEYS: [&str; 6] =
    ["reasoning_content", "reasoning", "thinking", "reasoning_text", "reasoning_details", "thinking_blocks"];
const MEDIA: [&str; 6] = ["image", "audio", "video", "file", "document", "resource"];

/// Claude Code opens its system prompt with this line. It differs in each request, so no prefix would be reused.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

/// What the model reads in the place of a part of type `kind` that it cannot be shown, such as an image.
pub fn unshown_note(kind: &str) -> String {
    format!("[Content of type \"{kind}\" was left out here, since only text can be shown.]")
}

/// A system prompt without Claude Code's billing line. A router may have joined that to the next text with no newline, so
/// only its `key=value;` pairs go.
pub fn without_billing_line(text: &str) -> &str {
    let Some(mut rest) = text.trim_start().strip_prefix(BILLING_HEADER) else { return text };
    loop {
        rest = rest.trim_start_matches(' ');
        let (pair, after) = rest.split_at(rest.find([';', ' ', '\r', '\n']).unwrap_or(rest.len()));
        if !pair.contains('=') {
            return rest.trim_start();
        }
        rest = after.trim_start_matches(';');
    }
}

/// Normalizes each message. An error names the one at fault.
pub(crate) fn normalize_all(messages: Vec<Message>) -> Result<Vec<Message>, String> {
    let last_turn = messages.iter().rposition(|message| !role_of(message).is_some_and(|role| is_system(&role)));
    let count = messages.len();
    let mut normalized = Vec::with_capacity(count);
    for (index, mut message) in messages.into_iter().enumerate() {
        normalize(&mut message, last_turn == Some(index)).map_err(|cause| format!("messages[{index}] {cause}"))?;
        if let Some(content) =
            message["content"].as_str().filter(|_| role_of(&message).is_some_and(|it| is_system(&it)))
        {
            let kept = without_billing_line(content);
            if kept.is_empty() && !content.is_empty() && count > 1 {
                continue;
            }
            message["content"] = kept.into();
        }
        normalized.push(message);
    }
    Ok(normalized)
}

fn role_of(message: &Message) -> Option<String> {
    Some(message.get("role")?.as_str()?.trim().to_ascii_lowercase())
}

fn is_system(role: &str) -> bool {
    matches!(role, "system" | "developer")
}

/// An error goes on from the message's name.
fn normalize(message: &mut Message, is_last_turn: bool) -> Result<(), String> {
    let has_content = message.contains_key("content");
    // Templates print a null as `None`, and take an empty list of calls for a call.
    message.retain(|key, value| {
        !(value.is_null() || matches!(key.as_str(), "tool_calls" | "images") && *value == json!([]))
    });
    let role = role_of(message).ok_or("has no `role`")?;
    // A user can still take back an image. Anywhere else it comes again with each request, and would end the conversation.
    let is_question = is_last_turn && role == "user";
    let is_result = matches!(role.as_str(), "tool" | "function" | "ipython");
    let mut thoughts = Vec::new();
    let mut content = match message.get_mut("content").map(Value::take) {
        None if has_content || is_result || role == "assistant" => String::new(),
        None => return Err("has no `content`".into()),
        Some(Value::String(text)) => text,
        Some(data) if is_result && !is_parts(&data) => python::dumps(&data),
        Some(Value::Array(parts)) => join(&parts, is_question, &mut thoughts)?,
        Some(part @ Value::Object(_)) if is_parts(&part) => join(&[part], is_question, &mut thoughts)?,
        Some(_) => return Err("has `content` that is neither a string nor a list of parts".into()),
    };
    for key in ["audio", "images"] {
        if message.shift_remove(key).is_none() {
            continue;
        } else if is_question {
            return Err(format!("has `{key}`, which this model cannot be shown"));
        }
        content += if content.is_empty() { "" } else { "\n" };
        content += &unshown_note(key);
    }
    if content.is_empty()
        && let Some(Value::String(refusal)) = message.get("refusal")
    {
        content.clone_from(refusal);
    }
    let given = REASONING_KEYS.iter().filter_map(|key| message.get(*key)).map(text_in);
    if let Some(reasoning) = given.chain([thoughts.join("\n")]).find(|text| !text.is_empty()) {
        message.insert("reasoning_content".into(), reasoning.into());
    }
    message.insert("role".into(), role.into());
    message.insert("content".into(), content.into());
    normalize_calls(message)
}

/// Whether a value is content in parts, rather than a tool's own data.
fn is_parts(value: &Value) -> bool {
    let is_part = |part: &Value| {
        let kind = part["type"].as_str().unwrap_or_default();
        let holders = [kind, "data", "source", "image_url", "file_data"];
        let has_media = |media: &&str| kind.contains(media) && holders.iter().any(|key| !part[key].is_null());
        kind.ends_with("text") && part["text"].is_string() || MEDIA.iter().any(has_media)
    };
    value.as_array().map_or(is_part(value), |parts| parts.is_empty() || parts.iter().any(is_part))
}

/// The text of a list of parts. Thinking goes to `thoughts`.
fn join(parts: &[Value], is_question: bool, thoughts: &mut Vec<String>) -> Result<String, String> {
    let mut texts = Vec::new();
    for part in parts {
        match (part["type"].as_str(), part.as_str().or(part["text"].as_str()).or(part["refusal"].as_str())) {
            (None | Some("text" | "input_text" | "output_text" | "refusal"), Some(text)) => texts.push(text.into()),
            (Some("thinking" | "reasoning" | "reasoning_text" | "redacted_thinking"), _) => {
                thoughts.push(text_in(part))
            }
            _ if is_question => {
                return Err(format!("has a part of type {}, which this model cannot be shown", part["type"]));
            }
            (Some(kind), _) => texts.push(unshown_note(kind)),
            (None, _) => texts.push(python::dumps(part)),
        }
    }
    Ok(texts.join("\n"))
}

fn text_in(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(blocks) => blocks.iter().map(text_in).collect(),
        Value::Object(block) => {
            let keys = ["text", "thinking", "reasoning", "content", "summary"];
            keys.iter().find_map(|key| block.get(*key).filter(|text| !text.is_null())).map(text_in).unwrap_or_default()
        }
        _ => String::new(),
    }
}

/// Gives each call a `function` with a `name` and with `arguments`.
fn normalize_calls(message: &mut Message) -> Result<(), String> {
    // The API's first form of a call. `{}` and an empty name are how some clients store its absence.
    if let Some(function) = message.shift_remove("function_call")
        && function["name"].as_str().is_some_and(|name| !name.is_empty())
    {
        message.entry("tool_calls").or_insert_with(|| json!([{"type": "function", "function": function}]));
    }
    let Some(calls) = message.get_mut("tool_calls") else { return Ok(()) };
    let malformed = || "has `tool_calls` that are not a list of calls, each with a `function.name`".to_owned();
    for call in calls.as_array_mut().ok_or_else(malformed)? {
        let mut function = match (&call["function"], &call["custom"]) {
            (Value::Null, Value::Null) => call.clone(),
            (Value::Null, custom) => json!({"name": custom["name"], "arguments": {"input": custom["input"]}}),
            (function, _) => function.clone(),
        };
        if !function["name"].is_string() {
            return Err(malformed());
        }
        let given = ["arguments", "args", "parameters", "input"].into_iter().map(|key| &function[key]);
        let is_given = |arguments: &&Value| {
            !arguments.is_null() && !matches!(arguments.as_str().map(str::trim), Some("" | "null"))
        };
        function["arguments"] = given.into_iter().find(is_given).cloned().unwrap_or_else(|| "{}".into());
        call["function"] = function;
    }
    Ok(())
}
