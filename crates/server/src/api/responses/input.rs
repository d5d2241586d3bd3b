//! Rewrites a Responses request as a chat request. Fields that it does not know stay, for the chat reader.

use serde_json::{Value, json};
use tare_text::unshown_note;

use super::tools::{self, Catalog};
use crate::api::fields::Fields;
use crate::api::history::{self, History, Unshown, object};
use crate::api::{Refusal, Result};
use crate::journal::Journal;

/// What the response needs of the request.
pub struct Translation {
    pub catalog: Catalog,
    /// The fields that a response repeats.
    pub settings: Value,
}

#[rustfmt::skip]
const REPEATED: [&str; 9] = [
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "text", "tool_choice",
    "tools", "top_p",
];

pub fn translate(fields: &mut Fields, journal: &Journal) -> Result<Translation> {
    refuse_what_cannot_be_done(fields)?;
    let given = fields.left().iter().filter(|(key, _)| REPEATED.contains(&key.as_str()));
    let settings = given.map(|(key, value)| (key, value.clone())).collect();

    let mut additional_tools = Vec::new();
    let messages = conversation(fields, &mut additional_tools)?;
    fields.set("messages", messages);
    let catalog = tools::translate(fields, additional_tools, journal)?;
    if let Some(tokens) = fields.value("max_output_tokens") {
        fields.set("max_completion_tokens", tokens);
    }
    let mut text = fields.object("text")?;
    if let Some(format) = text.value("format") {
        fields.set("response_format", format);
    }
    text.finish(journal);
    for label in ["client_metadata", "service_tier", "prompt_cache_retention"] {
        fields.value(label);
    }
    fields.left().retain(|key, value| !(key == "store" && *value == false));
    Ok(Translation { catalog, settings })
}

/// This API's name for a field that the chat reader has refused.
pub fn own_name(param: &str, catalog: &Catalog) -> Option<String> {
    match param {
        "messages" => Some("input".into()),
        "max_completion_tokens" => Some("max_output_tokens".into()),
        _ => param.strip_prefix("response_format").map(|rest| format!("text.format{rest}")).or(catalog.own_name(param)),
    }
}

fn refuse_what_cannot_be_done(fields: &mut Fields) -> Result<()> {
    for key in ["previous_response_id", "conversation", "messages"] {
        if fields.value(key).is_some() {
            return Err(Refusal::unsupported(key, "; send the whole conversation in `input`"));
        }
    }
    fields.only("background", &[json!(false)])?;
    fields.only("truncation", &[json!("disabled")])?;
    fields.only("context_management", &[json!([])])?;
    fields.only("top_logprobs", &[json!(0)])?;
    // The others ask for parts of items that are never sent, or for thinking, which always is.
    if fields.take::<Vec<String>>("include")?.iter().flatten().any(|part| part == "message.output_text.logprobs") {
        return Err(Refusal::unsupported("include", " with log probabilities; use /v1/chat/completions"));
    }
    Ok(())
}

fn conversation(fields: &mut Fields, additional_tools: &mut Vec<Fields>) -> Result<Value> {
    let mut history = History::default();
    if let Some(instructions) = fields.take::<String>("instructions")?.filter(|text| !text.is_empty()) {
        history.say("system", instructions);
    }
    match fields.value("input") {
        Some(Value::String(text)) => history.say("user", text),
        Some(items @ Value::Array(_)) => {
            fields.set("input", items);
            let mut items = fields.objects("input")?;
            let last_turn = history::last_turn(&mut items);
            for (index, item) in items.into_iter().enumerate() {
                add_item(&mut history, additional_tools, item, last_turn == Some(index))?;
            }
        }
        Some(_) => return Err(Refusal::invalid("input", "must be a string or a list of items")),
        None => return Err(Refusal::invalid("input", "is required")),
    }
    Ok(history.into_messages())
}

fn add_item(
    history: &mut History,
    additional_tools: &mut Vec<Fields>,
    mut item: Fields,
    is_last_turn: bool,
) -> Result<()> {
    match item.take::<String>("type")?.as_deref().unwrap_or("message") {
        "message" => {
            let role: String = item.need("role")?;
            item.require("content")?;
            let unshown = if is_last_turn && role == "user" { Unshown::Refused } else { Unshown::Noted };
            let texts = history::texts(&mut item, "content", unshown)?;
            match role.as_str() {
                "assistant" => history.answer(texts.concat()),
                "user" | "system" | "developer" => history.say(&role, texts.join("\n")),
                _ => return Err(Refusal::invalid(&item.name("role"), "must be user, assistant, system or developer")),
            }
        }
        // Another server's item may have only a summary, or only `encrypted_content`, which no model here can read.
        "reasoning" => {
            let whole = history::texts(&mut item, "content", Unshown::Noted)?.join("\n");
            history.think(if whole.is_empty() {
                history::texts(&mut item, "summary", Unshown::Noted)?.join("\n")
            } else {
                whole
            });
        }
        "function_call" => {
            let arguments = item.value("arguments").unwrap_or_default();
            history.call(item.need("call_id")?, tools::flat_name(&mut item)?, arguments);
        }
        "custom_tool_call" => {
            let arguments = object([(tools::CUSTOM_INPUT, item.need::<String>("input")?.into())]);
            history.call(item.need("call_id")?, tools::flat_name(&mut item)?, arguments);
        }
        "function_call_output" | "custom_tool_call_output" => {
            history.result(item.need("call_id")?, history::texts(&mut item, "output", Unshown::Noted)?.join("\n"));
        }
        // A template has one place for tools, wherever they came.
        "additional_tools" => additional_tools.extend(item.objects("tools")?),
        "item_reference" => {
            return Err(Refusal::unsupported(&item.name("type"), ", since the server stores no items; send the item"));
        }
        // What another server's own tools did, earlier in the conversation.
        other if other.ends_with("_call") => history.answer(unshown_note(other)),
        other if other.ends_with("_output") || !is_last_turn => history.say("user", unshown_note(other)),
        other => return Err(Refusal::unsupported(&item.name("type"), "").quoting(other)),
    }
    Ok(())
}
