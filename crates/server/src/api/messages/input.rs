//! Rewrites a Messages request as a chat request. Fields that it does not know stay, for the chat reader.

use serde_json::{Value, json};
use tare_text::{unshown_note, without_billing_line};

use crate::api::fields::Fields;
use crate::api::history::{self, History, Unshown};
use crate::api::{Refusal, Result};
use crate::journal::Journal;

pub fn translate(fields: &mut Fields, journal: &Journal) -> Result<()> {
    fields.only("container", &[])?;
    fields.only("mcp_servers", &[json!([])])?;
    for label in ["cache_control", "service_tier", "inference_geo"] {
        fields.value(label);
    }
    conversation(fields)?;
    tools(fields)?;
    if let Some(stops) = fields.value("stop_sequences") {
        fields.set("stop", stops);
    }
    let mut output = fields.object("output_config")?;
    thinking(fields, output.value("effort"), journal)?;
    if let Some(format) = output.value("format").or(fields.value("output_format")) {
        fields.set("response_format", format);
    }
    output.finish(journal);
    Ok(())
}

/// This API's name for a field that the chat reader has refused.
pub fn own_name(param: &str) -> Option<String> {
    Some(match param {
        "stop" => "stop_sequences".into(),
        "continue_final_message" => "messages".into(),
        "reasoning_effort" => "output_config.effort".into(),
        _ if param.starts_with("tools[") => {
            param.replace(".function.parameters", ".input_schema").replace(".function", "")
        }
        _ => format!("output_config.format{}", param.strip_prefix("response_format")?),
    })
}

fn conversation(fields: &mut Fields) -> Result<()> {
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
    let messages = history.into_messages();
    // In this API, a last message of the assistant's is the start of the reply.
    if messages.as_array().and_then(|all| all.last()).is_some_and(|last| last["role"] == "assistant") {
        fields.set("continue_final_message", true.into());
    }
    fields.set("messages", messages);
    Ok(())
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

fn tools(fields: &mut Fields) -> Result<()> {
    let function = |mut tool: Fields| {
        // A tool of any other type has no schema here: Anthropic's servers run it, or its models know it by heart.
        tool.only("type", &[json!("custom")])?;
        let schema = tool.need("input_schema")?;
        Ok(history::function(tool.need("name")?, tool.take("description")?, Some(schema), tool.flag("strict")?))
    };
    let functions = fields.objects("tools")?.into_iter().map(function).collect::<Result<Value>>()?;
    fields.set("tools", functions);

    let mut choice = fields.object("tool_choice")?;
    if choice.flag("disable_parallel_tool_use")? {
        fields.set("parallel_tool_calls", false.into());
    }
    let chosen = match choice.take::<String>("type")?.as_deref().unwrap_or("auto") {
        mode @ ("auto" | "any" | "none") => mode.into(),
        "tool" => json!({"type": "function", "name": choice.need::<String>("name")?}),
        _ => return Err(Refusal::invalid(&choice.name("type"), "must be auto, any, tool or none")),
    };
    fields.set("tool_choice", chosen);
    Ok(())
}

/// Thinking is off unless it is asked for, since clients then take the first block for the text.
fn thinking(fields: &mut Fields, effort: Option<Value>, journal: &Journal) -> Result<()> {
    let mut thinking = fields.object("thinking")?;
    let mode = thinking.take::<String>("type")?.unwrap_or("disabled".into());
    match (mode.as_str(), effort) {
        // To the chat reader, a level of effort would turn it on.
        ("enabled" | "adaptive", Some(effort)) => fields.set("reasoning_effort", effort),
        ("enabled" | "adaptive" | "disabled", _) => {}
        _ => return Err(Refusal::invalid(&thinking.name("type"), "must be enabled, adaptive or disabled")),
    }
    fields.set("thinking", mode.into());
    if let Some(tokens) = thinking.count("budget_tokens", 0..=u32::MAX as usize)? {
        fields.set("thinking_budget_tokens", tokens.into());
    }
    if thinking.take::<String>("display")?.is_some_and(|display| display == "omitted") {
        fields.set("include_reasoning", false.into());
    }
    thinking.finish(journal);
    Ok(())
}
