//! Finds Qwen3's tool calls in a reply's content as it arrives.
//!
//! A call is `<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>`, with any white space between the parts.

use std::mem;

use serde_json::Value;

use super::piece::{CALL_CLOSE, CALL_OPEN, Piece};
use crate::stops::undecided_from;

#[derive(Clone, Copy, Default)]
enum Place {
    #[default]
    Text,
    /// Past the opening tag, which is still held in case no call follows.
    Opening,
    Arguments(Nesting),
    Closing,
    AfterCall,
    Full,
}

#[derive(Clone, Copy, Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    /// Follows JSON text, and says where its object ends or a tag cuts it short.
    fn end_in(&mut self, text: &str) -> Option<usize> {
        for (at, byte) in text.bytes().enumerate() {
            match (self.in_string, byte) {
                (true, _) if mem::take(&mut self.escaped) => {}
                (true, b'\\') => self.escaped = true,
                (_, b'"') => self.in_string = !self.in_string,
                (false, b'{' | b'[') => self.depth += 1,
                (false, b'}' | b']') if self.depth <= 1 => return Some(at + 1),
                (false, b'}' | b']') => self.depth -= 1,
                (false, b'<') => return Some(at),
                _ => {}
            }
        }
        None
    }
}

#[derive(Default)]
pub(super) struct JsonCalls {
    place: Place,
    held: String,
    only_one: bool,
}

impl JsonCalls {
    pub fn new(only_one: bool) -> Self {
        Self { only_one, ..Self::default() }
    }

    pub fn is_full(&self) -> bool {
        matches!(self.place, Place::Full)
    }

    pub fn push(&mut self, content: &str, ended: bool) -> Vec<Piece> {
        let held = mem::take(&mut self.held) + content;
        let (mut rest, mut pieces) = (held.as_str(), Vec::new());
        let kept = loop {
            (self.place, rest) = match self.place {
                Place::Text => {
                    let open = rest.find(CALL_OPEN);
                    let end = open.unwrap_or_else(|| undecided_from(rest, CALL_OPEN));
                    // The template puts back the newline before a call.
                    let text = if ended && open.is_none() { rest } else { rest[..end].trim_end_matches('\n') };
                    pieces.push(Piece::Text(text.into()));
                    match open {
                        Some(_) => (Place::Opening, &rest[text.len()..]),
                        None => break &rest[text.len()..],
                    }
                }
                Place::Opening => {
                    let body = &rest.trim_start_matches('\n')[CALL_OPEN.len()..];
                    if let Some((name, arguments)) = usual_opening(body) {
                        pieces.push(Piece::Call(name));
                        (Place::Arguments(Nesting::default()), arguments)
                    } else if let Some((name, arguments, after)) = whole_call(body) {
                        pieces.extend([Piece::Call(name), Piece::Arguments(arguments)]);
                        (Place::Closing, after)
                    } else {
                        let after = match body.split_once(CALL_CLOSE) {
                            Some((_, after)) if ended || !is_unfinished(body) => after,
                            _ if ended => "",
                            _ => break rest,
                        };
                        pieces.push(Piece::Text(rest[..rest.len() - after.len()].into()));
                        (Place::Text, after)
                    }
                }
                Place::Arguments(mut nesting) => {
                    let end = nesting.end_in(rest);
                    pieces.push(Piece::Arguments(rest[..end.unwrap_or(rest.len())].into()));
                    let Some(end) = end else {
                        self.place = Place::Arguments(nesting);
                        break "";
                    };
                    (Place::Closing, &rest[end..])
                }
                Place::Closing if self.only_one => (Place::Full, ""),
                Place::Closing => {
                    let after = rest.trim_start_matches(|it: char| it == '}' || it.is_whitespace());
                    match after.strip_prefix(CALL_CLOSE) {
                        None if CALL_CLOSE.starts_with(after) => break after,
                        closed => (Place::AfterCall, closed.unwrap_or(after)),
                    }
                }
                Place::AfterCall => match rest.trim_start() {
                    "" => break "",
                    after => (Place::Text, after),
                },
                Place::Full => break "",
            };
        };
        self.held = kept.into();
        pieces
    }
}

/// The name, and the text from the arguments' opening brace on, of a call that gives its name first.
fn usual_opening(body: &str) -> Option<(String, &str)> {
    fn past<'a>(text: &'a str, marks: [&str; 3]) -> Option<&'a str> {
        marks.iter().try_fold(text, |text, mark| text.trim_start().strip_prefix(mark)).map(str::trim_start)
    }
    let rest = past(body, ["{", "\"name\"", ":"])?;
    let mut names = serde_json::Deserializer::from_str(rest).into_iter::<String>();
    let name = names.next()?.ok()?;
    let arguments = past(&rest[names.byte_offset()..], [",", "\"arguments\"", ":"])?;
    arguments.starts_with('{').then_some((name, arguments))
}

/// The name and the arguments of a complete call in any other form, and the text after it.
fn whole_call(body: &str) -> Option<(String, String, &str)> {
    let mut values = serde_json::Deserializer::from_str(body).into_iter::<Value>();
    let call = values.next()?.ok()?;
    let arguments = match call.get("arguments").or(call.get("parameters")) {
        None | Some(Value::Null) => "{}".into(),
        Some(Value::String(text)) => text.clone(),
        Some(other) => other.to_string(),
    };
    Some((call["name"].as_str()?.into(), arguments, &body[values.byte_offset()..]))
}

/// The JSON is sound so far, so a closing tag in it is part of a string.
fn is_unfinished(body: &str) -> bool {
    serde_json::from_str::<serde::de::IgnoredAny>(body).is_err_and(|error| error.is_eof())
}
