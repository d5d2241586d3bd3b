//! Reads the start of a call in Qwen3's JSON: `<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>`.

use serde::de::IgnoredAny;

use super::mend::{key_in, mended, mended_whole};
use super::scan::{Flow, Miss, past};

const ARGUMENTS_KEYS: [&str; 4] = ["arguments", "parameters", "args", "input"];

/// The name, and the text from the arguments' opening brace on, of a call that gives its name first. Its arguments can be
/// passed on as they come.
pub(super) fn usual_opening(body: &str) -> Option<(String, &str)> {
    fn past_all<'a>(text: &'a str, marks: [&str; 3]) -> Option<&'a str> {
        marks.iter().try_fold(text, |text, mark| past(text, mark).ok()).map(str::trim_start)
    }
    let rest = past_all(body, ["{", "\"name\"", ":"])?;
    let mut names = serde_json::Deserializer::from_str(rest).into_iter::<String>();
    let name = names.next()?.ok()?;
    let arguments = past_all(&rest[names.byte_offset()..], [",", "\"arguments\"", ":"])?;
    (arguments.starts_with('{') && !name.is_empty()).then_some((name, arguments))
}

/// The name and the arguments of a complete call in any other form, and the text after it.
pub(super) fn whole_call(body: &str, flow: Flow) -> Result<(String, String, &str), Miss> {
    past(body, "{")?;
    let (json, rest) = mended(body.trim_start(), flow)?;
    let (name, arguments) = name_and_arguments(&json).ok_or(Miss::Never)?;
    Ok((name, arguments, rest))
}

fn name_and_arguments(call: &str) -> Option<(String, String)> {
    let mut members = members(call)?;
    let (_, name) = members.remove(members.iter().position(|(key, _)| key == "name")?);
    let name = serde_json::from_str::<String>(name).ok().filter(|name| !name.is_empty())?;
    let arguments = match members.iter().find(|(key, _)| ARGUMENTS_KEYS.contains(&key.as_str())) {
        Some((_, "null" | "\"\"")) => "{}".into(),
        Some((_, quoted)) if quoted.starts_with('"') => {
            mended_whole(serde_json::from_str::<String>(quoted).ok()?.trim())?
        }
        Some(&(_, arguments)) => arguments.into(),
        // They stand beside the name.
        None => {
            let each = members.iter().map(|(key, value)| format!("{}: {value}", serde_json::Value::from(key.as_str())));
            format!("{{{}}}", each.collect::<Vec<_>>().join(", "))
        }
    };
    // With a description, it is a tool's definition that the model has repeated.
    let is_definition = ["description", "parameters"].iter().all(|wanted| members.iter().any(|(key, _)| key == wanted));
    (arguments.starts_with('{') && !is_definition).then_some((name, arguments))
}

/// The keys of a sound object, each with its value's own text, in which a long number has all its digits.
fn members(object: &str) -> Option<Vec<(String, &str)>> {
    let mut members = Vec::new();
    let mut rest = object.strip_prefix('{')?;
    while let Ok((key, _, value)) = key_in(rest.trim_start()) {
        let mut values = serde_json::Deserializer::from_str(value).into_iter::<IgnoredAny>();
        values.next()?.ok()?;
        let (value, after) = value.split_at(values.byte_offset());
        members.push((key, value.trim_start()));
        rest = past(after, ",").unwrap_or(after);
    }
    Some(members)
}
