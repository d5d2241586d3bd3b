//! What passes between a request and the scheduler.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use tare_engine::{GrammarError, Logprobs, Request};
use tare_text::{Piece, Prompt, ToolTypes};
use tokio::sync::mpsc;

use crate::model::ServedModel;

/// One reply to write. Dropping the other end of `events` cancels it.
pub struct Job {
    pub model: Arc<ServedModel>,
    pub input: Arc<Input>,
    pub request: Request,
    pub rules: Arc<Rules>,
    /// Reuse only what a job with the same salt left.
    pub salt: Option<String>,
    pub events: mpsc::Sender<Event>,
    pub submitted: Instant,
}

/// Whether a reply answers a conversation or continues a text.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Text,
}

pub struct Input {
    pub prompt: Prompt,
    /// The part that the conversation's next prompt will start with. Templates drop the think block that ends this one.
    pub lasting_tokens: usize,
    /// Where a recurrent state is to be saved.
    pub forks: Vec<usize>,
}

/// What a request asks for beyond what the engine's [`Request`] holds.
#[derive(Default)]
pub struct Rules {
    pub purpose: Purpose,
    /// What a prompt and its reply may take together.
    pub context_tokens: usize,
    /// Tokens that end the reply, beside the model's own.
    pub stop_tokens: Vec<u32>,
    pub keeps_stop_string: bool,
    /// The reply ends before a later line that is indented by fewer characters than this.
    pub least_indent: usize,
    /// Once this has passed since the first token, the reply ends with its line.
    pub time_for_lines: Option<Duration>,
    /// Without it, a chat shows them and a completion does not.
    pub shows_special_tokens: Option<bool>,
    pub hides_reasoning: bool,
    /// Report log probabilities for the prompt's tokens too.
    pub scores_prompt: bool,
    /// Report how far the prompt has been read, before the first token.
    pub reports_reading: bool,
    pub calls: Calls,
    pub tools: Arc<ToolTypes>,
    /// The grammar leaves the text free, and only holds the calls in it.
    pub grammar_is_of_calls: bool,
    pub is_streamed: bool,
    /// A call is sent only once it is whole, even in a stream.
    pub holds_calls: bool,
    /// Reuse nothing that the cache holds.
    pub afresh: bool,
    /// The request's own part of [`Job::salt`].
    pub cache_salt: Option<String>,
}

/// What comes of the prompt. All but a reply are one event, with [`Progress::values`].
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Purpose {
    #[default]
    Reply,
    /// The last token's state.
    Embedding,
    /// The chance that the next word is "yes" and not "no".
    Relevance,
}

/// The tool calls to look for in the content.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Calls {
    #[default]
    None,
    One,
    Many,
}

/// What one token settled, or why the reply cannot go on.
pub type Event = Result<Progress, Failure>;

#[derive(Default)]
pub struct Progress {
    /// An event that has this has nothing else, and is no token's.
    pub reading: Option<Reading>,
    pub reasoning: String,
    pub pieces: Vec<Piece>,
    pub scored: Option<Logprobs>,
    /// With the first token, where the prompt is scored: each of its tokens but the first.
    pub echoed: Vec<Logprobs>,
    pub values: Vec<f32>,
    pub ending: Option<Ending>,
}

/// A prompt's tokens, under llama.cpp's names.
#[derive(Clone, Copy, Serialize)]
pub struct Reading {
    pub total: usize,
    pub cache: usize,
    /// Those from the cache among them.
    pub processed: usize,
}

#[derive(Clone, Copy)]
pub struct Ending {
    /// As the API spells it.
    pub reason: &'static str,
    /// The index of the request's stop string that ended the reply.
    pub stop_string: Option<usize>,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    pub reasoning_tokens: usize,
}

impl Ending {
    /// A limit ended the reply, and not the model.
    pub fn is_cut_short(&self) -> bool {
        self.reason == "length"
    }
}

#[derive(Clone, Debug)]
pub enum Failure {
    Engine(String),
    /// An image whose header was sound could not be decoded.
    Image(String),
    Grammar(GrammarError),
}

impl From<tare_engine::Error> for Failure {
    fn from(cause: tare_engine::Error) -> Self {
        match cause {
            tare_engine::Error::Grammar(error) => Self::Grammar(error),
            other => Self::Engine(other.to_string()),
        }
    }
}
