//! The fields of a chat request that shape its prompt, as OpenAI, llama.cpp, vLLM and Ollama spell them.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::conversation::chat::Chat;
use crate::conversation::images::{self, take_images};

/// The levels of `reasoning_effort`, lowest first.
pub(crate) const EFFORTS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];

/// A conversation, and how its prompt is to end.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ChatRequest {
    pub chat: Chat,
    /// An index into [`EFFORTS`].
    pub(crate) effort: Option<usize>,
    /// The key of the last message whose text the model is to go on with.
    pub(crate) continued: Option<String>,
    /// What the stand-ins of images are marked with. Another process may render it.
    pub(crate) image_mark: String,
}

/// What is wrong with one field of a request.
#[derive(Debug, thiserror::Error)]
#[error("`{key}`: {cause}")]
#[non_exhaustive]
pub struct FieldError {
    pub key: &'static str,
    /// May quote the request.
    pub cause: String,
}

fn fault(key: &'static str, cause: impl ToString) -> FieldError {
    FieldError { key, cause: cause.to_string() }
}

/// A null counts as absent.
fn take<T: DeserializeOwned>(body: &mut Map<String, Value>, key: &'static str) -> Result<Option<T>, FieldError> {
    serde_json::from_value(body.shift_remove(key).unwrap_or_default()).map_err(|cause| fault(key, cause))
}

impl From<Chat> for ChatRequest {
    fn from(chat: Chat) -> Self {
        Self { chat, effort: None, continued: None, image_mark: images::MARK.clone() }
    }
}

impl ChatRequest {
    /// Removes from a request's body the fields that it reads, and leaves the others.
    pub fn take_from(body: &mut Map<String, Value>) -> Result<Self, FieldError> {
        let messages = take(body, "messages")?.ok_or_else(|| fault("messages", "is required"))?;
        let tools = take(body, "tools")?.unwrap_or_default();
        Self::take_beside(messages, tools, body)
    }

    /// The same for a model that can be shown images.
    pub fn take_with_images(body: &mut Map<String, Value>) -> Result<Self, FieldError> {
        let messages = body.get_mut("messages").and_then(Value::as_array_mut);
        let taken = messages.map(|messages| take_images(messages, "messages", &|_| None)).transpose();
        let images = taken.map_err(|cause| fault("messages", cause))?.unwrap_or_default();
        let mut request = Self::take_from(body)?;
        request.chat.images = images;
        Ok(request)
    }

    /// The same for messages and tools that came in another form.
    #[doc(hidden)]
    pub fn take_beside(
        messages: Vec<Map<String, Value>>,
        tools: Vec<Value>,
        body: &mut Map<String, Value>,
    ) -> Result<Self, FieldError> {
        let mut variables: Map<_, _> = take(body, "chat_template_kwargs")?.unwrap_or_default();
        variables
            .retain(|key, value| !(value.is_null() && matches!(key.as_str(), "enable_thinking" | "reasoning_effort")));
        if variables.get("enable_thinking").is_some_and(|value| !value.is_boolean()) {
            return Err(fault("chat_template_kwargs.enable_thinking", "must be true or false"));
        }
        let opens_reply = take::<bool>(body, "add_generation_prompt")?;
        let documents = take::<Vec<Value>>(body, "documents")?;
        let top_level = [
            ("enable_thinking", take::<bool>(body, "enable_thinking")?.map(Value::from)),
            ("preserve_thinking", take::<bool>(body, "preserve_thinking")?.map(Value::from)),
            ("add_generation_prompt", opens_reply.map(Value::from)),
            ("documents", documents.map(Value::from)),
        ];
        for (key, value) in top_level {
            if let Some(value) = value {
                variables.entry(key).or_insert(value);
            }
        }
        let mut request = Self::from(Chat::new(messages, tools, variables).map_err(|cause| fault("messages", cause))?);
        for key in ["reasoning_effort", "reasoning", "think", "thinking"] {
            let given = take::<Value>(body, key)?.unwrap_or_default();
            let settings = if given.is_object() {
                vec![&given["enabled"], &given["type"], &given["effort"]]
            } else {
                vec![&given]
            };
            settings.into_iter().try_for_each(|setting| request.think_unless_told(key, setting))?;
        }
        request.continued = continued(take(body, "continue_final_message")?, &request.chat)?.map(String::from);
        if request.continued.is_some() && opens_reply == Some(true) {
            return Err(fault("continue_final_message", "cannot be true together with `add_generation_prompt`"));
        }
        Ok(request)
    }

    /// Takes whether to think, and how hard, from the field `key`, as far as no earlier field has said.
    #[doc(hidden)]
    pub fn think_unless_told(&mut self, key: &'static str, setting: &Value) -> Result<(), FieldError> {
        let word = setting.as_str().map(|word| word.trim().to_ascii_lowercase());
        let level = EFFORTS.iter().position(|level| Some(*level) == word.as_deref());
        let thinks = match (setting, word.as_deref()) {
            (Value::Bool(on), _) => *on,
            (Value::Null, _) | (_, Some("" | "auto" | "default" | "adaptive")) => return Ok(()),
            (_, Some("none" | "off" | "disabled")) => false,
            (_, Some("on" | "enabled")) => true,
            _ if level.is_some() => true,
            _ => return Err(fault(key, format!("must be true, false, none or one of {}", EFFORTS.join(", ")))),
        };
        self.chat.variables.entry("enable_thinking").or_insert(thinks.into());
        self.effort = self.effort.or(level);
        Ok(())
    }

    /// Makes a last message of the assistant's the start of the reply.
    #[doc(hidden)]
    pub fn continue_assistant(&mut self) -> Result<(), FieldError> {
        if self.chat.messages.last().is_some_and(|last| last["role"] == "assistant") {
            let part = continued(Some(true.into()), &self.chat).map_err(|wrong| fault("messages", wrong.cause))?;
            self.continued = part.map(String::from);
        }
        Ok(())
    }

    /// The bytes of its text and the count of its JSON values, which decide the memory that rendering it takes.
    pub fn size(&self) -> (usize, usize) {
        let Chat { messages, tools, variables, .. } = &self.chat;
        let mut size = (0, 0);
        messages.iter().chain([variables]).for_each(|entries| measure_entries(entries, &mut size));
        tools.iter().for_each(|tool| measure(tool, &mut size));
        size
    }
}

fn measure(value: &Value, size: &mut (usize, usize)) {
    size.1 += 1;
    match value {
        Value::String(text) => size.0 += text.len(),
        Value::Array(items) => items.iter().for_each(|item| measure(item, size)),
        Value::Object(entries) => measure_entries(entries, size),
        _ => {}
    }
}

fn measure_entries(entries: &Map<String, Value>, size: &mut (usize, usize)) {
    for (key, value) in entries {
        size.0 += key.len();
        measure(value, size);
    }
}

fn continued(asked: Option<Value>, chat: &Chat) -> Result<Option<&'static str>, FieldError> {
    let wrong = |cause| Err(fault("continue_final_message", cause));
    let Some(last) = chat.messages.last() else { return Ok(None) };
    let is_thinking = last.contains_key("reasoning_content") && last["content"] == "";
    match asked.as_ref().map(|asked| (asked.as_bool(), asked.as_str())) {
        None | Some((Some(false), _)) => Ok(None),
        _ if last.contains_key("tool_calls") => wrong("cannot go on from a message with tool calls"),
        Some((Some(true), _)) if is_thinking => Ok(Some("reasoning_content")),
        Some((Some(true), _) | (_, Some("content"))) => Ok(Some("content")),
        Some((_, Some("reasoning_content" | "reasoning" | "thinking"))) => Ok(Some("reasoning_content")),
        _ => wrong("must be true, false, content or reasoning_content"),
    }
}
