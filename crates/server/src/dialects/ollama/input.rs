//! Reads a request to `/api/chat` or `/api/generate`.

use serde_json::{Value, json};

use crate::app::App;
use crate::dialects::completions::input::conversation;
use crate::refusal::{Refusal, Result};
use crate::registry::keep_alive::KeepAlive;
use crate::request::answer;
use crate::request::asked::{self, Asked, Manner, Subject};
use crate::request::chosen::{self, Chosen, Named};
use crate::request::fields::Fields;
use crate::request::fim::Fim;
use crate::request::history::object;
use crate::request::json_text::Body;
use crate::request::prompts::Prompts;
use crate::request::sampling::OwnNames;
use crate::request::work::Work;

/// The one template in Go's language that needs no interpreter.
const BARE_TEMPLATE: &str = "{{ .Prompt }}";

pub enum Reading {
    Work(Box<Work>),
    /// A request with nothing to answer only loads or unloads its model.
    Done {
        name: String,
        reason: &'static str,
    },
}

fn asks_nothing(body: &Body) -> bool {
    let is_empty = |key| body.fields.get(key).is_none_or(|it| it.is_null() || *it == json!([]) || it == "");
    let has_prompt = body.prompts.as_ref().is_some_and(|it| !matches!(it, Prompts::Text(text) if text.is_empty()));
    !has_prompt && is_empty("messages") && is_empty("suffix") && is_empty("images")
}

pub fn unload(app: &App, body: &Body) -> Result<Option<Reading>> {
    if !asks_nothing(body) {
        return Ok(None);
    }
    let Named { wish, name, .. } = chosen::named(app, &mut Body { prompts: None, fields: body.fields.clone() })?;
    if wish.keep_alive != Some(KeepAlive::NOT_AT_ALL) {
        return Ok(None);
    }
    app.registry.dismiss(&wish.offer);
    Ok(Some(Reading::Done { name, reason: "unload" }))
}

fn manner(app: &App, model: &Chosen, fields: &mut Fields) -> Result<Manner> {
    fields.left().entry("stream").or_insert(true.into());
    // A prompt that is too long is refused and a full context ends the reply, whatever these say.
    for key in ["truncate", "shift", "num_keep"] {
        fields.value(key);
    }
    let mut manner = Manner::read_one(fields, app, model, OwnNames::default())?;
    manner.rules.holds_calls = true;
    Ok(manner)
}

fn of_messages(model: &Chosen, manner: &mut Manner, fields: &mut Fields) -> Result<Subject> {
    let mut conversation = conversation(fields, model)?;
    conversation.request.continue_assistant()?;
    manner.read_for_conversation(fields, &mut conversation)?;
    Ok(Subject::Conversation(Box::new(conversation)))
}

fn finish(app: &App, manner: Manner, subject: Subject, mut fields: Fields) -> Result<Reading> {
    let answer = answer::read(&mut fields, None, &app.journal)?;
    fields.finish(&app.journal);
    Ok(Reading::Work(Box::new(Work::new(app, Asked { manner, subject, answer })?)))
}

pub fn chat(app: &App, model: &Chosen, body: Body) -> Result<Reading> {
    if asks_nothing(&body) {
        return Ok(Reading::Done { name: model.name.clone(), reason: "load" });
    }
    let mut fields = asked::fields_of(body.fields);
    let mut manner = manner(app, model, &mut fields)?;
    if let Some(Value::Array(messages)) = fields.left().get_mut("messages") {
        for message in messages.iter_mut().filter_map(Value::as_object_mut) {
            // Clients leave out an empty one.
            message.entry("content").or_insert("".into());
            if let Some(name) = message.shift_remove("tool_name") {
                message.insert("name".into(), name);
            }
        }
    }
    let subject = of_messages(model, &mut manner, &mut fields)?;
    finish(app, manner, subject, fields)
}

pub fn generate(app: &App, model: &Chosen, body: Body) -> Result<Reading> {
    if asks_nothing(&body) {
        return Ok(Reading::Done { name: model.name.clone(), reason: "load" });
    }
    let prompt = match body.prompts {
        Some(Prompts::Text(text)) => text,
        None if body.fields.contains_key("suffix") || body.fields.contains_key("images") => String::new(),
        _ => return Err(Refusal::invalid("prompt", "must be a text")),
    };
    let mut fields = asked::fields_of(body.fields);
    let images = if model.sees() { fields.value("images").filter(|images| *images != json!([])) } else { None };
    let mut manner = manner(app, model, &mut fields)?;
    if fields.value("context").is_some_and(|context| context != json!([])) {
        return Err(Refusal::unsupported("context", "; send the conversation to /api/chat"));
    }
    let is_bare = fields.left().get("template").is_some_and(|template| template == BARE_TEMPLATE);
    fields.only("template", &[json!(""), json!(BARE_TEMPLATE)])?;
    let is_raw = fields.flag("raw")? || is_bare || model.tokenizer.template().is_err();
    let system = fields.take::<String>("system")?.filter(|system| !system.is_empty());
    let suffix = fields.take::<String>("suffix")?.filter(|suffix| !suffix.is_empty());
    if !is_raw && suffix.is_none() {
        let turns = system.map(|text| ("system", text)).into_iter().chain([("user", prompt)]);
        let mut messages =
            Vec::from_iter(turns.map(|(role, text)| object([("role", role.into()), ("content", text.into())])));
        if let Some((question, images)) = messages.last_mut().zip(images) {
            question["images"] = images;
        }
        fields.left().insert("messages".into(), messages.into());
        let subject = of_messages(model, &mut manner, &mut fields)?;
        return finish(app, manner, subject, fields);
    } else if system.is_some() || images.is_some() {
        return Err(Refusal::unsupported(
            if system.is_some() { "system" } else { "images" },
            " where no chat template is applied",
        ));
    }
    let mut prompt = Prompts::Text(prompt);
    if let Some(suffix) = suffix {
        manner.rules.stop_tokens.extend(Fim::of(model, "suffix")?.stop_tokens);
        prompt = Fim::around(prompt, &suffix);
    }
    // Whether such a text is thought about is in the text itself.
    fields.value("think");
    let subject = Subject::Texts(vec![prompt.read(model, true, "prompt")?]);
    finish(app, manner, subject, fields)
}
