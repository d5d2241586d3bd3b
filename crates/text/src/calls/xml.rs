//! Turns the parameters of a call by Qwen3-Coder, or by Qwen3.5 and later, into JSON as they arrive.
//!
//! A call is `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`, with a newline between
//! the tags and around each value.

use std::mem;

use serde_json::Value;

use super::mend::mended_whole;
use super::piece::{CALL_CLOSE, CALL_OPEN};
use super::scan::{FUNCTION_CLOSE, Flow, PARAMETER_OPEN, Step, either, first_tag, named, past};
use super::types::{JsonTypes, Signature};
use super::xml_value::{Keys, Patience, ValueEnd};

#[derive(Clone)]
pub(super) struct XmlArguments {
    keys: Keys,
    has_begun: bool,
    value: Option<Parameter>,
    /// What stood between the parameters.
    pub stray_text: String,
}

/// The parameter whose value is being read.
#[derive(Clone)]
struct Parameter {
    types: JsonTypes,
    end: ValueEnd,
    /// The newline after its tag may still come.
    is_at_start: bool,
    /// The text so far of a value that need not be a string. One that must be is passed on as it comes.
    text: String,
}

impl XmlArguments {
    pub fn new(signature: Signature) -> Self {
        Self { keys: Keys { signature, given: Vec::new() }, has_begun: false, value: None, stray_text: String::new() }
    }

    /// Adds to `json` what is now certain. A value that is cut short leaves it unfinished, so that no client takes it for whole.
    pub fn read<'a>(&mut self, mut text: &'a str, flow: Flow, patience: Patience, json: &mut String) -> Step<'a> {
        if !mem::replace(&mut self.has_begun, true) {
            json.push('{');
        }
        loop {
            if let Some(parameter) = &mut self.value {
                match parameter.read(text, flow, patience, &self.keys, json) {
                    Step::Whole(rest) => text = rest,
                    unfinished => return unfinished,
                }
                self.value = None;
            }
            let (at, tag) = first_tag(text, flow, |at| {
                let parameter = named(&text[at..], PARAMETER_OPEN).map(Some);
                // The next call's opening ends this one too.
                let ends = [FUNCTION_CLOSE, CALL_CLOSE, CALL_OPEN].map(|end| past(&text[at..], end).map(|_| None));
                either([parameter, either(ends)])
            });
            if tag.is_none() && flow == Flow::Open {
                return Step::Waiting(text);
            }
            let stray = text[..at].trim();
            match tag {
                Some(Some((key, rest))) => {
                    self.add_stray(stray);
                    self.begin(key, json);
                    text = rest;
                }
                // More parameters were to come.
                None if flow == Flow::Cut => return Step::Broken(text),
                None | Some(None) => {
                    self.add_stray(stray);
                    json.push('}');
                    return Step::Whole(&text[at..]);
                }
            }
        }
    }

    fn add_stray(&mut self, text: &str) {
        if !text.is_empty() && !self.stray_text.is_empty() {
            self.stray_text.push('\n');
        }
        self.stray_text += text;
    }

    fn begin(&mut self, key: &str, json: &mut String) {
        let types = self.keys.signature.types_of(key);
        let comma = if self.keys.given.is_empty() { "" } else { ", " };
        let quote = if types.is_only_string() { "\"" } else { "" };
        *json += &format!("{comma}{}: {quote}", Value::from(key));
        self.keys.given.push(key.into());
        self.value = Some(Parameter { types, end: ValueEnd::default(), is_at_start: true, text: String::new() });
    }
}

impl Parameter {
    fn read<'a>(
        &mut self,
        mut text: &'a str,
        flow: Flow,
        patience: Patience,
        keys: &Keys,
        json: &mut String,
    ) -> Step<'a> {
        if self.is_at_start && !text.is_empty() {
            self.is_at_start = false;
            text = text.strip_prefix('\n').unwrap_or(text);
        }
        let (end, rest) = self.end.find(text, flow, patience, keys);
        // The newline before the closing tag is not the value's.
        let certain = text[..end].strip_suffix('\n').unwrap_or(&text[..end]);
        self.end.pass(certain);
        let is_string = self.types.is_only_string();
        if is_string {
            let quoted = Value::from(certain).to_string();
            *json += &quoted[1..quoted.len() - 1];
        } else {
            self.text += certain;
        }
        match rest {
            Some(_) if is_string => json.push('"'),
            Some(_) => *json += &self.types.to_json(&self.text, mended_whole),
            None if flow != Flow::Open && !is_string => *json += &self.text,
            None => {}
        }
        rest.map_or_else(|| flow.ran_out(&text[certain.len()..]), Step::Whole)
    }
}
