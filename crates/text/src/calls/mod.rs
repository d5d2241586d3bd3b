//! Finds the tool calls in a reply as it arrives: Qwen3's JSON, the XML of its successors, or Harmony's messages.

mod apart;
mod call;
mod doubt;
mod json;
mod mend;
mod piece;
mod prose;
mod scan;
mod tagged;
mod types;
mod xml;
mod xml_value;

use std::sync::Arc;

use self::apart::ApartCalls;
use self::piece::Pieces;
pub use self::piece::{CALL_CLOSE, CALL_OPEN, Piece};
pub(crate) use self::scan::FUNCTION_OPEN;
pub use self::scan::Flow;
use self::tagged::TaggedCalls;
pub use self::types::{SchemaTypes, ToolTypes};
use crate::tokenizer::snapshot_positions::TURN_OPEN;

/// Holds back whatever could still become a call. What turns out not to be one stays text, tags included.
pub struct CallStream {
    form: Form,
    pieces: Pieces,
    quoting: Quoting,
}

enum Form {
    Tagged { content: Box<TaggedCalls>, thinking: Box<TaggedCalls> },
    Apart(ApartCalls),
}

/// What the latest call's text says of an end token that comes next.
#[derive(Default)]
struct Quoting {
    /// The call's last two characters, without backslashes.
    last: [char; 2],
    /// The call has opened a turn of a chat, as a template does, and not yet closed it.
    is_in_turn: bool,
}

impl Default for CallStream {
    fn default() -> Self {
        Self::new(false)
    }
}

impl CallStream {
    /// For calls between tags, with nothing known of the tools.
    pub fn new(only_one: bool) -> Self {
        Self::xml(only_one, Arc::default())
    }

    /// For calls between tags, in XML or in JSON. Their arguments come out as JSON, in the types that the tools give them.
    pub fn xml(only_one: bool, tools: Arc<ToolTypes>) -> Self {
        let content = Box::new(TaggedCalls::new(only_one, tools.clone()));
        let mut thinking = Box::new(TaggedCalls::new(only_one, tools));
        thinking.is_thinking = true;
        Self::of(Form::Tagged { content, thinking })
    }

    /// For calls that are never in the content, and come through [`Self::push_calls`].
    pub fn apart(only_one: bool, tools: Arc<ToolTypes>) -> Self {
        Self::of(Form::Apart(ApartCalls::new(only_one, tools)))
    }

    fn of(form: Form) -> Self {
        Self { form, pieces: Pieces::default(), quoting: Quoting::default() }
    }

    /// For a reply that is not streamed: a call waits until it is whole, so that one which the model leaves unfinished is text.
    pub fn hold_until_whole(&mut self) {
        match &mut self.form {
            Form::Tagged { content, .. } => content.holds_until_whole = true,
            Form::Apart(calls) => calls.holds_until_whole = true,
        }
    }

    /// The calls begun so far.
    pub fn calls(&self) -> usize {
        self.pieces.calls
    }

    /// There are calls, and the arguments of each are a sound JSON object.
    pub fn has_only_whole_calls(&self) -> bool {
        self.pieces.calls > 0 && self.pieces.whole_calls == self.pieces.calls
    }

    /// The only call allowed is complete, so the reply is to end.
    pub fn is_full(&self) -> bool {
        match &self.form {
            Form::Tagged { content, .. } => content.is_full(),
            Form::Apart(calls) => calls.is_full,
        }
    }

    /// The content is inside a code fence or backticks, where a call is probably only quoted.
    pub fn is_in_code(&self) -> bool {
        matches!(&self.form, Form::Tagged { content, .. } if content.is_in_code())
    }

    /// An end token here is part of a value, as in `END = "<|im_end|>"`, and does not end the reply.
    pub fn quotes_end_token(&self) -> bool {
        let opens_quotation = matches!(self.quoting.last, [' ' | '(' | '[' | '=', '"' | '\'' | '`']);
        self.is_in_call() && (opens_quotation || self.quoting.is_in_turn)
    }

    fn is_in_call(&self) -> bool {
        match &self.form {
            Form::Tagged { content, .. } => content.is_in_call(),
            Form::Apart(calls) => calls.is_in_call(),
        }
    }

    /// `ended` says that the model has ended the reply.
    pub fn push(&mut self, content: &str, ended: bool) -> Vec<Piece> {
        self.push_content(content, if ended { Flow::Ended } else { Flow::Open })
    }

    pub fn push_content(&mut self, text: &str, flow: Flow) -> Vec<Piece> {
        match &mut self.form {
            Form::Tagged { content, .. } => content.push(text, flow, &mut self.pieces),
            Form::Apart(calls) => {
                // Content comes in a message of its own, so any call's is over.
                if flow != Flow::Open || !text.is_empty() {
                    calls.read(if text.is_empty() { flow } else { Flow::Ended }, &mut self.pieces);
                }
                self.pieces.text(text);
            }
        }
        self.follow(text);
        self.pieces.take()
    }

    /// Takes more of the thinking, and returns what is certainly thinking. `flow` is [`Flow::Cut`] once the think block is
    /// closed. If the model ends the reply within it, the calls at its end are real, and [`Self::push_content`] gives them.
    pub fn push_thinking(&mut self, text: &str, flow: Flow) -> String {
        let Form::Tagged { thinking, .. } = &mut self.form else { return text.into() };
        thinking.push(text, flow, &mut self.pieces);
        self.pieces.take_text()
    }

    /// Takes what [`crate::ReplyStream::take_calls`] gave.
    pub fn push_calls(&mut self, pieces: Vec<Piece>) -> Vec<Piece> {
        for piece in pieces {
            if let Piece::Arguments(text) = &piece {
                self.follow(text);
            }
            if let Form::Apart(calls) = &mut self.form {
                calls.push(piece, &mut self.pieces);
            }
        }
        self.pieces.take()
    }

    fn follow(&mut self, text: &str) {
        for character in text.chars().filter(|&character| character != '\\') {
            self.quoting.last = [self.quoting.last[1], character];
        }
        let closes_turn = text.starts_with("<|") && text.ends_with("|>");
        self.quoting.is_in_turn = self.is_in_call() && (text == TURN_OPEN || self.quoting.is_in_turn && !closes_turn);
    }
}
