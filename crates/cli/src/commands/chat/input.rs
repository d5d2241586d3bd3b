//! From the terminal's lines to messages and commands.

use std::io::ErrorKind;

use anyhow::Result;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use crate::output;

const FENCE: &str = "\"\"\"";

pub(super) enum Entry {
    Message(String),
    /// Its name in lower case, and the rest of the line.
    Command(String, String),
}

pub(super) struct Input(DefaultEditor);

enum Line {
    Text(String),
    Unreadable,
    Interrupted,
    End,
}

impl Input {
    pub fn new() -> Result<Self> {
        // The prompt and the echo belong on the terminal, even when stdout is a file.
        let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
        Ok(Self(DefaultEditor::with_config(config)?))
    }

    /// `None` once the user leaves.
    pub fn next(&mut self) -> Result<Option<Entry>> {
        loop {
            let first = match self.line("> ")? {
                Line::Text(line) if !line.trim().is_empty() => line,
                Line::Text(_) | Line::Unreadable => continue,
                Line::Interrupted => {
                    output::aside("/exit or Ctrl-D leaves.\n");
                    continue;
                }
                Line::End => return Ok(None),
            };
            if let Some(command) = command(&first) {
                return Ok(Some(command));
            } else if let Some(message) = self.message(first)?.filter(|message| !message.trim().is_empty()) {
                return Ok(Some(Entry::Message(message)));
            }
        }
    }

    /// It goes on from an opening fence to a closing one, or for as long as lines end in a backslash.
    fn message(&mut self, first: String) -> Result<Option<String>> {
        let fenced = first.trim_start().strip_prefix(FENCE);
        let is_fenced = fenced.is_some();
        let mut text = fenced.unwrap_or(&first).to_owned();
        loop {
            if is_fenced {
                if let Some(whole) = text.trim_end().strip_suffix(FENCE) {
                    return Ok(Some(whole.trim_matches('\n').into()));
                }
            } else if text.ends_with('\\') {
                text.pop();
            } else {
                return Ok(Some(text));
            }
            loop {
                match self.line(". ")? {
                    Line::Text(line) => break text += &format!("\n{line}"),
                    Line::Unreadable => {}
                    Line::Interrupted | Line::End => {
                        self.0.add_history_entry(text)?;
                        output::aside("The message was not sent; the up arrow brings it back.\n");
                        return Ok(None);
                    }
                }
            }
        }
    }

    fn line(&mut self, prompt: &str) -> Result<Line> {
        match self.0.readline(prompt) {
            Ok(line) => Ok(Line::Text(line)),
            Err(ReadlineError::Interrupted) => Ok(Line::Interrupted),
            Err(ReadlineError::Eof) => Ok(Line::End),
            Err(ReadlineError::Io(cause)) if cause.kind() == ErrorKind::InvalidData => {
                // The editor has dropped what it had read ahead, so what follows would start in mid-line.
                #[cfg(unix)]
                let _ = rustix::termios::tcflush(std::io::stdin(), rustix::termios::QueueSelector::IFlush);
                output::note("error: that line is not UTF-8, so it was not sent, nor was anything that came with it");
                Ok(Line::Unreadable)
            }
            Err(error) => Err(error.into()),
        }
    }
}

/// A path, such as `/etc/hosts`, is none. Nor is a message that opens with one of Qwen's own switches.
fn command(line: &str) -> Option<Entry> {
    let line = line.trim().strip_prefix('/')?;
    let (name, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    let is_switch = matches!(name, "think" | "no_think") && !rest.is_empty();
    let is_word = name.chars().all(|character| character.is_alphanumeric() || "_-?".contains(character));
    (is_word && !is_switch).then(|| Entry::Command(name.to_lowercase(), rest.trim().into()))
}
