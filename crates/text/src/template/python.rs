//! Filters that spell values as Python does. Models were trained on those very characters.

use minijinja::State;
use minijinja::value::Kwargs;
use serde_json::Value;

use crate::template::fuel::{self, refusal};

const MAX_INDENT: usize = 64;

struct Style {
    indent: Option<String>,
    after_item: String,
    after_key: String,
    ascii: bool,
}

pub(crate) fn string(state: &State, value: &minijinja::Value) -> Result<minijinja::Value, minijinja::Error> {
    if value.is_number() && !value.is_integer() {
        return Ok(float(value.clone().try_into()?).into());
    }
    fuel::pay_to_spell(state, value, 0, 0)?;
    minijinja::filters::string(state, value)
}

/// `json.dumps`, with transformers' defaults.
pub(crate) fn tojson(state: &State, value: &minijinja::Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| " ".repeat(width.min(MAX_INDENT)));
    let (after_item, after_key) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([after_item, after_key]) => (after_item.clone(), after_key.clone()),
        Some(_) => return Err(refusal("`separators` must be a pair")),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    fuel::pay_to_spell(state, value, after_item.len() + after_key.len(), indent.as_ref().map_or(0, String::len))?;
    let mut value = serde_json::to_value(value).map_err(refusal)?;
    if options.get::<Option<bool>>("sort_keys")?.unwrap_or(false) {
        value.sort_all_objects();
    }
    options.assert_all_used()?;
    Ok(Style { indent, after_item, after_key, ascii }.spell(&value, 0))
}

/// `json.dumps(value, ensure_ascii=False)`.
pub(crate) fn dumps(value: &Value) -> String {
    Style { indent: None, after_item: ", ".into(), after_key: ": ".into(), ascii: false }.spell(value, 0)
}

impl Style {
    fn spell(&self, value: &Value, depth: usize) -> String {
        match value {
            Value::Array(items) => self.list('[', items.iter().map(|item| self.spell(item, depth + 1)), ']', depth),
            Value::Object(entries) => {
                let entry =
                    |(key, item): (&String, _)| self.quote(key) + &self.after_key + &self.spell(item, depth + 1);
                self.list('{', entries.iter().map(entry), '}', depth)
            }
            Value::String(text) => self.quote(text),
            Value::Number(number) if number.is_f64() => float(number.as_f64().unwrap_or_default()),
            other => other.to_string(),
        }
    }

    fn list(&self, open: char, items: impl Iterator<Item = String>, close: char, depth: usize) -> String {
        let items: Vec<_> = items.collect();
        let line = |depth| match &self.indent {
            Some(indent) if !items.is_empty() => format!("\n{}", indent.repeat(depth)),
            _ => String::new(),
        };
        let inner = line(depth + 1);
        format!("{open}{inner}{}{}{close}", items.join(&format!("{}{inner}", self.after_item)), line(depth))
    }

    fn quote(&self, text: &str) -> String {
        let quoted = Value::from(text).to_string();
        if !self.ascii {
            return quoted;
        }
        let escape = |unit: u16| if unit < 0x7F { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
        quoted.encode_utf16().map(escape).collect()
    }
}

/// Rust and Python switch to an exponent at the same sizes, but Python gives it a sign and two digits.
fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
