//! Passes on one JSON object or array as it arrives, and mends the slips that models make in it.
//!
//! Sound JSON comes out as it went in. What is mended has only one reading: a raw newline or an unknown escape in a string,
//! a pair of unescaped quotes, Python's spellings, a comma too many or too few, and brackets that were left open.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::scan::{Flow, Miss, Step, either, past};
use super::types::{JsonTypes, Signature};

/// As deep as the usual parsers go.
const MOST_LEVELS: usize = 120;

#[derive(Clone, Default)]
pub(super) struct Mender {
    /// The closing bracket of each open object and array.
    open: Vec<char>,
    /// The innermost of them has an item.
    has_item: bool,
    /// The types that the value which has to come next may have.
    next_value: Option<JsonTypes>,
    string: Option<Quoted>,
    /// Gives the outermost object's values their types.
    signature: Option<Signature>,
}

/// A string that is being read.
#[derive(Clone, Copy)]
struct Quoted {
    quote: char,
    /// An unescaped quote has been taken for text, and so will the next.
    is_in_inner_quotes: bool,
}

/// The sound JSON for an object or an array that is all there, and the text after it.
pub(super) fn mended(text: &str, flow: Flow) -> Result<(String, &str), Miss> {
    Mender::default().finish(text, flow)
}

impl Mender {
    pub fn typed(signature: Signature) -> Self {
        Self { signature: Some(signature), ..Self::default() }
    }

    fn finish(mut self, text: &str, flow: Flow) -> Result<(String, &str), Miss> {
        let mut json = String::new();
        match self.read(text, flow, &mut json) {
            Step::Whole(rest) => Ok((json, rest)),
            Step::Waiting(_) => Err(Miss::NotYet),
            Step::Broken(_) => Err(Miss::Never),
        }
    }

    /// Adds to `json` what is now certain.
    pub fn read<'a>(&mut self, mut text: &'a str, flow: Flow, json: &mut String) -> Step<'a> {
        loop {
            let progress = match (self.string, self.next_value) {
                (Some(quoted), _) => self.read_string(quoted, text, flow, json),
                (None, Some(types)) => self.read_value(types, text, flow, json),
                (None, None) => self.read_item(text, flow, json),
            };
            match progress {
                Ok(rest) if self.open.is_empty() && self.string.is_none() && self.next_value.is_none() => {
                    return Step::Whole(rest);
                }
                Ok(rest) => text = rest,
                Err(Miss::NotYet) if flow == Flow::Open => return Step::Waiting(text),
                // What was held back belongs to the unfinished arguments.
                Err(Miss::NotYet) => {
                    *json += text;
                    return Step::Broken("");
                }
                Err(Miss::Never) => return Step::Broken(text),
            }
        }
    }

    /// Reads a closing bracket, or what comes before an item's value. It changes nothing unless it succeeds.
    fn read_item<'a>(&mut self, text: &'a str, flow: Flow, json: &mut String) -> Result<&'a str, Miss> {
        let item = text.trim_start_matches([',', ' ', '\t', '\r', '\n']);
        let gap = &text[..text.len() - item.len()];
        let commas = gap.matches(',').count();
        if let Some(&closer) = self.open.last() {
            let rest = match item.chars().next() {
                Some(found) if found == closer => Some(&item[1..]),
                // This one was left open, unless the bracket can only be meant for it.
                Some(found @ ('}' | ']')) => Some(if self.open.contains(&found) { item } else { &item[1..] }),
                Some('<') => Some(past(item, "</").map(|_| item)?),
                None if flow == Flow::Ended && commas == 0 && self.has_item => Some(item),
                _ => None,
            };
            if let Some(rest) = rest {
                *json += if commas == 0 && rest != item { gap } else { "" };
                json.push(closer);
                self.open.pop();
                self.has_item = true;
                return Ok(rest);
            }
        }
        let mut lead = match (self.has_item, commas) {
            (true, 1) | (false, 0) => gap.to_owned(),
            (true, _) => ", ".into(),
            (false, _) => String::new(),
        };
        let mut types = JsonTypes::ANY;
        let mut rest = item;
        if self.open.last() == Some(&'}') {
            let (key, spelled, after_key) = key_in(item)?;
            lead += &spelled;
            rest = after_key;
            if let (Some(signature), 1) = (&self.signature, self.open.len()) {
                types = signature.types_of(&key);
            }
        } else if item.is_empty() {
            return Err(Miss::NotYet);
        }
        *json += &lead;
        self.next_value = Some(types);
        Ok(rest)
    }

    /// Reads the white space before a value, or else the value's start.
    fn read_value<'a>(
        &mut self,
        types: JsonTypes,
        text: &'a str,
        flow: Flow,
        json: &mut String,
    ) -> Result<&'a str, Miss> {
        let value = text.trim_start_matches([' ', '\t', '\r', '\n']);
        if value.len() < text.len() {
            *json += &text[..text.len() - value.len()];
            return Ok(value);
        }
        let (start, rest) = self.begin_value(value, types, flow)?;
        *json += &start;
        self.next_value = None;
        Ok(rest)
    }

    /// The JSON for the start of a value, and the text after that. A value of the wrong type is read whole, to be converted.
    fn begin_value<'a>(&mut self, text: &'a str, types: JsonTypes, flow: Flow) -> Result<(String, &'a str), Miss> {
        let first = text.chars().next().ok_or(Miss::NotYet)?;
        let (json, rest) = match first {
            '"' | '\'' => {
                let string = Some(Quoted { quote: first, is_in_inner_quotes: false });
                if types.allows("string") {
                    self.string = string;
                    self.has_item = true;
                    return Ok(("\"".into(), &text[1..]));
                }
                let (json, rest) = Self { string, ..Self::default() }.finish(&text[1..], flow)?;
                let spelled: String = serde_json::from_str(&format!("\"{json}")).or(Err(Miss::Never))?;
                (types.to_json(&spelled, mended_whole), rest)
            }
            '{' | '[' if types.is_only_string() => {
                let (json, rest) = mended(text, flow)?;
                (Value::from(json).to_string(), rest)
            }
            '{' | '[' if self.open.len() < MOST_LEVELS => {
                self.open.push(if first == '{' { '}' } else { ']' });
                self.has_item = false;
                return Ok((first.into(), &text[1..]));
            }
            _ if self.open.is_empty() => return Err(Miss::Never),
            _ => {
                let end =
                    text.find(|it: char| !it.is_ascii_alphanumeric() && !"+-.".contains(it)).ok_or(Miss::NotYet)?;
                let scalar = match &text[..end] {
                    "True" => "true",
                    "False" => "false",
                    "None" => "null",
                    word => word,
                };
                serde_json::from_str::<IgnoredAny>(scalar).or(Err(Miss::Never))?;
                let is_text = types.is_only_string() && scalar != "null";
                (if is_text { Value::from(scalar).to_string() } else { scalar.into() }, &text[end..])
            }
        };
        self.has_item = true;
        Ok((json, rest))
    }

    /// Reads a run of plain characters, or one that needs care.
    fn read_string<'a>(
        &mut self,
        quoted: Quoted,
        text: &'a str,
        flow: Flow,
        json: &mut String,
    ) -> Result<&'a str, Miss> {
        let plain = text.find(|it: char| it < ' ' || ['"', '\\', quoted.quote].contains(&it)).unwrap_or(text.len());
        if plain > 0 {
            *json += &text[..plain];
            return Ok(&text[plain..]);
        }
        let mut character = text.chars().next().ok_or(Miss::NotYet)?;
        let mut rest = &text[1..];
        if character == '\\' {
            match escape_bytes(rest) {
                Ok(bytes) => {
                    *json += &text[..1 + bytes];
                    return Ok(&rest[bytes..]);
                }
                Err(Miss::Never) if quoted.quote == '\'' && rest.starts_with('\'') => {
                    character = '\'';
                    rest = &rest[1..];
                }
                // The backslash is meant as itself, as in a pattern or a path.
                Err(Miss::Never) => {}
                Err(Miss::NotYet) => return Err(Miss::NotYet),
            }
        } else if character == quoted.quote {
            if !quoted.is_in_inner_quotes && self.can_follow_string(rest, flow)? {
                json.push('"');
                self.string = None;
                return Ok(rest);
            }
            self.string = Some(Quoted { is_in_inner_quotes: !quoted.is_in_inner_quotes, ..quoted });
        }
        let escaped = Value::from(character.to_string()).to_string();
        *json += &escaped[1..escaped.len() - 1];
        Ok(rest)
    }

    /// Whether JSON can go on with `text`, so that the quote before it ends a string.
    fn can_follow_string(&self, text: &str, flow: Flow) -> Result<bool, Miss> {
        let next = past(text, ",").unwrap_or(text);
        let item = match self.open.last() {
            Some(']') => past(text, ",").map(drop),
            _ => key_in(next.trim_start()).map(drop),
        };
        let closers = ["}", "]", "</tool_call>", "</function>"].map(|closer| past(next, closer).map(drop));
        match either([item, either(closers)]) {
            Ok(()) => Ok(true),
            Err(Miss::Never) => Ok(false),
            Err(Miss::NotYet) if flow == Flow::Open => Err(Miss::NotYet),
            Err(Miss::NotYet) => Ok(true),
        }
    }
}

/// The sound JSON for a text that is one object or array, with all of its brackets.
pub(super) fn mended_whole(text: &str) -> Option<String> {
    let (json, rest) = mended(text, Flow::Cut).ok()?;
    (text.starts_with(['{', '[']) && rest.trim().is_empty()).then_some(json)
}

/// The length of the escape that follows a backslash.
fn escape_bytes(text: &str) -> Result<usize, Miss> {
    match text.as_bytes() {
        [b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => Ok(1),
        [b'u', digits @ ..] if !digits.iter().take(4).all(u8::is_ascii_hexdigit) => Err(Miss::Never),
        [b'u', _, _, _, _, ..] => Ok(5),
        [] | [b'u', ..] => Err(Miss::NotYet),
        _ => Err(Miss::Never),
    }
}

/// The key that starts `text`, its JSON as far as the colon, and the text after that.
pub(super) fn key_in(text: &str) -> Result<(String, String, &str), Miss> {
    let (key, bytes) = match text.chars().next().ok_or(Miss::NotYet)? {
        '"' => {
            let mut strings = serde_json::Deserializer::from_str(text).into_iter::<String>();
            let key = strings.next().ok_or(Miss::NotYet)?;
            (key.map_err(|error| if error.is_eof() { Miss::NotYet } else { Miss::Never })?, strings.byte_offset())
        }
        '\'' => {
            let end = 1 + text[1..].find(['\'', '\n']).ok_or(Miss::NotYet)?;
            (text[1..end].into(), end + 1)
        }
        first if first.is_ascii_alphabetic() => {
            let end = text.find(|it: char| !it.is_ascii_alphanumeric() && it != '_').ok_or(Miss::NotYet)?;
            (text[..end].into(), end)
        }
        _ => return Err(Miss::Never),
    };
    let rest = past(&text[bytes..], ":")?;
    let spelled = if text.starts_with('"') { text[..bytes].into() } else { Value::from(key.as_str()).to_string() };
    Ok((key, spelled + ":", rest))
}
