//! A text from the command line, a file or a pipe.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use tare_engine::{Generation, Image};
use tare_text::{Chat, Controls, Prompt, Tokenizer};

use crate::args::text_file::TextFile;
use crate::template;

/// Read before the model is fetched, so that a faulty text is refused first.
const FIRST_BYTES: usize = 256 << 10;

#[derive(clap::Args)]
pub struct PromptArgs {
    /// The text. Without it or --file, a pipe is read. Put -- before a text that starts with a hyphen
    pub prompt: Option<String>,
    /// Read the text from a UTF-8 file
    #[arg(short, long, value_name = "F", conflicts_with = "prompt")]
    pub file: Option<PathBuf>,
}

/// A prompt of which at least the start is known to be sound.
pub struct PromptText {
    text: String,
    /// Where the rest is, if it comes from a file or a pipe.
    file: Option<TextFile>,
}

impl PromptArgs {
    pub fn is_given(&self) -> bool {
        self.prompt.is_some() || self.file.is_some()
    }

    fn file(&self) -> Result<Option<TextFile>> {
        match &self.file {
            Some(path) => TextFile::open(path).map(Some),
            None => Ok((self.prompt.is_none() && !io::stdin().is_terminal()).then(TextFile::stdin)),
        }
    }

    /// Every character but a byte order mark. `None` where no text is given and stdin is a terminal.
    pub fn exact(&self) -> Result<Option<String>> {
        Ok(self.file()?.map(|mut file| file.start(usize::MAX)).transpose()?.or(self.prompt.clone()))
    }

    /// `None` where no text is given and stdin is a terminal.
    pub fn open(&self) -> Result<Option<PromptText>> {
        let mut file = self.file()?;
        let text = file.as_mut().map(|file| file.prose(FIRST_BYTES)).transpose()?.or(self.prompt.clone());
        let Some(prompt) = text.map(|text| PromptText { text, file }) else { return Ok(None) };
        ensure!(!prompt.text.is_empty(), "{}: the prompt is empty", prompt.origin());
        Ok(Some(prompt))
    }
}

impl PromptText {
    fn origin(&self) -> String {
        self.file.as_ref().map_or("PROMPT".into(), |file| file.name.clone())
    }

    /// The whole text. Reading stops with an error once there is more than a cache of `capacity_tokens` holds.
    fn finish(self, tokenizer: &Tokenizer, controls: Controls, capacity_tokens: usize) -> Result<String> {
        let mut text = self.text;
        let mut bytes = FIRST_BYTES;
        let Some(mut file) = self.file else { return Ok(text) };
        while !file.has_ended() {
            if let Err(overflow) = tokenizer.encode_within(&text, controls, capacity_tokens)? {
                bail!("{}: {}", file.name, over(overflow.tokens, capacity_tokens));
            }
            bytes += bytes / 2;
            text = file.prose(bytes)?;
        }
        Ok(text)
    }

    /// The text as it stands, after the start token if the model wants one.
    pub fn raw(self, tokenizer: &Tokenizer, capacity_tokens: usize) -> Result<Prompt> {
        let origin = self.origin();
        let text = self.finish(tokenizer, Controls::Everywhere, capacity_tokens)?;
        encode(tokenizer, &text, Controls::Everywhere, capacity_tokens, |tokens| tokenizer.with_start(tokens))
            .context(origin)
    }

    /// The text as the user's message after `opening`.
    pub fn in_chat(
        self,
        tokenizer: &Tokenizer,
        opening: &Chat,
        images: &[Image],
        capacity_tokens: usize,
    ) -> Result<Prompt> {
        let origin = self.origin();
        let mut chat = opening.clone();
        chat.push_with_images(images, &self.finish(tokenizer, Controls::Nowhere, capacity_tokens)?);
        of_chat(tokenizer, chat, capacity_tokens).context(origin)
    }
}

pub fn of_chat(tokenizer: &Tokenizer, chat: Chat, capacity_tokens: usize) -> Result<Prompt> {
    let rendered = template::render(tokenizer, &chat.into(), Some(capacity_tokens))?;
    ensure!(rendered.added_tokens() <= capacity_tokens, over(rendered.added_tokens(), capacity_tokens));
    encode(tokenizer, &rendered.text, rendered.controls(), capacity_tokens, |tokens| rendered.prompt(tokens))
}

/// Fails on a prompt that does not fit the cache, without tokenizing all of one that is far too long.
fn encode(
    tokenizer: &Tokenizer,
    text: &str,
    controls: Controls,
    capacity_tokens: usize,
    to_prompt: impl FnOnce(Vec<u32>) -> Prompt,
) -> Result<Prompt> {
    // Neither what sampling has freed nor what encoding frees is to stay beside the other.
    tare_heap::give_back();
    let prompt = match tokenizer.encode_within(text, controls, capacity_tokens)? {
        Ok(tokens) => to_prompt(tokens),
        Err(overflow) if overflow.uncounted_bytes > 0 => bail!(over(overflow.tokens, capacity_tokens)),
        Err(overflow) => bail!(tare_engine::Error::PromptTooLong { tokens: overflow.tokens, capacity_tokens }),
    };
    tare_heap::give_back();
    Generation::check_prompt(&prompt, capacity_tokens)?;
    Ok(prompt)
}

fn over(tokens: usize, capacity_tokens: usize) -> String {
    format!("the prompt has at least {tokens} tokens, but the context holds {capacity_tokens}; raise it with --ctx")
}
