//! Builds the messages and tools that a chat template takes, for an API that gives them in other shapes.
//!
//! A reply that went out as several blocks becomes one message again, so the next prompt starts as the last one did.

use serde_json::{Map, Value, json};
use tare_text::{ChatRequest, unshown_note};

use crate::refusal::{Refusal, Result};
use crate::request::fields::Fields;
use crate::request::tools::Function;

#[derive(Default)]
pub struct History {
    messages: Vec<Value>,
    tools: Vec<Value>,
    functions: Vec<Function>,
}

impl History {
    /// A message of any role but the assistant's.
    pub fn say(&mut self, role: &str, text: String) {
        self.messages.push(object([("role", role.into()), ("content", text.into())]));
    }

    pub fn think(&mut self, text: String) {
        if !text.is_empty() {
            let has_only_thought = |last: &Value| last["content"] == "" && last["tool_calls"].is_null();
            append(&mut self.reply_if(has_only_thought)["reasoning_content"], text);
        }
    }

    /// Text that follows a call is of the same reply, since no result has come between them.
    pub fn answer(&mut self, text: String) {
        let goes_on = |last: &Value| last["content"] == "" || !last["tool_calls"].is_null();
        append(&mut self.reply_if(goes_on)["content"], text);
    }

    /// `arguments` is an object, or JSON in a string.
    pub fn call(&mut self, id: String, name: String, arguments: Value) {
        let function = object([("name", name.into()), ("arguments", arguments)]);
        let call = object([("id", id.into()), ("type", "function".into()), ("function", function)]);
        match &mut self.reply_if(|_| true)["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            none => *none = vec![call].into(),
        }
    }

    pub fn result(&mut self, id: String, text: String) {
        self.messages.push(object([("role", "tool".into()), ("tool_call_id", id.into()), ("content", text.into())]));
    }

    /// Shows the model a function. The last two arguments are those of [`Function::new`].
    pub fn offer(
        &mut self,
        name: String,
        description: Option<String>,
        parameters: Option<Value>,
        tool: &mut Fields,
        parameters_key: &str,
    ) -> Result<()> {
        let function = Function::new(name.clone(), parameters.clone(), tool, parameters_key)?;
        let mut shown = Map::from_iter([("name".into(), name.into())]);
        shown.extend(description.map(|text| ("description".into(), text.into())));
        shown.extend(parameters.map(|schema| ("parameters".into(), schema)));
        if function.strict {
            shown.insert("strict".into(), true.into());
        }
        self.tools.push(object([("type", "function".into()), ("function", shown.into())]));
        self.functions.push(function);
        Ok(())
    }

    /// With the fields that every API may have for a template. `param` is the field that gave the messages.
    pub fn into_request(self, fields: &mut Fields, param: &'static str) -> Result<(ChatRequest, Vec<Function>)> {
        let entries = |message| if let Value::Object(entries) = message { entries } else { Map::new() };
        let messages = self.messages.into_iter().map(entries).collect();
        let request = ChatRequest::take_beside(messages, self.tools, fields.left()).map_err(|mut fault| {
            if fault.key == "messages" {
                fault.key = param;
            }
            fault
        });
        Ok((request?, self.functions))
    }

    /// The last message if it is the assistant's and `goes_on`, or else a new one of the assistant's.
    fn reply_if(&mut self, goes_on: impl Fn(&Value) -> bool) -> &mut Value {
        if !self.messages.last().is_some_and(|last| last["role"] == "assistant" && goes_on(last)) {
            self.messages.push(json!({"role": "assistant", "content": ""}));
        }
        self.messages.last_mut().expect("one was found or added")
    }
}

fn append(held: &mut Value, more: String) {
    match held {
        Value::String(text) => *text += &more,
        _ => *held = more.into(),
    }
}

/// Moves its values, where `json!` would copy them.
pub fn object<const N: usize>(entries: [(&str, Value); N]) -> Value {
    entries.into_iter().collect()
}

/// The parts of a field that holds a list of them, or a string that stands for one of text.
pub fn parts(fields: &mut Fields, key: &str) -> Result<Vec<Fields>> {
    let name = fields.name(key);
    let parts = match fields.value(key) {
        None => Vec::new(),
        Some(text @ Value::String(_)) => vec![object([("type", "text".into()), ("text", text)])],
        Some(Value::Array(parts)) => parts,
        Some(_) => return Err(Refusal::invalid(&name, "must be a string or a list")),
    };
    parts.into_iter().enumerate().map(|(index, part)| Fields::of(&format!("{name}[{index}]"), part)).collect()
}

/// What becomes of a part that the model cannot be shown.
#[derive(Clone, Copy, PartialEq)]
pub enum Unshown {
    /// In the user's newest message, which can still be taken back.
    Refused,
    /// Anywhere else it comes again with each request, and a refusal would end the conversation.
    Noted,
}

impl Unshown {
    /// The text that stands for a part of type `kind`.
    pub fn text(self, part: &Fields, kind: &str) -> Result<String> {
        match self {
            Self::Refused => Err(Refusal::unsupported(&part.name("type"), ", since only text is").quoting(kind)),
            Self::Noted => Ok(unshown_note(kind)),
        }
    }
}

/// The text of each part of such a field.
pub fn texts(fields: &mut Fields, key: &str, unshown: Unshown) -> Result<Vec<String>> {
    let text = |mut part: Fields| match part.need::<String>("type")?.as_str() {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => part.need("text"),
        "refusal" => part.need("refusal"),
        other => unshown.text(&part, other),
    };
    parts(fields, key)?.into_iter().map(text).collect()
}

/// The index of the last of some messages or items that is not the system's.
pub fn last_turn(items: &mut [Fields]) -> Option<usize> {
    items
        .iter_mut()
        .rposition(|item| !item.left().get("role").is_some_and(|role| role == "system" || role == "developer"))
}
