//! Parses a request's body, and only if the result will be small too.

use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::app::App;
use crate::refusal::{Refusal, Result};
use crate::request::prompts::Prompts;

const PROMPT: &str = "prompt";
/// A JSON value in its container, with room to grow and without its text.
const VALUE_BYTES: usize = 256;

#[derive(Default)]
pub struct Body {
    /// Apart from the others, since it may hold more token ids than would fit as JSON values.
    pub prompts: Option<Prompts>,
    pub fields: Map<String, Value>,
}

/// A JSON value takes some hundred times the bytes of its shortest spelling, so they are counted first.
pub fn parse(app: &App, text: &mut [u8]) -> Result<Body> {
    mend_surrogates(text);
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let malformed = |cause| Refusal::bad("invalid_json", "the body is not a JSON object").quoting(cause);
    let mut census = Census::default();
    (&mut census).deserialize(&mut serde_json::Deserializer::from_slice(text)).map_err(malformed)?;
    let values = census.others.max(census.numbers);
    let most = app.needs.json_values;
    if values > most {
        let message = format!("the body has {values} JSON values, and the limit is {most}; see --max-body");
        return Err(Refusal::bad("too_many_values", message));
    }
    serde_json::from_slice(text).map_err(malformed)
}

/// A bound on the memory that a value takes.
pub fn held_bytes(value: &Value) -> usize {
    VALUE_BYTES
        + match value {
            Value::String(text) => text.capacity(),
            Value::Array(items) => items.iter().map(held_bytes).sum(),
            Value::Object(entries) => entries.iter().map(|(key, entry)| key.capacity() + held_bytes(entry)).sum(),
            _ => 0,
        }
}

/// The same for the values that JSON would become, without their text. Each but the first follows one of these marks.
pub fn parsed_bytes(json: &str) -> usize {
    VALUE_BYTES * (1 + json.matches([',', '[', '{']).count())
}

/// Turns each escape of half a surrogate pair into that of U+FFFD. A JavaScript client writes one wherever it has cut
/// a reply or a tool's output in the middle of an emoji.
fn mend_surrogates(text: &mut [u8]) {
    let unit = |text: &[u8], at: usize| {
        u16::from_str_radix(str::from_utf8(text.get(at..at + 6)?.strip_prefix(b"\\u")?).ok()?, 16).ok()
    };
    let mut at = 0;
    while at < text.len() {
        at += match (text[at], unit(text, at)) {
            (_, Some(0xD800..0xDC00)) if matches!(unit(text, at + 6), Some(0xDC00..0xE000)) => 12,
            (_, Some(0xD800..0xE000)) => {
                text[at..at + 6].copy_from_slice(b"\\ufffd");
                6
            }
            (b'\\', _) => 2,
            _ => 1,
        };
    }
}

impl<'de> Deserialize<'de> for Body {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Body {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some(key) = entries.next_key::<String>()? {
            match key.as_str() {
                PROMPT => self.prompts = entries.next_value()?,
                _ => {
                    self.fields.insert(key, entries.next_value()?);
                }
            }
        }
        Ok(self)
    }
}

#[derive(Default)]
struct Census {
    /// Whole numbers from 0 up, in arrays other than the prompt.
    numbers: usize,
    others: usize,
    open_objects: usize,
}

impl Census {
    fn other<E>(&mut self) -> Result<bool, E> {
        self.others += 1;
        Ok(false)
    }
}

impl<'de> DeserializeSeed<'de> for &mut Census {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<bool, D::Error> {
        deserializer.deserialize_any(self)
    }
}

/// Yields true for a whole number, which it leaves to its container to count.
impl<'de> Visitor<'de> for &mut Census {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_u64<E: Error>(self, _: u64) -> Result<bool, E> {
        Ok(true)
    }

    fn visit_i64<E: Error>(self, _: i64) -> Result<bool, E> {
        self.other()
    }

    fn visit_f64<E: Error>(self, _: f64) -> Result<bool, E> {
        self.other()
    }

    fn visit_bool<E: Error>(self, _: bool) -> Result<bool, E> {
        self.other()
    }

    fn visit_str<E: Error>(self, _: &str) -> Result<bool, E> {
        self.other()
    }

    fn visit_unit<E: Error>(self) -> Result<bool, E> {
        self.other()
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<bool, A::Error> {
        while let Some(is_number) = items.next_element_seed(&mut *self)? {
            self.numbers += usize::from(is_number);
        }
        self.other()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<bool, A::Error> {
        self.open_objects += 1;
        while let Some(key) = entries.next_key::<String>()? {
            let numbers_before = self.numbers;
            let is_number = entries.next_value_seed(&mut *self)?;
            self.others += usize::from(is_number);
            if self.open_objects == 1 && key == PROMPT {
                self.numbers = numbers_before;
            }
        }
        self.open_objects -= 1;
        self.other()
    }
}
