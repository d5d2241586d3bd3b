//! Reads a request for a chat's or a text's completion.

use serde_json::{Value, json};
use tare_text::ChatRequest;

use crate::app::App;
use crate::limits;
use crate::model::ServedModel;
use crate::refusal::{Refusal, Result};
use crate::request::answer;
use crate::request::asked::{self, Asked, Manner, Subject};
use crate::request::chosen::Chosen;
use crate::request::conversation::{self, Conversation};
use crate::request::fields::Fields;
use crate::request::fim::Fim;
use crate::request::json_text::Body;
use crate::request::prompts::Prompts;
use crate::request::sampling::OwnNames;
use crate::request::tools::{Function, Mode, ToolChoice};

/// The specification's default for `/v1/completions`.
const TEXT_TOKENS: usize = 16;

pub fn chat(app: &App, model: &Chosen, body: Body) -> Result<Asked> {
    let mut fields = asked::fields_of(body.fields);
    let mut manner = Manner::read(&mut fields, app, model, OwnNames::default())?;
    manner.request.sampling.top_logprobs = chat_logprobs(&mut fields)?;
    let mut conversation = conversation(&mut fields, model)?;
    manner.read_for_conversation(&mut fields, &mut conversation)?;
    let answer = answer::read(&mut fields, None, &app.journal)?;
    if body.prompts.is_some() {
        app.journal.once("the request field `prompt` is ignored".into());
    }
    fields.finish(&app.journal);
    Ok(Asked { manner, subject: Subject::Conversation(Box::new(conversation)), answer })
}

/// From `messages`, `tools` and the fields that go with them.
pub fn conversation(fields: &mut Fields, model: &ServedModel) -> Result<Conversation> {
    conversation::check_template(fields, model)?;
    let images = conversation::take_images(fields, model, "messages")?;
    let mut request = ChatRequest::take_from(fields.left())?;
    request.chat.images = images;
    let offered = request.chat.tools.iter().enumerate().map(function).collect::<Result<_>>()?;
    Conversation::new(model, request, offered, tool_choice(fields)?, "messages")
}

fn function((index, tool): (usize, &Value)) -> Result<Function> {
    let mut tool = Fields::of(&format!("tools[{index}]"), tool.clone())?;
    tool.only("type", &[json!("function")])?;
    // Other keys reach the model through the template.
    let mut function = tool.object("function")?;
    Function::new(function.need("name")?, function.value("parameters"), &mut function, "parameters")
}

fn tool_choice(fields: &mut Fields) -> Result<ToolChoice> {
    let given = fields.value("tool_choice").unwrap_or("auto".into());
    let name_of = |tool: &Value| tool.get("function").unwrap_or(tool)["name"].as_str().unwrap_or_default().to_owned();
    match given["type"].as_str() {
        Some("function") => Ok(ToolChoice::new(Mode::Required, fields)?.only(name_of(&given))),
        Some("allowed_tools") => {
            let allowed = &given["allowed_tools"];
            let names = allowed["tools"].as_array().into_iter().flatten().map(name_of).collect();
            Ok(ToolChoice { names: Some(names), ..ToolChoice::new(Mode::parse(allowed["mode"].as_str())?, fields)? })
        }
        kind => ToolChoice::new(Mode::parse(given.as_str().or(kind))?, fields),
    }
}

/// The count that llama.cpp's clients ask for.
fn n_probs(fields: &mut Fields) -> Result<Option<usize>> {
    Ok(fields.count("n_probs", 0..=limits::TOP_LOGPROBS)?.filter(|&count| count > 0))
}

fn chat_logprobs(fields: &mut Fields) -> Result<Option<usize>> {
    let n_probs = n_probs(fields)?;
    match (fields.flag("logprobs")?, fields.count("top_logprobs", 0..=limits::TOP_LOGPROBS)?) {
        (false, Some(1..)) => Err(Refusal::invalid("top_logprobs", "needs `logprobs` to be true")),
        (false, _) => Ok(n_probs),
        (true, count) => Ok(count.or(n_probs).or(Some(0))),
    }
}

fn text_logprobs(fields: &mut Fields) -> Result<Option<usize>> {
    let count = match fields.left().get("logprobs") {
        Some(Value::Bool(_)) => fields.flag("logprobs")?.then_some(0),
        _ => fields.count("logprobs", 0..=limits::TOP_LOGPROBS)?,
    };
    Ok(count.max(n_probs(fields)?))
}

pub fn text(app: &App, model: &Chosen, body: Body) -> Result<Asked> {
    let mut fields = asked::fields_of(body.fields);
    let mut manner = Manner::read(&mut fields, app, model, OwnNames::default())?;
    manner.request.max_tokens.get_or_insert(TEXT_TOKENS);
    manner.echo = fields.flag("echo")?;
    manner.request.sampling.top_logprobs = text_logprobs(&mut fields)?;
    manner.rules.scores_prompt = manner.echo && manner.request.sampling.top_logprobs.is_some();
    let prompts = body.prompts.ok_or_else(|| Refusal::invalid("prompt", "is required"))?.each();
    if prompts.len() * manner.n > limits::CHOICES {
        return Err(Refusal::invalid("prompt", format!("and `n` ask for more than {} choices", limits::CHOICES)));
    }
    let with_start = fields.take("add_special_tokens")?.unwrap_or(true);
    let suffix = suffix(&mut fields, model, &mut manner)?;
    let read = |prompt: Prompts| match &suffix {
        Some(suffix) => Fim::around(prompt, suffix).read(model, with_start, "prompt"),
        None => prompt.read(model, with_start, "prompt"),
    };
    let inputs = prompts.into_iter().map(read).collect::<Result<_>>()?;
    manner.read_for_texts(&mut fields)?;
    let answer = answer::read(&mut fields, None, &app.journal)?;
    fields.finish(&app.journal);
    Ok(Asked { manner, subject: Subject::Texts(inputs), answer })
}

/// The text that the reply is to lead up to. An empty one asks for a plain completion, which any model can give.
fn suffix(fields: &mut Fields, model: &ServedModel, manner: &mut Manner) -> Result<Option<String>> {
    let Some(suffix) = fields.take::<String>("suffix")?.filter(|suffix| !suffix.is_empty()) else { return Ok(None) };
    manner.rules.stop_tokens.extend(Fim::of(model, "suffix")?.stop_tokens);
    if manner.echo {
        return Err(Refusal::unsupported("echo", " together with `suffix`"));
    }
    Ok(Some(suffix))
}
