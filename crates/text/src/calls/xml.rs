//! Finds the calls of Qwen3-Coder, and of Qwen3.5 and later, in a reply's content as it arrives.
//!
//! A call is `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`, with a newline between
//! the tags and around each value. Nothing in a value is escaped, so it ends only where the call can go on.

use std::mem;
use std::sync::Arc;

use serde_json::Value;

use super::piece::{CALL_CLOSE, CALL_OPEN, Piece};
use super::types::{JsonTypes, ToolTypes};

pub(crate) const FUNCTION_OPEN: &str = "<function=";
const FUNCTION_CLOSE: &str = "</function>";
const PARAMETER_OPEN: &str = "<parameter=";
const PARAMETER_CLOSE: &str = "</parameter>";
/// The longest name of a function or a parameter.
const NAME_BYTES: usize = 256;

#[derive(Clone, Copy)]
enum Place {
    Text,
    /// In a function, and in none of its parameters.
    Function,
    BeforeValue(JsonTypes),
    Value(JsonTypes),
    Closing,
    AfterCall,
    Full,
}

/// Why some text is not what was looked for.
#[derive(Clone, Copy, PartialEq)]
enum Miss {
    Never,
    /// More text may make it so.
    NotYet,
}

/// The text after `tag`, which white space may precede.
fn past<'a>(text: &'a str, tag: &str) -> Result<&'a str, Miss> {
    let text = text.trim_start();
    text.strip_prefix(tag).ok_or(if tag.starts_with(text) { Miss::NotYet } else { Miss::Never })
}

/// The name in a tag that starts with `opening`, and the text after the tag.
fn named<'a>(text: &'a str, opening: &str) -> Result<(&'a str, &'a str), Miss> {
    let rest = past(text, opening)?;
    match rest.find(['>', '\n']) {
        Some(end @ 1..=NAME_BYTES) if rest[end..].starts_with('>') => Ok((&rest[..end], &rest[end + 1..])),
        None if rest.len() <= NAME_BYTES => Err(Miss::NotYet),
        _ => Err(Miss::Never),
    }
}

/// The first that is found, or else whether any may still be.
fn either<T, const N: usize>(attempts: [Result<T, Miss>; N]) -> Result<T, Miss> {
    let is_open = attempts.iter().any(|attempt| matches!(attempt, Err(Miss::NotYet)));
    attempts.into_iter().flatten().next().ok_or(if is_open { Miss::NotYet } else { Miss::Never })
}

/// The first `<` at which `test` does not fail for good, with its outcome. After the end, nothing is still open.
fn first_tag<'a, T>(text: &'a str, ended: bool, test: impl Fn(&'a str) -> Result<T, Miss>) -> (usize, Option<T>) {
    let mut outcomes = text.match_indices('<').map(|(at, _)| (at, test(&text[at..])));
    let counts = |outcome: &Result<T, Miss>| outcome.is_ok() || !ended && matches!(outcome, Err(Miss::NotYet));
    outcomes.find(|(_, outcome)| counts(outcome)).map_or((text.len(), None), |(at, outcome)| (at, outcome.ok()))
}

pub(super) struct XmlCalls {
    tools: Arc<ToolTypes>,
    only_one: bool,
    place: Place,
    held: String,
    /// The latest call's function, and the keys that it has given.
    function: String,
    keys: Vec<String>,
    /// The text so far of a value that need not be a string. One that must be is passed on as it comes.
    value: String,
    pieces: Vec<Piece>,
}

/// Each method reads from the start of some text. It returns the next place with the text that is left, or else the text
/// that has to wait for more.
type Progress<'a> = Result<(Place, &'a str), &'a str>;

impl XmlCalls {
    pub fn new(only_one: bool, tools: Arc<ToolTypes>) -> Self {
        Self {
            tools,
            only_one,
            place: Place::Text,
            held: String::new(),
            function: String::new(),
            keys: Vec::new(),
            value: String::new(),
            pieces: Vec::new(),
        }
    }

    pub fn is_full(&self) -> bool {
        matches!(self.place, Place::Full)
    }

    pub fn push(&mut self, content: &str, ended: bool) -> Vec<Piece> {
        let held = mem::take(&mut self.held) + content;
        let mut rest = held.as_str();
        self.held = loop {
            let progress = match self.place {
                Place::Text => self.text(rest, ended),
                Place::Function => self.function(rest, ended),
                Place::BeforeValue(_) if rest.is_empty() => Err(rest),
                Place::BeforeValue(types) => Ok((Place::Value(types), rest.strip_prefix('\n').unwrap_or(rest))),
                Place::Value(types) => self.value(types, rest, ended),
                Place::Closing if self.only_one => Ok((Place::Full, "")),
                Place::Closing => match past(rest, CALL_CLOSE) {
                    Err(Miss::NotYet) => Err(rest.trim_start()),
                    closed => Ok((Place::AfterCall, closed.unwrap_or(rest))),
                },
                Place::AfterCall if rest.trim_start().is_empty() => Err(""),
                Place::AfterCall => Ok((Place::Text, rest.trim_start())),
                Place::Full => Err(""),
            };
            match progress {
                Ok(next) => (self.place, rest) = next,
                Err(waiting) => break waiting.into(),
            }
        };
        mem::take(&mut self.pieces)
    }

    fn emit(&mut self, json: &str) {
        match self.pieces.last_mut() {
            Some(Piece::Arguments(arguments)) => *arguments += json,
            _ => self.pieces.push(Piece::Arguments(json.into())),
        }
    }

    fn text<'a>(&mut self, text: &'a str, ended: bool) -> Progress<'a> {
        // Models leave out the outer tag at times. Only a tool's name then tells a call from prose.
        let bare = |tag| named(tag, FUNCTION_OPEN).and_then(|it| self.tools.has(it.0).then_some(it).ok_or(Miss::Never));
        let opening = |tag| either([past(tag, CALL_OPEN).and_then(|inside| named(inside, FUNCTION_OPEN)), bare(tag)]);
        let (end, call) = first_tag(text, ended, opening);
        // The template puts back the newlines before a call.
        let shown = if ended && call.is_none() { text } else { text[..end].trim_end_matches('\n') };
        self.pieces.push(Piece::Text(shown.into()));
        let (name, rest) = call.ok_or(&text[shown.len()..])?;
        self.pieces.extend([Piece::Call(name.into()), Piece::Arguments("{".into())]);
        self.function = name.into();
        self.keys.clear();
        Ok((Place::Function, rest))
    }

    /// Anything between the tags is passed over.
    fn function<'a>(&mut self, text: &'a str, ended: bool) -> Progress<'a> {
        let next = |tag| {
            let parameter = named(tag, PARAMETER_OPEN).map(|(key, rest)| (Some(key), rest));
            // The next call's opening ends this one too.
            let unread = [CALL_CLOSE, CALL_OPEN].map(|outer| past(tag, outer).and(Ok((None, tag))));
            either([parameter, past(tag, FUNCTION_CLOSE).map(|rest| (None, rest)), either(unread)])
        };
        match first_tag(text, ended, next) {
            (_, Some((Some(key), rest))) => {
                let types = self.tools.of(&self.function, key);
                let comma = if self.keys.is_empty() { "" } else { ", " };
                let quote = if types.is_only_string() { "\"" } else { "" };
                self.emit(&format!("{comma}{}: {quote}", Value::from(key)));
                self.keys.push(key.into());
                Ok((Place::BeforeValue(types), rest))
            }
            (at, None) if !ended => Err(&text[at..]),
            (_, closed) => {
                self.emit("}");
                Ok((Place::Closing, closed.map_or("", |(_, rest)| rest)))
            }
        }
    }

    /// A value that is cut short leaves the arguments unfinished, so that no client takes them for whole.
    fn value<'a>(&mut self, types: JsonTypes, text: &'a str, ended: bool) -> Progress<'a> {
        let (end, rest) = first_tag(text, ended, |tag| self.after_value(tag, ended));
        let certain = text[..end].strip_suffix('\n').unwrap_or(&text[..end]);
        if types.is_only_string() {
            let quoted = Value::from(certain).to_string();
            self.emit(&quoted[1..quoted.len() - 1]);
        } else {
            self.value += certain;
        }
        let rest = rest.ok_or(&text[certain.len()..])?;
        let ending = if types.is_only_string() { "\"".into() } else { types.to_json(&mem::take(&mut self.value)) };
        self.emit(&ending);
        Ok((Place::Function, rest))
    }

    /// What follows a value, if it ends at this tag: its own closing one, or where that was left out, what would follow it.
    fn after_value<'a>(&self, tag: &'a str, ended: bool) -> Result<&'a str, Miss> {
        let closed = past(tag, PARAMETER_CLOSE).and_then(|rest| {
            match either([PARAMETER_OPEN, FUNCTION_CLOSE, CALL_CLOSE].map(|next| past(rest, next))) {
                Err(Miss::NotYet) if ended => Ok(rest),
                next => next.and(Ok(rest)),
            }
        });
        let is_awaited =
            |key: &str| self.tools.lists(&self.function, key) && !self.keys.iter().any(|given| given == key);
        let next_parameter =
            named(tag, PARAMETER_OPEN).and_then(|(key, _)| is_awaited(key).then_some(tag).ok_or(Miss::Never));
        let end_of_call = past(tag, FUNCTION_CLOSE).and_then(|rest| past(rest, CALL_CLOSE)).and(Ok(tag));
        either([closed, next_parameter, end_of_call])
    }
}
