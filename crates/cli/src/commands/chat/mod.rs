//! `run` on a terminal: a conversation that keeps its cache from turn to turn.

mod conversation;
mod input;

use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use tare_engine::{Image, Stop};
use tare_text::Chat;

use self::conversation::Conversation;
use self::input::{Entry, Input};
use super::run::Speaker;
use crate::output::hints;
use crate::output::table::count;
use crate::{interrupt, output};

const GREETING: &str = "/help lists the commands. Ctrl-C stops a reply, and /exit or Ctrl-D leaves.\n";
const HELP: &str = "\
/save FILE, /load FILE   keep the chat, or go on with a kept one, in OpenAI's message format
/image FILE              show the model an image with the next message
/undo                    take back the last turn, or a /clear or /load that was just made
/retry                   answer the last message again
/clear                   start over
/think, /no_think        switch thinking
/exit                    leave, as Ctrl-D does
\"\"\" opens and closes a message of several lines, and \\ at the end of a line goes on to the next.
";

struct Talk<'a> {
    speaker: &'a mut Speaker,
    opening: &'a Chat,
    conversation: Conversation,
    /// What `/clear` or `/load` has just replaced.
    replaced: Option<Conversation>,
    /// The last reply reached the end of the context.
    was_cut: bool,
    /// For the next message.
    images: Vec<Image>,
}

pub fn converse(speaker: &mut Speaker, opening: &Chat, images: Vec<Image>) -> Result<()> {
    let mut input = Input::new()?;
    speaker.tokenizer.cut_runs_short();
    interrupt::catch()?;
    output::aside(GREETING);
    let mut talk = Talk {
        speaker,
        opening,
        conversation: Conversation::new(opening.clone()),
        replaced: None,
        was_cut: false,
        images,
    };
    while !output::reader_left()
        && let Some(entry) = talk.speaker.packing_meanwhile(|| input.next())?
    {
        let outcome = match entry {
            Entry::Message(text) => talk.say(&text).map(ControlFlow::Continue),
            Entry::Command(name, rest) => talk.obey(&name, &rest),
        };
        // No error is worth the conversation, which can still be saved.
        match outcome {
            Ok(ControlFlow::Break(())) => break,
            Ok(ControlFlow::Continue(())) => {}
            Err(error) => output::note(format!("error: {}", hints::explain(&error))),
        }
        interrupt::lower();
    }
    Ok(())
}

impl Talk<'_> {
    fn obey(&mut self, name: &str, rest: &str) -> Result<ControlFlow<()>> {
        match (name, rest) {
            ("exit" | "quit" | "bye", "") => return Ok(ControlFlow::Break(())),
            ("help" | "?", _) => output::aside(HELP),
            ("think" | "no_think", "") => self.conversation.chat.set_thinking(name == "think"),
            ("clear", "") => {
                let variables = self.conversation.chat.variables.clone();
                self.replace(Conversation::new(Chat { variables, ..self.opening.clone() }));
            }
            ("save" | "load" | "image", "") => bail!("/{name} needs a file's name"),
            ("image", file) => {
                self.speaker.tokenizer.check_sees()?;
                let others = self.conversation.chat.images.iter().chain(&self.images);
                self.images.push(crate::args::images::read(&path(file), others)?);
                output::note(format!("{file} goes with the next message; /undo takes it back"));
            }
            ("undo", "") if !self.images.is_empty() => {
                self.images.pop();
                output::note("the image was taken back");
            }
            ("save", file) => {
                ensure!(!self.conversation.chat.messages.is_empty(), "there is nothing to save yet");
                self.conversation.save(&path(file))?;
                output::note(format!("saved {} to {file}", turns(self.conversation.turns())));
            }
            ("load", file) => {
                self.replace(self.conversation.load(
                    &path(file),
                    self.opening,
                    self.speaker.tokenizer.check_sees().is_ok(),
                )?);
                output::note(format!("loaded {} from {file}", turns(self.conversation.turns())));
            }
            ("undo", "") => {
                match self.replaced.take() {
                    Some(replaced) => self.conversation = replaced,
                    None => ensure!(self.conversation.take_back(false), "there is nothing to undo"),
                }
                output::note(format!("undone; the chat has {}", turns(self.conversation.turns())));
            }
            ("retry", "") => {
                let mut again = self.conversation.clone();
                ensure!(again.take_back(true), "there is no message to answer again");
                self.answer(again)?;
            }
            ("exit" | "quit" | "bye" | "think" | "no_think" | "clear" | "undo" | "retry", _) => {
                bail!("/{name} takes nothing after it")
            }
            _ => {
                bail!("unknown command /{name}; /help lists them, and a message between \"\"\" may start with a slash")
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn replace(&mut self, conversation: Conversation) {
        let replaced = std::mem::replace(&mut self.conversation, conversation);
        self.replaced = Some(replaced).filter(|it| it.turns() > 0).or(self.replaced.take());
        self.was_cut = false;
    }

    fn say(&mut self, text: &str) -> Result<()> {
        let mut longer = self.conversation.clone();
        longer.chat.push_with_images(&self.images, text);
        self.answer(longer).map_err(|error| {
            anyhow::anyhow!("{}. The message was not sent; the up arrow brings it back", hints::explain(&error))
        })?;
        self.images.clear();
        Ok(())
    }

    /// `asking` becomes the conversation only once it has its reply.
    fn answer(&mut self, mut asking: Conversation) -> Result<()> {
        let capacity = self.speaker.sequence.capacity();
        let room =
            if self.was_cut { capacity / 2 } else { self.speaker.max_tokens().unwrap_or(usize::MAX).min(capacity / 4) };
        let left_out = asking.left_out;
        let prompt = asking.prompt(&self.speaker.tokenizer, capacity, room)?;
        if asking.left_out > left_out {
            output::note(format!(
                "the context of {} tokens is nearly full, so the model no longer sees the oldest {}; /save still keeps all",
                count(capacity as u64),
                turns(asking.left_out)
            ));
        }
        let reply = self.speaker.speak(&prompt)?.reply;
        asking.chat.push("assistant", &reply.content);
        // Qwen3.8 goes on seeing what it thought in earlier turns.
        let keeps_thinking = self.speaker.tokenizer.template()?.can_preserve_thinking() && !reply.reasoning.is_empty();
        if let Some(message) = asking.chat.messages.last_mut()
            && keeps_thinking
        {
            message.insert("reasoning_content".into(), reply.reasoning.into());
        }
        self.was_cut = reply.stop == Stop::ContextFull;
        if self.was_cut && prompt.tokens.len() > capacity / 2 && asking.left_out + 1 < asking.turns() {
            output::note("/retry answers again, without the oldest turns");
        }
        self.conversation = asking;
        self.replaced = None;
        Ok(())
    }
}

fn turns(count: usize) -> String {
    format!("{count} {}", if count == 1 { "turn" } else { "turns" })
}

/// As a shell would read it, but that spaces need no quotes. A terminal types a dropped file's name with quotes or backslashes.
fn path(text: &str) -> PathBuf {
    if cfg!(unix)
        && let Ok([word]) = shell_words::split(text).as_deref()
    {
        return crate::args::home::expanded(word);
    }
    let quoted = ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote));
    crate::args::home::expanded(quoted.unwrap_or(text))
}
