//! Plainer forms of a conversation, for a template that raises an error on it. Each keeps all of its text.

use std::mem;

use serde_json::{Map, Value, json};

use crate::conversation::pairing::{calls_of, is_result};
use crate::template::control::Marks;
use crate::template::python;
use crate::template::spelling::{append, said, spell_calls, spell_result};

pub(crate) type Fallback = fn(Vec<Value>, &Marks) -> Vec<Value>;

/// Each is applied on top of those before it, until the template takes the conversation.
pub(crate) const FALLBACKS: [Fallback; 5] =
    [with_question, with_regular_calls, alternating, without_system, without_calls];

/// A tool whose schema is in the few keywords that every template knows. Each parameter's own schema becomes its description.
pub(crate) fn plain_tool(tool: &Value) -> Value {
    let function = &tool["function"];
    let schema = &function["parameters"];
    let plain = |(key, property): (&String, &Value)| {
        let kind = property["type"].as_str().unwrap_or("any");
        (key.clone(), json!({"type": kind, "description": python::dumps(property)}))
    };
    let properties: Map<String, Value> = schema["properties"].as_object().into_iter().flatten().map(plain).collect();
    let required = schema["required"].as_array().cloned().unwrap_or_default();
    let parameters = json!({"type": "object", "properties": properties, "required": required});
    let description = function["description"].as_str().unwrap_or_default();
    json!({"type": "function", "function": {"name": function["name"], "description": description, "parameters": parameters}})
}

fn is_system(message: &Value) -> bool {
    message["role"] == "system" || message["role"] == "developer"
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// An agent that shortens its history may cut away the user's question, which Qwen3.5's template needs.
fn with_question(mut messages: Vec<Value>, _: &Marks) -> Vec<Value> {
    let first_turn = messages.iter().take_while(|message| is_system(message)).count();
    if messages.get(first_turn).is_none_or(|message| message["role"] != "user") {
        messages.insert(first_turn, said("user", ""));
    }
    messages
}

/// A result with no call becomes text. The others get their function's name, and Mistral's ids of nine characters.
fn with_regular_calls(messages: Vec<Value>, marks: &Marks) -> Vec<Value> {
    let mut regular = Vec::new();
    let mut numbers = 0..;
    let mut unanswered = Vec::new().into_iter();
    for mut message in messages {
        if !is_result(&message) {
            for (call, number) in
                message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten().zip(&mut numbers)
            {
                call["id"] = format!("call{number:05}").into();
            }
            let labels = calls_of(&message).iter().map(|call| (call["id"].clone(), call["function"]["name"].clone()));
            unanswered = labels.collect::<Vec<_>>().into_iter();
            regular.push(message);
        } else if let Some((id, name)) = unanswered.next() {
            message["tool_call_id"] = id;
            message["name"] = name;
            regular.push(message);
        } else {
            append(&mut regular, "user", &spell_result(content(&message), marks));
        }
    }
    regular
}

/// Neighbours of one role become one message.
fn alternating(messages: Vec<Value>, _: &Marks) -> Vec<Value> {
    let mut joined: Vec<Value> = Vec::new();
    for mut message in messages {
        let is_neighbour = |last: &mut Value| last["role"] == message["role"] && calls_of(last).is_empty();
        if let Some(last) = joined.pop_if(|last| !is_result(last) && is_neighbour(last)) {
            for key in ["content", "reasoning_content"] {
                let texts = [&last[key], &message[key]].map(|text| text.as_str().unwrap_or_default());
                let texts: Vec<&str> = texts.into_iter().filter(|text| !text.is_empty()).collect();
                if !texts.is_empty() {
                    message[key] = texts.join("\n\n").into();
                }
            }
        }
        joined.push(message);
    }
    joined
}

fn without_system(mut messages: Vec<Value>, marks: &Marks) -> Vec<Value> {
    for message in messages.iter_mut().filter(|message| is_system(message)) {
        message["role"] = "user".into();
    }
    alternating(messages, marks)
}

fn without_calls(mut messages: Vec<Value>, marks: &Marks) -> Vec<Value> {
    for message in &mut messages {
        if is_result(message) {
            *message = said("user", &spell_result(content(message), marks));
        } else if !calls_of(message).is_empty() {
            *message = spell_calls(mem::take(message), marks);
        }
    }
    alternating(messages, marks)
}
