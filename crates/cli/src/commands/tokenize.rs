use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use serde_json::json;
use tare_formats::read_text;
use tare_text::Chat;

use crate::flags::Flags;
use crate::model::{Model, about};
use crate::output;
use crate::prompt::PromptArgs;

const EXAMPLES: &str = "\
Examples:
  tare tokenize Qwen/Qwen3-0.6B \"Hello, world\"
  tare tokenize m.gguf --file story.txt > ids.txt
  tare tokenize m.gguf --chat request.json --json";

/// Print the token ids of a text, or of a chat rendered by the model's template
///
/// No special token is added, and no weight is read. The text is taken exactly, line ends included; only a byte order
/// mark is dropped. --json also gives the text that was tokenized.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_arg("prompt", |text| text.value_name("TEXT")))]
pub struct Args {
    /// A GGUF file, a checkpoint folder or a hub name
    model: String,
    #[command(flatten)]
    text: PromptArgs,
    /// Render an OpenAI chat request body (messages, tools, chat_template_kwargs), ready for the reply
    #[arg(long, value_name = "F", conflicts_with_all = ["prompt", "file"])]
    chat: Option<PathBuf>,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let tokenizer = Model::open(&self.model)?.tokenizer()?;
        let text = match &self.chat {
            Some(file) => {
                let template = about(&self.model, tokenizer.template())?;
                let text = Chat::from_request(&read_text(file)?).and_then(|chat| template.render(&chat));
                text.with_context(|| file.display().to_string())?
            }
            None => self.text.exact()?.context("give a TEXT, --file or --chat")?,
        };
        let tokens = tokenizer.encode(&text)?;
        if flags.json {
            output::json(&json!({"tokens": tokens, "text": text}))?;
        } else {
            output::line(tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(" "))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
