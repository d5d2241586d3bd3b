//! A conversation to be answered, whichever API it came by, and its prompt.

use serde_json::{Value, json};
use tare_confine::RenderFailure;
use tare_engine::Image;
use tare_text::{ChatRequest, ChatTemplate, Rendered, Thinking};

use crate::app::App;
use crate::job::{Calls, Input};
use crate::model::ServedModel;
use crate::refusal::{Refusal, Result};
use crate::request::fields::Fields;
use crate::request::tools::{CallFormat, Function, ToolChoice, Tools};
use crate::request::{body, prompts};

/// The most tokens that an empty think block takes.
const THINK_BLOCK_TOKENS: usize = 6;

pub struct Conversation {
    pub request: ChatRequest,
    pub tools: Tools,
    /// The field that gave the messages.
    pub param: &'static str,
    pub thinking_tokens: Option<usize>,
    /// The client wants the think block as the model wrote it.
    pub leaves_thinking_in_content: bool,
}

fn template(model: &ServedModel) -> Result<&ChatTemplate> {
    model.tokenizer.template().map_err(|_| {
        let message = format!("{} has no chat template; use /v1/completions", model.id);
        Refusal::bad("no_chat_template", message).about("model")
    })
}

/// Refuses what the model's template cannot show. Call it before the template's fields are taken.
pub fn check_template(fields: &mut Fields, model: &ServedModel) -> Result<()> {
    if !template(model)?.shows_documents() {
        fields.only("documents", &[json!([])])?;
    }
    Ok(())
}

/// Takes the images out of the list under `key`, if the model can be shown them.
pub fn take_images(fields: &mut Fields, model: &ServedModel, key: &str) -> Result<Vec<Image>> {
    let known_fault = |image: &Image| model.damaged_images.fault_of(image);
    match fields.left().get_mut(key) {
        Some(Value::Array(messages)) if model.sees() => tare_text::take_images(messages, key, &known_fault)
            .map_err(|cause| Refusal::invalid(key, "has an image that cannot be read").quoting(cause)),
        _ => Ok(Vec::new()),
    }
}

impl Conversation {
    /// `offered` are the request's tools, read.
    pub fn new(
        model: &ServedModel,
        mut request: ChatRequest,
        offered: Vec<Function>,
        choice: ToolChoice,
        param: &'static str,
    ) -> Result<Self> {
        let tools = Tools::new(offered, choice, template(model)?, CallFormat::of(&model.tokenizer))?;
        if tools.calls == Calls::None {
            request.chat.tools.clear();
        }
        let defaults = &model.offer.defaults;
        let chat = &mut request.chat;
        let has_system = chat.messages.first().is_some_and(|it| it["role"] == "system" || it["role"] == "developer");
        if let Some(system) = &defaults.system
            && !has_system
        {
            chat.push("system", system);
            chat.messages.rotate_right(1);
        }
        if let Some(thinks) = defaults.thinks {
            chat.variables.entry("enable_thinking").or_insert(thinks.into());
        }
        Ok(Self { request, tools, param, thinking_tokens: None, leaves_thinking_in_content: false })
    }

    pub fn render(&self, app: &App, model: &ServedModel) -> Result<Rendered> {
        // Base64 may pass the limit on a body, but only as images. Spelling a message out can lengthen it.
        if app.needs.media_bytes > 0 && self.request.size().0 > 2 * app.needs.body_bytes {
            return Err(body::too_large(app.needs.body_bytes));
        }
        let rendered = app.helper.render(template(model)?, &self.request, app.needs.render_bytes);
        let mut rendered = rendered.map_err(|failure| match failure {
            RenderFailure::Refused(cause) => {
                Refusal::invalid(self.param, "cannot be made into a prompt").quoting(cause)
            }
            RenderFailure::Stopped(_) => Refusal::bad("invalid_value", failure).about(self.param),
            RenderFailure::Helper(_) => Refusal::internal(failure),
        })?;
        let framed = model.tokenizer.frame_images(&mut rendered);
        framed.map_err(|cause| Refusal::invalid(self.param, "cannot be made into a prompt").quoting(cause))?;
        if rendered.drops_reasoning {
            app.journal
                .once(format!("{}'s chat template has no place for past reasoning, so that is left out", model.id));
        }
        Ok(rendered)
    }

    pub fn into_input(self, app: &App, model: &ServedModel, has_grammar: bool) -> Result<Input> {
        let rendered = self.render(app, model)?;
        // The plan does not have room for the messages beside the tokenizer's work.
        drop(self.request);
        let tokens = prompts::encode(model, &rendered.text, rendered.controls(), rendered.added_tokens(), self.param)?;
        let think =
            tokens.iter().rev().take(THINK_BLOCK_TOKENS).position(|&it| Some(it) == model.tokenizer.think_token());
        prompts::check_ids(model, &tokens, self.param)?;
        let mut prompt = rendered.prompt(tokens);
        prompt.thinking_tokens = self.thinking_tokens.or(model.offer.defaults.thinking_tokens);
        // Harmony's calls are found only by reading its channels.
        let needs_channels = model.tokenizer.speaks_harmony() && self.tools.calls != Calls::None;
        if self.leaves_thinking_in_content && !has_grammar && !needs_channels {
            prompt.thinking = Thinking::Off;
        }
        prompts::input(model, prompt, think.map_or(0, |back| back + 1), self.param)
    }
}
