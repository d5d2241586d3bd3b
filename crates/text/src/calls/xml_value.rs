//! Finds where a value in an XML call ends.
//!
//! Nothing in a value is escaped, so it may hold any of the tags, and even a whole call as an example. A model may also leave
//! a closing tag out. The usual end, after a value whose own tags are balanced, is taken at once. Any other is taken only if
//! the rest of the reply then reads as sound calls, and so has to wait for the reply's end.

use super::piece::{CALL_CLOSE, CALL_OPEN};
use super::scan::{
    FUNCTION_CLOSE, FUNCTION_OPEN, Flow, Miss, PARAMETER_CLOSE, PARAMETER_OPEN, either, first_tag, named, past,
};
use super::types::Signature;

/// What is done with an end that is in doubt.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Patience {
    AwaitsTheEnd,
    /// For a call that is probably only quoted, so that the text after it is not held up.
    TakesFirstBalanced,
}

/// A call's function, and the keys that it has given.
#[derive(Clone)]
pub(super) struct Keys {
    pub signature: Signature,
    pub given: Vec<String>,
}

impl Keys {
    fn is_new(&self, key: &str) -> bool {
        !self.given.iter().any(|given| given == key)
    }
}

/// A tag at which a value could end.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    /// Its closing tag, and then the next parameter, the next call or the reply's end.
    Usual,
    /// Its closing tag and the call's, and then other text.
    BeforeText,
    /// What would follow it, without its closing tag.
    Unclosed,
    /// Its closing tag on a line of its own, and then no part of a call.
    BeforeStrayText,
}

#[derive(Clone, Default)]
pub(super) struct ValueEnd {
    /// The value's own opening tags that it has not closed.
    open_functions: usize,
    open_parameters: usize,
    open_calls: usize,
    /// Some of the value has been passed on, and this was its last character, spaces aside.
    has_begun: bool,
    last: Option<char>,
    /// The text that is held starts with an end in doubt.
    is_in_doubt: bool,
}

impl ValueEnd {
    /// How much of `text` is surely the value's, and the text after its end if that is there.
    pub fn find<'a>(&mut self, text: &'a str, flow: Flow, patience: Patience, keys: &Keys) -> (usize, Option<&'a str>) {
        if self.is_in_doubt && flow == Flow::Open {
            return (0, None);
        }
        first_tag(text, flow, |at| {
            let tag = &text[at..];
            let starts_line = if at == 0 { !self.has_begun } else { text[..at].ends_with('\n') };
            if tag.starts_with(CALL_OPEN) {
                self.open_calls += 1;
                return Err(Miss::Never);
            } else if self.open_calls > 0 && tag.starts_with(CALL_CLOSE) {
                self.open_calls -= 1;
                return Err(Miss::Never);
            } else if CALL_OPEN.starts_with(tag) {
                return Err(Miss::NotYet);
            }
            match ending_at(tag, starts_line, flow, patience, keys) {
                Ok((ending, rest)) if self.is_end(ending, rest, flow, patience, keys)? => return Ok(rest),
                Err(Miss::NotYet) if flow == Flow::Open => return Err(Miss::NotYet),
                _ => {}
            }
            self.count(tag_at(tag, last_beside_spaces(&text[..at]).or(self.last))?);
            Err(Miss::Never)
        })
    }

    /// Takes note of text that [`Self::find`] will not be given again.
    pub fn pass(&mut self, text: &str) {
        self.has_begun |= !text.is_empty();
        self.last = last_beside_spaces(text).or(self.last);
    }

    fn is_end(
        &mut self,
        ending: Ending,
        rest: &str,
        flow: Flow,
        patience: Patience,
        keys: &Keys,
    ) -> Result<bool, Miss> {
        let is_balanced = self.open_functions + self.open_parameters == 0;
        Ok(match (ending, flow) {
            (Ending::Usual, _) if is_balanced => true,
            _ if patience == Patience::TakesFirstBalanced => is_balanced && ending != Ending::BeforeStrayText,
            (Ending::Unclosed | Ending::BeforeStrayText, _) if self.open_functions > 0 && !closes_reply(rest) => false,
            (_, Flow::Open) => {
                self.is_in_doubt = true;
                return Err(Miss::NotYet);
            }
            // The value's own end may be what was cut off.
            (_, Flow::Cut) if !is_balanced || ending != Ending::BeforeText => false,
            // With no closing tag at its end, the reply stopped inside this value, after an example.
            _ if !is_balanced && !rest.trim().is_empty() && !rest.trim_end().ends_with('>') => false,
            _ => is_sound(rest, ending, keys),
        })
    }

    fn count(&mut self, tag: Tag) {
        match tag {
            Tag::Function => self.open_functions += 1,
            Tag::FunctionEnd => self.open_functions = self.open_functions.saturating_sub(1),
            Tag::Parameter(_) => self.open_parameters += 1,
            Tag::ParameterEnd => self.open_parameters = self.open_parameters.saturating_sub(1),
        }
    }
}

enum Tag<'a> {
    Function,
    FunctionEnd,
    Parameter(&'a str),
    ParameterEnd,
}

/// The tag at the start of `text`, unless it is only named in a sentence. `before` is the character before it, spaces aside.
fn tag_at(text: &str, before: Option<char>) -> Result<Tag<'_>, Miss> {
    let function = named(text, FUNCTION_OPEN)
        .and_then(|(_, rest)| either([past(rest, PARAMETER_OPEN), past(rest, FUNCTION_CLOSE)]))
        .map(|_| Tag::Function);
    let anywhere = either([function, past(text, PARAMETER_CLOSE).map(|_| Tag::ParameterEnd)]);
    if !matches!(before, None | Some('\n' | '>')) {
        return anywhere;
    }
    either([
        anywhere,
        past(text, FUNCTION_CLOSE).map(|_| Tag::FunctionEnd),
        named(text, PARAMETER_OPEN).map(|(key, _)| Tag::Parameter(key)),
    ])
}

fn last_beside_spaces(text: &str) -> Option<char> {
    text.trim_end_matches([' ', '\t']).chars().next_back()
}

/// How a value could end at the start of `tag`, and the text that would follow it.
fn ending_at<'a>(
    tag: &'a str,
    starts_line: bool,
    flow: Flow,
    patience: Patience,
    keys: &Keys,
) -> Result<(Ending, &'a str), Miss> {
    if let Ok(rest) = past(tag, PARAMETER_CLOSE) {
        let ending = match flow.settle(named(rest, PARAMETER_OPEN)) {
            Ok((key, _)) if keys.is_new(key) => Ending::Usual,
            Ok(_) => return Err(Miss::Never),
            Err(Miss::NotYet) => return Err(Miss::NotYet),
            Err(Miss::Never) => match after_last_value(rest, flow, patience) {
                Err(Miss::Never) if starts_line && rest.starts_with('\n') => Ending::BeforeStrayText,
                ending => ending?,
            },
        };
        return Ok((ending, rest));
    }
    let next_parameter = named(tag, PARAMETER_OPEN).and_then(|(key, _)| {
        let is_awaited = starts_line && keys.signature.lists(key) && keys.is_new(key);
        if is_awaited { Ok(()) } else { Err(Miss::Never) }
    });
    let after_function =
        past(tag, FUNCTION_CLOSE).and_then(|rest| either([past(rest, CALL_CLOSE).map(drop), after_call(rest, flow)]));
    let end_of_call = either([after_function, past(tag, CALL_CLOSE).and_then(|rest| after_call(rest, flow))]);
    let own_tag = past(tag, PARAMETER_CLOSE).map(drop);
    either([next_parameter, end_of_call, own_tag]).map(|()| (Ending::Unclosed, tag))
}

/// Whether the call ends with `text`, which follows a value's closing tag.
fn after_last_value(text: &str, flow: Flow, patience: Patience) -> Result<Ending, Miss> {
    let mut rest = text;
    for closer in [FUNCTION_CLOSE, CALL_CLOSE] {
        match past(rest, closer) {
            Ok(after) => rest = after,
            Err(Miss::NotYet) if flow == Flow::Open => return Err(Miss::NotYet),
            // The reply ends inside the tag.
            Err(Miss::NotYet) => return Ok(Ending::Usual),
            Err(Miss::Never) => {}
        }
    }
    let is_closed = rest.len() < text.len();
    if is_closed && patience == Patience::TakesFirstBalanced {
        return Ok(Ending::BeforeText);
    }
    match after_call(rest, flow) {
        Ok(()) => Ok(Ending::Usual),
        Err(Miss::Never) if is_closed => Ok(Ending::BeforeText),
        Err(miss) => Err(miss),
    }
}

/// Succeeds where `text` is the reply's end, or the start of another call.
fn after_call(text: &str, flow: Flow) -> Result<(), Miss> {
    let tagged = past(text, CALL_OPEN).and_then(|body| past(body, FUNCTION_OPEN));
    match either([tagged, past(text, FUNCTION_OPEN)]) {
        Err(Miss::NotYet) if flow != Flow::Open => Ok(()),
        found => found.map(drop),
    }
}

fn closes_reply(rest: &str) -> bool {
    let rest = past(rest, FUNCTION_CLOSE).unwrap_or(rest);
    past(rest, CALL_CLOSE).unwrap_or(rest).trim().is_empty()
}

/// Whether the rest of a reply closes only what it opens, and this call's function once, and repeats none of this call's keys.
fn is_sound(rest: &str, ending: Ending, keys: &Keys) -> bool {
    let mut later_keys = Vec::new();
    let mut is_in_own_call = true;
    let mut functions = 0;
    let mut parameters = 0;
    for (at, _) in rest.match_indices('<') {
        let Ok(tag) = tag_at(&rest[at..], last_beside_spaces(&rest[..at])) else { continue };
        // A closing tag that is only named in a sentence does not count against it.
        let after = rest[at..].split_once('>').map_or("", |(_, after)| after).trim_start_matches(' ');
        let is_in_sentence = !after.is_empty() && !after.starts_with(['\n', '<']);
        match tag {
            Tag::Parameter(key) if is_in_own_call && functions == 0 && parameters == 0 => {
                let is_slip = matches!(ending, Ending::Unclosed | Ending::BeforeStrayText);
                if !keys.is_new(key) || later_keys.contains(&key) || is_slip && !keys.signature.lists(key) {
                    return false;
                }
                later_keys.push(key);
                parameters += 1;
            }
            Tag::Parameter(key) if is_in_own_call && functions == 0 && later_keys.contains(&key) => return false,
            Tag::Parameter(_) => parameters += 1,
            Tag::Function => functions += 1,
            Tag::ParameterEnd if parameters > 0 => parameters -= 1,
            Tag::FunctionEnd if functions > 0 => functions -= 1,
            Tag::ParameterEnd if is_in_sentence => {}
            Tag::FunctionEnd if is_in_own_call => {
                is_in_own_call = false;
                parameters = 0;
            }
            Tag::FunctionEnd | Tag::ParameterEnd => return false,
        }
    }
    true
}
