use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use serde_json::json;
use tare_formats::read_text;
use tare_text::{ChatRequest, Rendered, Tokenizer};

use crate::args::flags::Flags;
use crate::args::prompt::PromptArgs;
use crate::model::{ModelArg, about};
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
    /// Take a control token's spelling, such as <|im_end|>, for ordinary text, as it is in a chat's messages
    #[arg(long, conflicts_with = "chat")]
    no_parse_special: bool,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let tokenizer = ModelArg::open(&self.model)?.tokenizer()?;
        let (tokens, text) = match &self.chat {
            Some(file) => {
                about(&self.model, template::check(&tokenizer))?;
                let rendered = render(&tokenizer, &read_text(file)?).with_context(|| file.display().to_string())?;
                (tokenizer.rendered_prompt(&rendered)?.tokens, rendered.text)
            }
            None => {
                let text = self.text.exact()?.context("give a TEXT, --file or --chat")?;
                let tokens =
                    if self.no_parse_special { tokenizer.encode_plain(&text) } else { tokenizer.encode(&text) };
                (tokens?, text)
            }
        };
        if flags.json {
            output::json(&json!({"tokens": tokens, "text": text}))?;
        } else {
            output::line(tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(" "))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn render(tokenizer: &Tokenizer, body: &str) -> Result<Rendered> {
    let mut fields =
        serde_json::from_str(body).context("not a chat request, which is a JSON object with `messages`")?;
    template::render(tokenizer, &ChatRequest::take_from(&mut fields)?, None)
}
