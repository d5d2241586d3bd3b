use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use serde_json::json;
use tare_formats::read_text;
use tare_text::{ChatRequest, Tokenizer};

use crate::flags::Flags;
use crate::model::{Model, about};
use crate::prompt::PromptArgs;
use crate::{output, template};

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
    /// Render an OpenAI chat request body as the server does, ready for the reply
    #[arg(long, value_name = "F", conflicts_with_all = ["prompt", "file"])]
    chat: Option<PathBuf>,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let tokenizer = Model::open(&self.model)?.tokenizer()?;
        let text = match &self.chat {
            Some(file) => {
                about(&self.model, template::check(&tokenizer))?;
                render(&tokenizer, &read_text(file)?).with_context(|| file.display().to_string())?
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

fn render(tokenizer: &Tokenizer, body: &str) -> Result<String> {
    let mut fields =
        serde_json::from_str(body).context("not a chat request, which is a JSON object with `messages`")?;
    Ok(template::render(tokenizer, &ChatRequest::take_from(&mut fields)?)?.text)
}
