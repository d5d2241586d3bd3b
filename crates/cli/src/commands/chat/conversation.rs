//! Everything that was said, the part of it that the model still sees, and its file.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use tare_text::{Chat, ChatRequest, Prompt, Tokenizer};

use crate::args::prompt;
use crate::args::text_file::TextFile;
use crate::output::saving::{Inputs, Saving};
use crate::template;

#[derive(Clone)]
pub(super) struct Conversation {
    pub chat: Chat,
    /// The turns that have left the prompt. A turn starts with a message of the user's.
    pub left_out: usize,
}

impl Conversation {
    pub fn new(chat: Chat) -> Self {
        Self { chat, left_out: 0 }
    }

    /// Where each turn starts among the messages.
    fn starts(&self) -> Vec<usize> {
        (0..self.chat.messages.len()).filter(|&index| self.chat.messages[index]["role"] == "user").collect()
    }

    pub fn turns(&self) -> usize {
        self.starts().len()
    }

    /// Takes back the last turn, or with `keeps_question` only its reply. Returns whether there was one.
    pub fn take_back(&mut self, keeps_question: bool) -> bool {
        let Some(start) = self.starts().pop() else { return false };
        self.chat.messages.truncate(start + usize::from(keeps_question));
        self.left_out = self.left_out.min(self.turns().saturating_sub(1));
        true
    }

    /// With what comes before the first turn, which is the system message.
    fn without(&self, turns: usize) -> Chat {
        let starts = self.starts();
        let mut chat = self.chat.clone();
        chat.messages.drain(starts[0]..starts[turns]);
        chat
    }

    /// The prompt for a reply to the last turn. If that leaves no room for `reply_tokens`, the oldest turns go until half
    /// of the context is free, so that the next turns need not be read anew each time.
    pub fn prompt(&mut self, tokenizer: &Tokenizer, capacity_tokens: usize, reply_tokens: usize) -> Result<Prompt> {
        let last = self.turns() - 1;
        let fits = |left_out: usize, tokens: usize| -> Result<bool> {
            let rendered = match template::render(tokenizer, &self.without(left_out).into(), Some(capacity_tokens)) {
                Err(error) if error.is::<template::TooLong>() => return Ok(false),
                outcome => outcome?,
            };
            let for_text = tokens.saturating_sub(rendered.added_tokens());
            Ok(tokenizer.encode_within(&rendered.text, rendered.controls(), for_text)?.is_ok())
        };
        let mut left_out = self.left_out;
        if left_out < last && !fits(left_out, capacity_tokens - reply_tokens)? {
            let counts = Vec::from_iter(left_out + 1..last);
            left_out += 1 + counts.partition_point(|&count| !fits(count, capacity_tokens / 2).unwrap_or(false));
        }
        let prompt = prompt::of_chat(tokenizer, self.without(left_out), capacity_tokens)?;
        self.left_out = left_out;
        Ok(prompt)
    }

    /// Writes all of it as the body of a chat request. Only another saved chat is written over.
    pub fn save(&self, path: &Path) -> Result<()> {
        let is_taken = path.metadata().is_ok_and(|it| it.is_file() && it.len() > 0);
        ensure!(
            !is_taken || read(path, true).is_ok(),
            "{} holds something other than a chat; name a new file",
            path.display()
        );
        let mut body = json!({"messages": self.chat.messages_with_images()});
        if !self.chat.tools.is_empty() {
            body["tools"] = json!(self.chat.tools);
        }
        Saving::new(path, &Inputs { models: &[], files: &[] })?.finish(format!("{body:#}\n").as_bytes())
    }

    /// A saved one, with this one's settings, and its system message if the file has none.
    pub fn load(&self, path: &Path, opening: &Chat, sees: bool) -> Result<Self> {
        let mut chat = Chat { variables: self.chat.variables.clone(), ..read(path, sees)? };
        if chat.messages[0]["role"] == "user" {
            chat.messages.splice(0..0, opening.messages.iter().cloned());
        }
        Ok(Self::new(chat))
    }
}

/// A chat request's body, or its list of messages alone.
fn read(path: &Path, with_images: bool) -> Result<Chat> {
    let parse = |text: String| -> Result<Chat> {
        let mut body = match serde_json::from_str(&text)? {
            Value::Object(body) => body,
            messages => Map::from_iter([("messages".into(), messages)]),
        };
        let take = if with_images { ChatRequest::take_with_images } else { ChatRequest::take_from };
        Ok(take(&mut body)?.chat)
    };
    parse(TextFile::open(path)?.start(usize::MAX)?).with_context(|| format!("{} is not a saved chat", path.display()))
}
