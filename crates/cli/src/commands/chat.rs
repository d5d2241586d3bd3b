//! `run` on a terminal: a conversation that keeps its cache from turn to turn.

use anyhow::Result;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use tare_text::Chat;

use super::run::Speaker;
use crate::{hints, interrupt, output, prompt};

const HELP: &str = "/clear starts over, /think and /no_think switch thinking, /exit or Ctrl-D leaves. \
                    Ctrl-C stops a reply.\n";

pub fn converse(speaker: &mut Speaker, opening: &Chat) -> Result<()> {
    // The prompt and the echo belong on the terminal, even when stdout is a file.
    let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
    let mut editor = DefaultEditor::with_config(config)?;
    let mut chat = opening.clone();
    speaker.tokenizer.cut_runs_short();
    interrupt::catch()?;
    output::aside(HELP);
    while !output::reader_left() {
        let line = match editor.readline("> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => {
                output::aside("/exit or Ctrl-D leaves.\n");
                continue;
            }
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        match line.trim() {
            "" => {}
            "/exit" | "/quit" | "/bye" => return Ok(()),
            "/clear" => chat.messages.clone_from(&opening.messages),
            switch @ ("/think" | "/no_think") => chat.set_thinking(switch == "/think"),
            "/help" | "/?" => output::aside(HELP),
            _ => take_turn(speaker, &mut chat, &line)?,
        }
        interrupt::lower();
    }
    Ok(())
}

fn take_turn(speaker: &mut Speaker, chat: &mut Chat, message: &str) -> Result<()> {
    chat.push("user", message);
    match prompt::of_chat(&speaker.tokenizer, chat.clone(), speaker.sequence.capacity()) {
        Ok(prompt) => {
            let reply = speaker.speak(&prompt)?.reply;
            chat.push("assistant", &reply.content);
            // Qwen3.8 goes on seeing what it thought in earlier turns.
            let keeps_thinking = speaker.tokenizer.template()?.can_preserve_thinking() && !reply.reasoning.is_empty();
            if let Some(message) = chat.messages.last_mut().filter(|_| keeps_thinking) {
                message.insert("reasoning_content".into(), reply.reasoning.into());
            }
        }
        Err(error) => {
            chat.messages.pop();
            output::note(format!("error: {}. The message was not sent; /clear starts over", hints::explain(&error)));
        }
    }
    Ok(())
}
