//! A conversation, as an OpenAI chat request gives it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tare_images::Image;

use crate::conversation::images;
use crate::conversation::message::normalize_all;
use crate::error::{Error, Result};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Chat {
    /// Each has a string `role` and a string `content`. Other keys, such as `tool_calls`, pass to the template.
    pub messages: Vec<Map<String, Value>>,
    pub tools: Vec<Value>,
    /// Further variables for the template: a request's `chat_template_kwargs`.
    pub variables: Map<String, Value>,
    /// The images that the messages have stand-ins for.
    #[serde(skip)]
    pub images: Vec<Image>,
}

impl Chat {
    /// A conversation of one user message.
    pub fn user(content: &str) -> Self {
        let mut chat = Self::default();
        chat.push("user", content);
        chat
    }

    pub fn push(&mut self, role: &str, content: &str) {
        self.messages.push(Map::from_iter([("role".into(), role.into()), ("content".into(), content.into())]));
    }

    /// A message of the user's that shows the images, and then says `content`.
    pub fn push_with_images(&mut self, shown: &[Image], content: &str) {
        self.push("user", &images::before(shown, content));
        self.images.extend_from_slice(shown);
    }

    /// The messages as a request would give them, with their images' data.
    pub fn messages_with_images(&self) -> Vec<Map<String, Value>> {
        let mut messages = self.messages.clone();
        for content in messages.iter_mut().filter_map(|message| message.get_mut("content")) {
            if let Some(text) = content.as_str().filter(|text| text.contains(&*images::MARK)) {
                *content = images::parts(text, &images::MARK, |key| {
                    images::find(&self.images, key).map(images::with_data).into()
                });
            }
        }
        messages
    }

    pub fn set_thinking(&mut self, enabled: bool) {
        self.variables.insert("enable_thinking".into(), enabled.into());
    }

    /// Checks the parts of a request, and brings the many spellings of a message to one.
    pub fn new(messages: Vec<Map<String, Value>>, tools: Vec<Value>, variables: Map<String, Value>) -> Result<Self> {
        if messages.is_empty() {
            return Err(Error::Chat("`messages` is empty".into()));
        }
        let messages = normalize_all(messages).map_err(Error::Chat)?;
        // Templates test `enable_thinking is false`, so the string "false" would quietly leave it on.
        if variables.get("enable_thinking").is_some_and(|value| !value.is_boolean() && !value.is_null()) {
            return Err(Error::Chat("`enable_thinking` must be true or false".into()));
        }
        Ok(Self { messages, tools, variables, images: Vec::new() })
    }
}
