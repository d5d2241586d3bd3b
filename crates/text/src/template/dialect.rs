//! Puts a conversation in the terms that one template knows, so that it neither fails nor drops a part in silence.
//!
//! Templates differ too much to be read, so each question is answered by rendering a small probe and looking for its
//! marks in the result. Only what the conversation contains is probed.

use std::cell::LazyCell;

use serde_json::{Value, json};

use crate::conversation::pairing::pair;
use crate::error::{Error, Result};
use crate::template::control::Marks;
use crate::template::python;
use crate::template::spelling::{append, parsed, said, spell_calls, spell_result};

const MARK: &str = "probed_mark";
/// Spaced as no template would write it again.
const SPELLED_ARGUMENTS: &str = r#"{"key":  "probed_mark"}"#;

/// Renders messages, or gives `None` where the template refuses them.
pub(crate) type Probe<'a> = &'a dyn Fn(Vec<Value>) -> Option<String>;

pub(crate) struct Dialect<'a> {
    pub source: &'a str,
    pub probe: Probe<'a>,
    pub marks: &'a Marks<'a>,
}

/// What a template does with a past call.
struct Calls {
    /// `None` where it shows no call at all.
    arguments: Option<Arguments>,
    several_in_a_message: bool,
    beside_content: bool,
    beside_content_and_reasoning: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Arguments {
    /// It writes a string as it stands, and may or may not take an object too.
    Text {
        or_object: bool,
    },
    /// It writes whatever it is given as JSON.
    AnyJson,
    OnlyObject,
}

impl Dialect<'_> {
    pub fn translate(&self, messages: Vec<Value>) -> Result<Vec<Value>> {
        let calls = LazyCell::new(|| self.calls());
        let shows_results = LazyCell::new(|| {
            let with = |arguments| self.shows(exchange(json!({"tool_calls": [call("f", arguments)]}), MARK));
            with(json!({})) || with("{}".into())
        });
        let shows_late =
            |role| self.shows(vec![said("user", "a"), said("assistant", "b"), said(role, MARK), said("user", "c")]);
        let shows_late_system = LazyCell::new(|| shows_late("system"));
        let shows_late_developer = LazyCell::new(|| shows_late("developer"));
        let mut translated: Vec<Value> = Vec::new();
        for mut message in pair(messages) {
            let role = self.role(message["role"].as_str().unwrap_or_default())?;
            message["role"] = role.into();
            let content = message["content"].as_str().unwrap_or_default();
            let comes_too_late = !translated.is_empty()
                && (role == "system" && !*shows_late_system || role == "developer" && !*shows_late_developer);
            match (role, &translated[..]) {
                (_, [first]) if comes_too_late && (first["role"] == "system" || first["role"] == "developer") => {
                    let first_role = if first["role"] == "system" { "system" } else { "developer" };
                    append(&mut translated, first_role, content);
                }
                // It stays in its place, so that the prompt before it can still be reused.
                _ if comes_too_late => translated.push(said("user", content)),
                ("tool", _) if !*shows_results => append(&mut translated, "user", &spell_result(content, self.marks)),
                _ if message["tool_calls"].is_array() => translated.extend(calls.translate(message, self.marks)),
                _ => translated.push(message),
            }
        }
        // Where a message has become one for each call, each is to be followed by its own result.
        Ok(pair(translated))
    }

    /// Whether the template has any place for a past reply's thinking.
    pub fn shows_reasoning(&self) -> bool {
        let answer = json!({"role": "assistant", "content": "b", "reasoning_content": MARK});
        self.shows(vec![said("user", "a"), answer]) || self.shows(exchange(json!({"reasoning_content": MARK}), "c"))
    }

    /// Most templates skip a role that they have not heard of.
    fn role(&self, role: &str) -> Result<&'static str> {
        // Any template with calls has the word `function`, so it is no sign of that role.
        let names = |role: &str| [format!("'{role}'"), format!("\"{role}\"")].iter().any(|it| self.source.contains(it));
        Ok(match role {
            "system" => "system",
            "user" => "user",
            "assistant" => "assistant",
            "developer" if names("developer") => "developer",
            "developer" => "system",
            "ipython" if names("ipython") => "ipython",
            "function" if names("function") && self.shows(vec![said("user", "a"), said("function", MARK)]) => {
                "function"
            }
            "tool" | "function" | "ipython" => "tool",
            _ => return Err(Error::Chat(format!("the role {role:?} is not system, user, assistant or tool"))),
        })
    }

    fn render(&self, messages: Vec<Value>) -> String {
        (self.probe)(messages).unwrap_or_default()
    }

    fn shows(&self, messages: Vec<Value>) -> bool {
        self.render(messages).contains(MARK)
    }

    fn calls(&self) -> Calls {
        let asking = |more: Value| self.render(exchange(more, "c")[..2].to_vec());
        let with_text = asking(json!({"tool_calls": [call("f", SPELLED_ARGUMENTS.into())]}));
        let with_object = asking(json!({"tool_calls": [call("f", json!({"key": MARK}))]}));
        let takes_object = with_object.contains(MARK);
        let writes_json = with_object.contains(r#""key":"#) || with_object.contains("'key':");
        let arguments = match (with_text.contains(SPELLED_ARGUMENTS), takes_object) {
            // It would show a text as it stands, which is not the form in which its model writes.
            (true, true) if !writes_json => Some(Arguments::OnlyObject),
            (true, or_object) => Some(Arguments::Text { or_object }),
            (false, true) if with_text.contains(MARK) => Some(Arguments::AnyJson),
            (false, true) => Some(Arguments::OnlyObject),
            (false, false) => None,
        };
        let empty = || if takes_object { json!({}) } else { json!("{}") };
        let one = json!([call("f", empty())]);
        Calls {
            arguments,
            several_in_a_message: asking(json!({"tool_calls": [call("f", empty()), call(MARK, empty())]}))
                .contains(MARK),
            beside_content: asking(json!({"tool_calls": one, "content": MARK})).contains(MARK),
            beside_content_and_reasoning: asking(json!({"tool_calls": one, "content": MARK, "reasoning_content": "r"}))
                .contains(MARK),
        }
    }
}

impl Calls {
    /// The messages that stand for one with calls.
    fn translate(&self, mut message: Value, marks: &Marks) -> Vec<Value> {
        let Some(style) = self.arguments else { return vec![spell_calls(message, marks)] };
        let Value::Array(mut calls) = message["tool_calls"].take() else { return vec![message] };
        message.as_object_mut().map(|message| message.shift_remove("tool_calls"));
        let content = message["content"].as_str().unwrap_or_default().to_owned();
        for arguments in calls.iter_mut().filter_map(|call| call.pointer_mut("/function/arguments")) {
            *arguments = style.fit(arguments.take());
        }
        let mut messages = Vec::new();
        if !content.is_empty() && !self.beside_content {
            messages.push(std::mem::replace(&mut message, said("assistant", "")));
        } else if let Some(reasoning) = message["reasoning_content"].as_str()
            && !content.is_empty()
            && !self.beside_content_and_reasoning
        {
            let both = format!("{reasoning}\n{content}");
            message = json!({"role": "assistant", "content": "", "reasoning_content": both});
        }
        for group in calls.chunks(if self.several_in_a_message { calls.len().max(1) } else { 1 }) {
            message["tool_calls"] = group.into();
            messages.push(std::mem::replace(&mut message, said("assistant", "")));
        }
        if calls.is_empty() {
            messages.push(message);
        }
        messages
    }
}

impl Arguments {
    /// The API carries arguments as JSON in a string, and a model may have written anything there.
    fn fit(self, arguments: Value) -> Value {
        match (self, arguments) {
            (Self::Text { .. }, text @ Value::String(_)) => text,
            (Self::Text { or_object: true }, object) => object,
            (Self::Text { or_object: false }, object) => python::dumps(&object).into(),
            (_, arguments) => match parsed(arguments) {
                other if self == Self::OnlyObject && !other.is_object() => json!({"arguments": other}),
                fitting => fitting,
            },
        }
    }
}

/// Mistral's templates want an id of nine characters.
fn call(name: &str, arguments: Value) -> Value {
    json!({"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}})
}

/// A question, a reply with the keys of `more`, and a tool's `result`.
fn exchange(more: Value, result: &str) -> Vec<Value> {
    let mut reply = json!({"role": "assistant", "content": "", "tool_calls": [call("f", json!({}))]});
    more.as_object().into_iter().flatten().for_each(|(key, value)| reply[key] = value.clone());
    let result = json!({"role": "tool", "name": "f", "tool_call_id": "call00001", "content": result});
    vec![said("user", "a"), reply, result]
}
