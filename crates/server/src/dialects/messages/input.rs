//! Reads a Messages request.

use serde_json::{Value, json};
use tare_text::{ChatRequest, Rendered, unshown_note, without_billing_line};

use crate::app::App;
use crate::model::ServedModel;
use crate::refusal::{Refusal, Result};
use crate::request::answer;
use crate::request::asked::{self, Asked, Manner, Subject};
use crate::request::chosen::Chosen;
use crate::request::conversation::{self, Conversation};
use crate::request::fields::Fields;
use crate::request::history::{self, History, Unshown};
use crate::request::json_text::Body;
use crate::request::sampling::OwnNames;
use crate::request::tools::{Mode, ToolChoice};

/// The parts of a request that its prompt comes from, and the fields that are left.
struct Start {
    conversation: Conversation,
    fields: Fields,
    thinking: Fields,
    output: Fields,
}

pub fn read(app: &App, model: &Chosen, body: Body) -> Result<Asked> {
    let Start { mut conversation, mut fields, mut thinking, mut output } = start(model, body)?;
    let names = OwnNames { stop: Some("stop_sequences"), ..OwnNames::default() };
    let mut manner = Manner::read_one(&mut fields, app, model, names)?;
    manner.read_for_conversation(&mut fields, &mut conversation)?;
    let budget = thinking.count("budget_tokens", 0..=u32::MAX as usize)?;
    conversation.thinking_tokens = budget.or(conversation.thinking_tokens);
    manner.rules.hides_reasoning |= thinking.take::<String>("display")?.as_deref() == Some("omitted");
    let older_format = fields.object_if_given("output_format")?;
    let format = output.object_if_given("format")?.or(older_format);
    let answer = answer::read(&mut fields, format, &app.journal)?;
    for rest in [thinking, output, fields] {
        rest.finish(&app.journal);
    }
    Ok(Asked { manner, subject: Subject::Conversation(Box::new(conversation)), answer })
}

/// The text of the prompt that [`read`] would lead to.
pub fn rendered(app: &App, model: &ServedModel, body: Body) -> Result<Rendered> {
    start(model, body)?.conversation.render(app, model)
}

fn start(model: &ServedModel, body: Body) -> Result<Start> {
    if body.prompts.is_some() {
        return Err(Refusal::unsupported("prompt", "; send `messages`"));
    }
    let mut fields = asked::fields_of(body.fields);
    fields.only("container", &[])?;
    fields.only("mcp_servers", &[json!([])])?;
    for label in ["cache_control", "service_tier", "inference_geo"] {
        fields.value(label);
    }
    let images = conversation::take_images(&mut fields, model, "messages")?;
    let mut history = messages(&mut fields)?;
    offer_tools(&mut fields, &mut history)?;
    let choice = tool_choice(&mut fields)?;
    let mut thinking = fields.object("thinking")?;
    let mut output = fields.object("output_config")?;
    conversation::check_template(&mut fields, model)?;
    let (mut request, offered) = history.into_request(&mut fields, "messages")?;
    request.chat.images = images;
    request.continue_assistant()?;
    set_thinking(&mut request, &mut thinking, output.value("effort"))?;
    let conversation = Conversation::new(model, request, offered, choice, "messages")?;
    Ok(Start { conversation, fields, thinking, output })
}

fn messages(fields: &mut Fields) -> Result<History> {
    let mut history = History::default();
    add_system(&mut history, history::texts(fields, "system", Unshown::Noted)?);
    fields.require("messages")?;
    let mut messages = fields.objects("messages")?;
    if messages.is_empty() {
        return Err(Refusal::invalid("messages", "is empty"));
    }
    let last_turn = history::last_turn(&mut messages);
    for (index, mut message) in messages.into_iter().enumerate() {
        message.require("content")?;
        match message.need::<String>("role")?.as_str() {
            "user" => add_user(&mut history, history::parts(&mut message, "content")?, last_turn == Some(index))?,
            "assistant" => add_assistant(&mut history, history::parts(&mut message, "content")?)?,
            "system" => add_system(&mut history, history::texts(&mut message, "content", Unshown::Noted)?),
            _ => return Err(Refusal::invalid(&message.name("role"), "must be user, assistant or system")),
        }
    }
    Ok(history)
}

fn add_system(history: &mut History, texts: Vec<String>) {
    let kept: Vec<_> = texts.iter().map(|text| without_billing_line(text)).filter(|text| !text.is_empty()).collect();
    if !kept.is_empty() {
        history.say("system", kept.join("\n"));
    }
}

/// Results come first, as the API demands, since a template expects them right after their calls.
fn add_user(history: &mut History, mut blocks: Vec<Fields>, is_last_turn: bool) -> Result<()> {
    // An agent puts a file that its tool has read beside the result.
    let has_result = blocks.iter_mut().any(|block| block.left().get("type").is_some_and(|kind| kind == "tool_result"));
    let unshown = if is_last_turn && !has_result { Unshown::Refused } else { Unshown::Noted };
    let is_empty = blocks.is_empty();
    let mut texts: Vec<String> = Vec::new();
    for mut block in blocks {
        match block.need::<String>("type")?.as_str() {
            "text" => texts.push(block.need("text")?),
            "tool_result" => {
                // Templates have no place for the flag.
                let label = if block.flag("is_error")? { "Error: " } else { "" };
                let text = history::texts(&mut block, "content", Unshown::Noted)?.join("\n");
                history.result(block.need("tool_use_id")?, format!("{label}{text}"));
            }
            other => texts.push(unshown.text(&block, other)?),
        }
    }
    if is_empty || !texts.is_empty() {
        history.say("user", texts.join("\n"));
    }
    Ok(())
}

fn add_assistant(history: &mut History, blocks: Vec<Fields>) -> Result<()> {
    let mut thought = String::new();
    let mut text = String::new();
    let mut calls = Vec::new();
    for mut block in blocks {
        match block.need::<String>("type")?.as_str() {
            "text" => text += &block.need::<String>("text")?,
            "thinking" => thought += &block.need::<String>("thinking")?,
            // Only Anthropic's models can read it.
            "redacted_thinking" => {}
            "tool_use" => calls.push(block),
            other => text += &unshown_note(other),
        }
    }
    history.think(thought);
    history.answer(text);
    for mut call in calls {
        history.call(call.need("id")?, call.need("name")?, call.value("input").unwrap_or_default());
    }
    Ok(())
}

fn offer_tools(fields: &mut Fields, history: &mut History) -> Result<()> {
    for mut tool in fields.objects("tools")? {
        // A tool of any other type has no schema here: Anthropic's servers run it, or its models know it by heart.
        tool.only("type", &[json!("custom")])?;
        let schema = tool.need("input_schema")?;
        history.offer(tool.need("name")?, tool.take("description")?, Some(schema), &mut tool, "input_schema")?;
    }
    Ok(())
}

fn tool_choice(fields: &mut Fields) -> Result<ToolChoice> {
    let mut given = fields.object("tool_choice")?;
    let mut choice = ToolChoice::new(Mode::Auto, fields)?;
    choice.is_parallel &= !given.flag("disable_parallel_tool_use")?;
    match given.take::<String>("type")?.as_deref().unwrap_or("auto") {
        "auto" => Ok(choice),
        "any" => Ok(ToolChoice { mode: Mode::Required, ..choice }),
        "none" => Ok(ToolChoice { mode: Mode::None, ..choice }),
        "tool" => Ok(choice.only(given.need("name")?)),
        _ => Err(Refusal::invalid(&given.name("type"), "must be auto, any, tool or none")),
    }
}

/// Thinking is off unless it is asked for, since clients then take the first block for the text.
fn set_thinking(request: &mut ChatRequest, thinking: &mut Fields, effort: Option<Value>) -> Result<()> {
    let mode = thinking.take::<String>("type")?.unwrap_or("disabled".into());
    match mode.as_str() {
        "enabled" | "adaptive" => request.think_unless_told("output_config.effort", &effort.unwrap_or_default())?,
        // A level of effort would turn it on.
        "disabled" => {}
        _ => return Err(Refusal::invalid(&thinking.name("type"), "must be enabled, adaptive or disabled")),
    }
    Ok(request.think_unless_told("thinking", &mode.into())?)
}
