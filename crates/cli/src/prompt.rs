//! A text from the command line, a file or a pipe.

use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tare_formats::limits::TEXT_BYTES;
use tare_formats::{decode_text, read_text};

#[derive(clap::Args)]
pub struct PromptArgs {
    /// The text. Without it or --file, a pipe is read. Put -- before a text that starts with a hyphen
    pub prompt: Option<String>,
    /// Read the text from a UTF-8 file
    #[arg(short, long, value_name = "F", conflicts_with = "prompt")]
    pub file: Option<PathBuf>,
}

/// A text as its author meant it: without the CR or CRLF line ends and the last newline that saving adds.
pub fn as_written(text: &str) -> String {
    let mut text = text.replace("\r\n", "\n").replace('\r', "\n");
    text.truncate(text.strip_suffix('\n').unwrap_or(&text).len());
    text
}

impl PromptArgs {
    /// Every character but a byte order mark. `None` where no text is given and stdin is a terminal.
    pub fn exact(&self) -> Result<Option<String>> {
        Ok(match (&self.prompt, &self.file) {
            (Some(text), _) => Some(text.clone()),
            (_, Some(file)) => Some(read_text(file)?),
            _ if io::stdin().is_terminal() => None,
            _ => {
                let mut bytes = Vec::new();
                io::stdin().take(TEXT_BYTES + 1).read_to_end(&mut bytes).context("cannot read stdin")?;
                ensure!(bytes.len() as u64 <= TEXT_BYTES, "stdin: more than the limit of {TEXT_BYTES} bytes");
                Some(decode_text(bytes, "stdin")?)
            }
        })
    }

    /// The text, [`as_written`] if it comes from a file or a pipe.
    pub fn read(&self) -> Result<Option<String>> {
        let Some(mut text) = self.exact()? else { return Ok(None) };
        if self.prompt.is_none() {
            text = as_written(&text);
        }
        ensure!(!text.is_empty(), "{}: the prompt is empty", self.origin());
        Ok(Some(text))
    }

    /// Where the text comes from, for messages.
    pub fn origin(&self) -> String {
        match (&self.prompt, &self.file) {
            (Some(_), _) => "PROMPT".into(),
            (_, Some(file)) => file.display().to_string(),
            _ => "stdin".into(),
        }
    }
}
