//! Reads a Responses request.

use serde_json::{Value, json};
use tare_text::unshown_note;

use super::tools::{self, Catalog};
use crate::app::App;
use crate::refusal::{Refusal, Result};
use crate::request::answer;
use crate::request::asked::{self, Asked, Manner, Subject};
use crate::request::chosen::Chosen;
use crate::request::conversation::{self, Conversation};
use crate::request::fields::Fields;
use crate::request::history::{self, History, Unshown, object};
use crate::request::json_text::Body;
use crate::request::sampling::OwnNames;

/// A request, with what its response needs of it.
pub struct Read {
    pub asked: Asked,
    pub catalog: Catalog,
    /// The fields that a response repeats.
    pub settings: Value,
}

#[rustfmt::skip]
const REPEATED: [&str; 9] = [
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "text", "tool_choice",
    "tools", "top_p",
];

pub fn read(app: &App, model: &Chosen, body: Body) -> Result<Read> {
    if body.prompts.is_some() {
        return Err(Refusal::unsupported("prompt", ", since the server stores none; send `input`"));
    }
    let mut fields = asked::fields_of(body.fields);
    refuse_what_cannot_be_done(&mut fields)?;
    let given = fields.left().iter().filter(|(key, _)| REPEATED.contains(&key.as_str()));
    let settings = given.map(|(key, value)| (key, value.clone())).collect();

    let mut additional_tools = Vec::new();
    let images = conversation::take_images(&mut fields, model, "input")?;
    let mut history = items(&mut fields, &mut additional_tools)?;
    let catalog = tools::offer(&mut fields, additional_tools, &mut history, &app.journal)?;
    conversation::check_template(&mut fields, model)?;
    let (mut request, offered) = history.into_request(&mut fields, "input")?;
    request.chat.images = images;
    let mut conversation = Conversation::new(model, request, offered, tools::choice(&mut fields)?, "input")?;

    let names = OwnNames { max_tokens: Some("max_output_tokens"), ..OwnNames::default() };
    let mut manner = Manner::read_one(&mut fields, app, model, names)?;
    manner.read_for_conversation(&mut fields, &mut conversation)?;
    let mut text = fields.object("text")?;
    let answer = answer::read(&mut fields, text.object_if_given("format")?, &app.journal)?;
    text.finish(&app.journal);
    for label in ["client_metadata", "service_tier", "prompt_cache_retention"] {
        fields.value(label);
    }
    fields.left().retain(|key, value| !(key == "store" && *value == false));
    fields.finish(&app.journal);
    let asked = Asked { manner, subject: Subject::Conversation(Box::new(conversation)), answer };
    Ok(Read { asked, catalog, settings })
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
    // The others ask for parts of items that are never sent, or for thinking, which always is.
    if fields.take::<Vec<String>>("include")?.iter().flatten().any(|part| part == "message.output_text.logprobs") {
        return Err(Refusal::unsupported("include", " with log probabilities; use /v1/chat/completions"));
    }
    Ok(())
}

fn items(fields: &mut Fields, additional_tools: &mut Vec<Fields>) -> Result<History> {
    let mut history = History::default();
    if let Some(instructions) = fields.take::<String>("instructions")?.filter(|text| !text.is_empty()) {
        history.say("system", instructions);
    }
    match fields.left().get("input") {
        Some(Value::String(_)) => history.say("user", fields.need("input")?),
        Some(Value::Array(_)) => {
            let mut items = fields.objects("input")?;
            let last_turn = history::last_turn(&mut items);
            for (index, item) in items.into_iter().enumerate() {
                add_item(&mut history, additional_tools, item, last_turn == Some(index))?;
            }
        }
        Some(_) => return Err(Refusal::invalid("input", "must be a string or a list of items")),
        None => return Err(Refusal::invalid("input", "is required")),
    }
    Ok(history)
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
