//! Gives a template content as a list of parts, where a message has images or the template takes nothing else.

use std::borrow::Cow;

use serde_json::{Value, json};

use crate::conversation::images;
use crate::template::dialect::Probe;
use crate::template::spelling::said;

const PROBED: &str = "probed_mark";

pub(crate) struct Parts<'a> {
    image_mark: &'a str,
    /// SmolVLM's template writes nothing of a plain string.
    is_always: bool,
}

impl<'a> Parts<'a> {
    pub fn new(jinja: &str, probe: Probe, image_mark: &'a str) -> Self {
        let shows = |message| probe(vec![message]).is_some_and(|text| text.contains(PROBED));
        let in_parts = json!({"role": "user", "content": [{"type": "text", "text": PROBED}]});
        Self { image_mark, is_always: jinja.contains("image") && !shows(said("user", PROBED)) && shows(in_parts) }
    }

    /// The messages for the template, and the keys of their images.
    pub fn of<'m>(&self, given: &'m [Value]) -> (Cow<'m, [Value]>, Vec<String>) {
        let mut messages = Cow::Borrowed(given);
        let mut keys = Vec::new();
        for (index, message) in given.iter().enumerate() {
            if let Some(content) = message["content"].as_str()
                && (self.is_always || content.contains(self.image_mark))
            {
                messages.to_mut()[index]["content"] = images::parts(content, self.image_mark, |key| {
                    keys.push(key.into());
                    json!({"type": "image"})
                });
            }
        }
        (messages, keys)
    }
}
