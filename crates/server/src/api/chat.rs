//! Reads what only `/v1/chat/completions` has, and renders its prompt.

use std::sync::Arc;

use serde_json::json;
use tare_confine::RenderFailure;
use tare_text::{ChatRequest, ChatTemplate, Rendered, Thinking};

use super::fields::Fields;
use super::tools::{CallFormat, Tools};
use super::{App, Refusal, Result, format, prompts};
use crate::job::{Calls, Input, Rules};
use crate::limits;
use crate::model::Model;

/// The most tokens that an empty think block takes.
const THINK_BLOCK_TOKENS: usize = 6;

pub fn read(fields: &mut Fields, app: &App, model: &Model, rules: &mut Rules) -> Result<Input> {
    let template = template(model)?;
    rules.top_logprobs = top_logprobs(fields)?;
    let budget = fields.spelling(&["reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"]);
    let thinking_tokens = fields.limit(budget)?.or(app.thinking_tokens);
    rules.hides_reasoning = fields.take("include_reasoning")? == Some(false);
    let leaves_thinking_in_content = fields.take::<String>("reasoning_format")?.is_some_and(|format| format == "none");
    fields.only("echo", &[json!(false)])?;
    fields.only("suffix", &[json!("")])?;
    fields.only("n_indent", &[json!(0)])?;

    let call_format = CallFormat::of(&model.tokenizer);
    let (request, tools) = conversation(fields, template, call_format)?;
    rules.calls = tools.calls;
    rules.tools = Arc::new(tools.types());
    let answer = format::answer(fields, &app.journal)?;
    rules.grammar_is_of_calls = answer.is_none() && !tools.required;
    rules.grammar = format::grammar(app, model, &tools, answer)?;
    let rendered = render(app, model, request)?;
    let tokens = prompts::encode(model, &rendered.text, rendered.controls(), 0, "messages")?;

    let think = tokens.iter().rev().take(THINK_BLOCK_TOKENS).position(|&it| Some(it) == model.tokenizer.think_token());
    // Harmony's calls are found only by reading its channels.
    let in_harmony = call_format == CallFormat::Harmony;
    let is_unread =
        leaves_thinking_in_content && rules.grammar.is_none() && !(in_harmony && rules.calls != Calls::None);
    let mut prompt = rendered.prompt(tokens);
    prompt.thinking_tokens = thinking_tokens;
    if is_unread {
        prompt.thinking = Thinking::Off;
    }
    prompts::input(model, prompt, think.map_or(0, |back| back + 1), "messages")
}

/// The text of the prompt that [`read`] would make.
pub fn prompt_text(fields: &mut Fields, app: &App, model: &Model) -> Result<Rendered> {
    let (request, _) = conversation(fields, template(model)?, CallFormat::of(&model.tokenizer))?;
    render(app, model, request)
}

fn template(model: &Model) -> Result<&ChatTemplate> {
    model.tokenizer.template().map_err(|_| {
        let message = format!("{} has no chat template; use /v1/completions", model.id);
        Refusal::bad("no_chat_template", message).about("model")
    })
}

fn conversation(fields: &mut Fields, template: &ChatTemplate, format: CallFormat) -> Result<(ChatRequest, Tools)> {
    if !template.shows_documents() {
        fields.only("documents", &[json!([])])?;
    }
    let mut request = ChatRequest::take_from(fields.left())?;
    let mut tools = Tools::read(std::mem::take(&mut request.chat.tools), fields, template, format)?;
    request.chat.tools = std::mem::take(&mut tools.shown);
    Ok((request, tools))
}

fn render(app: &App, model: &Model, request: ChatRequest) -> Result<Rendered> {
    let rendered = app.helper.render(template(model)?, &request, app.needs.render_bytes);
    let rendered = rendered.map_err(|failure| match failure {
        RenderFailure::Refused(cause) => Refusal::invalid("messages", "cannot be made into a prompt").quoting(cause),
        RenderFailure::Stopped(_) => Refusal::bad("invalid_value", failure).about("messages"),
        RenderFailure::Helper(_) => Refusal::internal(failure),
    })?;
    if rendered.drops_reasoning {
        app.journal.once(format!("{}'s chat template has no place for past reasoning, so that is left out", model.id));
    }
    Ok(rendered)
}

fn top_logprobs(fields: &mut Fields) -> Result<Option<usize>> {
    let llama_cpps = fields.count("n_probs", 0..=limits::TOP_LOGPROBS)?.filter(|&count| count > 0);
    match (fields.flag("logprobs")?, fields.count("top_logprobs", 0..=limits::TOP_LOGPROBS)?) {
        (false, Some(1..)) => Err(Refusal::invalid("top_logprobs", "needs `logprobs` to be true")),
        (false, _) => Ok(llama_cpps),
        (true, count) => Ok(count.or(llama_cpps).or(Some(0))),
    }
}
