//! Finds the tool calls in a reply's content as it arrives: Qwen3's JSON, or the XML of its successors.

mod json;
mod piece;
mod types;
mod xml;

use std::sync::Arc;

use self::json::JsonCalls;
pub use self::piece::{CALL_CLOSE, CALL_OPEN, Piece};
pub use self::types::{SchemaTypes, ToolTypes};
pub(crate) use self::xml::FUNCTION_OPEN;
use self::xml::XmlCalls;

/// Holds back whatever could still become a call. What turns out not to be one stays text, tags included.
pub struct CallStream {
    form: Form,
    calls: usize,
}

enum Form {
    Json(JsonCalls),
    Xml(XmlCalls),
    Apart { only_one: bool, is_full: bool },
}

impl Default for CallStream {
    fn default() -> Self {
        Self::new(false)
    }
}

impl CallStream {
    /// For calls in JSON.
    pub fn new(only_one: bool) -> Self {
        Self { form: Form::Json(JsonCalls::new(only_one)), calls: 0 }
    }

    /// For calls in XML. Their arguments come out as JSON, in the types that the tools give them.
    pub fn xml(only_one: bool, tools: Arc<ToolTypes>) -> Self {
        Self { form: Form::Xml(XmlCalls::new(only_one, tools)), calls: 0 }
    }

    /// For calls that are never in the content, and come through [`Self::push_calls`].
    pub fn apart(only_one: bool) -> Self {
        Self { form: Form::Apart { only_one, is_full: false }, calls: 0 }
    }

    /// The calls begun so far.
    pub fn calls(&self) -> usize {
        self.calls
    }

    /// The only call allowed is complete, and anything further is dropped.
    pub fn is_full(&self) -> bool {
        match &self.form {
            Form::Json(calls) => calls.is_full(),
            Form::Xml(calls) => calls.is_full(),
            Form::Apart { is_full, .. } => *is_full,
        }
    }

    /// `ended` says that no more will come.
    pub fn push(&mut self, content: &str, ended: bool) -> Vec<Piece> {
        let pieces = match &mut self.form {
            Form::Json(calls) => calls.push(content, ended),
            Form::Xml(calls) => calls.push(content, ended),
            Form::Apart { .. } => vec![Piece::Text(content.into())],
        };
        self.counted(pieces)
    }

    /// Takes what [`crate::ReplyStream::take_calls`] gave.
    pub fn push_calls(&mut self, mut pieces: Vec<Piece>) -> Vec<Piece> {
        if let Form::Apart { only_one: true, is_full } = &mut self.form {
            let mut calls = self.calls;
            pieces.retain(|piece| {
                calls += usize::from(matches!(piece, Piece::Call(_)));
                *is_full |= calls > 1;
                !*is_full
            });
        }
        self.counted(pieces)
    }

    fn counted(&mut self, mut pieces: Vec<Piece>) -> Vec<Piece> {
        pieces.retain(|piece| !matches!(piece, Piece::Text(text) | Piece::Arguments(text) if text.is_empty()));
        self.calls += pieces.iter().filter(|piece| matches!(piece, Piece::Call(_))).count();
        pieces
    }
}
