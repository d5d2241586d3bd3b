//! Charges for the work that the interpreter bills a template for only once it is done, which can be too late.

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, Output, State, Value};

/// The most steps that rendering a short conversation may take. A step is an instruction or 64 bytes of new data.
/// Qwen3's template takes about a hundred a message.
pub const TEMPLATE_FUEL: u64 = 10_000_000;

/// The steps for a conversation. Some templates, as gpt-oss's does, look through all later messages at each call.
pub(crate) fn for_messages(count: usize) -> u64 {
    TEMPLATE_FUEL + 8 * (count as u64).pow(2)
}

/// As deep as a request's JSON may be.
const MAX_DEPTH: usize = 128;
const MAX_WIDTH_DIGITS: usize = 6;

/// Pays for a list or a map as text, with `marks` bytes between items and `indent` a level. A few steps can make a
/// list that holds another twice over, again and again, which is small until it is spelled out.
pub(crate) fn pay_to_spell(state: &State, value: &Value, marks: usize, indent: usize) -> Result<(), Error> {
    fn walk(state: &State, value: &Value, depth: usize, marks: usize, indent: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(refusal(format!("a value is nested past the limit of {MAX_DEPTH}")));
        }
        if matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) {
            for item in value.try_iter()? {
                let entry = (value.kind() == ValueKind::Map).then(|| value.get_item(&item)).transpose()?;
                for part in [Some(item), entry].iter().flatten() {
                    state.consume_fuel(4 + (part.as_str().map_or(0, str::len) + marks + depth * indent) as u64 / 4)?;
                    walk(state, part, depth + 1, marks, indent)?;
                }
            }
        }
        Ok(())
    }
    walk(state, value, 0, marks, indent)
}

pub(crate) fn print(out: &mut Output, state: &mut State, value: &Value) -> Result<(), Error> {
    pay_to_spell(state, value, 0, 0)?;
    minijinja::escape_formatter(out, state, value)
}

/// Python's methods of strings, lists and maps.
pub(crate) fn call_method(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    match (method, value.as_str()) {
        ("split" | "splitlines", Some(text)) => state.consume_fuel(text.len() as u64 / 4)?,
        ("format", Some(text)) => {
            let widest = text.split(|c: char| !c.is_ascii_digit()).map(str::len).max().unwrap_or(0);
            let fields = text.matches('{').count();
            if widest > MAX_WIDTH_DIGITS {
                return Err(refusal(format!("`format` takes numbers of at most {MAX_WIDTH_DIGITS} digits")));
            }
            for _ in 0..fields {
                state.consume_fuel(10u64.pow(widest as u32) / 64)?;
                pay_to_spell(state, &Value::from(arguments.to_vec()), 0, 0)?;
            }
        }
        _ => {}
    }
    minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)
}

pub(crate) fn refusal(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}
