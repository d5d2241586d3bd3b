//! Fill in the middle: the prompt that asks a model for the text between a prefix and a suffix, in Qwen's markers.

use crate::model::ServedModel;
use crate::refusal::{Refusal, Result};
use crate::request::prompts::Prompts;

const PREFIX: &str = "<|fim_prefix|>";
const SUFFIX: &str = "<|fim_suffix|>";
const MIDDLE: &str = "<|fim_middle|>";
const PAD: &str = "<|fim_pad|>";
const REPOSITORY: &str = "<|repo_name|>";
const FILE: &str = "<|file_sep|>";

/// Another file, or part of one, that the model is shown first.
pub struct File {
    pub name: String,
    pub text: String,
}

/// The markers of a model that has them.
pub struct Fim {
    /// Any marker ends the middle, since what follows one is another file or another gap.
    pub stop_tokens: Vec<u32>,
    separates_files: bool,
}

impl Fim {
    /// `param` is the field to blame for a model that has none.
    pub fn of(model: &ServedModel, param: &str) -> Result<Self> {
        let token = |marker: &str| match model.tokenizer.encode(marker).ok()?[..] {
            [token] => Some(token),
            _ => None,
        };
        if let Some(missing) = [PREFIX, SUFFIX, MIDDLE].into_iter().find(|marker| token(marker).is_none()) {
            let message = format!("{} cannot fill in the middle, since it has no {missing} token", model.id);
            return Err(Refusal::bad("unsupported_parameter", message).about(param));
        }
        Ok(Self {
            stop_tokens: [PREFIX, SUFFIX, MIDDLE, PAD, REPOSITORY, FILE].into_iter().filter_map(token).collect(),
            separates_files: token(REPOSITORY).and(token(FILE)).is_some(),
        })
    }

    /// The prompt for a prefix that is text, token ids or both.
    pub fn around(prefix: Prompts, suffix: &str) -> Prompts {
        let mut parts = vec![marker(PREFIX)];
        parts.extend(prefix.parts().into_iter().map(|part| match part {
            Prompts::Text(text) => Prompts::Plain(text),
            ids => ids,
        }));
        parts.extend([marker(SUFFIX), Prompts::Plain(suffix.into()), marker(MIDDLE)]);
        Prompts::List(parts)
    }

    /// The prompt as far as the start of the middle. The other files go first, since they change the least from one request to
    /// the next.
    pub fn with_files(&self, files: Vec<File>, prefix: String, suffix: &str, middle: String) -> Prompts {
        let mut parts = Vec::new();
        if self.separates_files && !files.is_empty() {
            // A request names neither the repository nor the file being edited.
            parts.extend([marker(REPOSITORY), Prompts::Plain("project\n".into())]);
            for File { name, text } in files {
                parts.extend([marker(FILE), Prompts::Plain(format!("{name}\n{text}"))]);
            }
            parts.extend([marker(FILE), Prompts::Plain("current\n".into())]);
        } else if !files.is_empty() {
            // The empty text asks for the model's start token.
            parts.extend([marker(""), Prompts::Plain(files.into_iter().map(|file| file.text + "\n").collect())]);
        }
        parts.extend(Self::around(Prompts::Plain(prefix), suffix).parts());
        parts.push(Prompts::Plain(middle));
        Prompts::List(parts)
    }
}

fn marker(name: &str) -> Prompts {
    Prompts::Text(name.into())
}
