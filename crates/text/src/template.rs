//! Renders a Jinja chat template as transformers does.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, State, Template};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::chat::Chat;
use crate::dialect::Dialect;
use crate::error::{Error, Result};
use crate::fuel::{self, TEMPLATE_FUEL, refusal};
use crate::reply::{THINK_CLOSE, THINK_OPEN, Thinking};
use crate::request::{ChatRequest, EFFORTS};
use crate::{harmony, python};

/// What a template may write beyond what the conversation accounts for.
const OWN_BYTES: usize = 1 << 20;
/// Put after the text that is to go on, to find where the template leaves it. The space shows whether it trims.
const CUT: &str = "\u{e000}CUT_HERE\u{e000} ";

/// A template as plain data, for sending to another process.
#[derive(Clone, Serialize, Deserialize)]
pub struct TemplateSource {
    jinja: String,
    bos_token: Option<String>,
    eos_token: Option<String>,
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    source: TemplateSource,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rendered {
    pub text: String,
    pub thinking: Thinking,
    /// The conversation has past thinking, and the template has no place for any.
    pub drops_reasoning: bool,
}

impl From<TemplateSource> for ChatTemplate {
    fn from(source: TemplateSource) -> Self {
        Self::new(source.jinja, source.bos_token, source.eos_token)
    }
}

impl ChatTemplate {
    /// A faulty `source` fails when it is rendered, so that it does not stand in the way of raw prompts.
    pub fn new(source: String, bos_token: Option<String>, eos_token: Option<String>) -> Self {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.expect("the delimiters are the default ones"));
        environment.set_fuel(Some(TEMPLATE_FUEL));
        environment.set_unknown_method_callback(fuel::call_method);
        environment.set_formatter(fuel::print);
        environment.add_filter("tojson", python::tojson);
        environment.add_filter("string", python::string);
        // Python's `None` is not iterable, and templates rely on that to tell whether there are tools.
        environment.add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("raise_exception", |message: String| Err::<String, _>(refusal(message)));
        environment.add_function("strftime_now", |state: &State, format: &str| {
            // One directive can ask for 255 characters.
            state.consume_fuel(format.len() as u64)?;
            jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(refusal)
        });
        // Jinja reads every line ending in a template as `\n`.
        Self { environment, source: TemplateSource { jinja: source.replace("\r\n", "\n"), bos_token, eos_token } }
    }

    pub fn source(&self) -> &TemplateSource {
        &self.source
    }

    /// Whether the template shows a chat's tools to the model. One that does not would drop them silently.
    pub fn shows_tools(&self) -> bool {
        self.source.jinja.contains("tools")
    }

    /// The same for the variable `documents`.
    pub fn shows_documents(&self) -> bool {
        self.source.jinja.contains("documents")
    }

    /// Whether a request can switch thinking on and off.
    pub fn switches_thinking(&self) -> bool {
        self.source.jinja.contains("enable_thinking")
    }

    /// Whether the template can show the thinking of replies before the latest question.
    pub fn can_preserve_thinking(&self) -> bool {
        self.source.jinja.contains("preserve_thinking")
    }

    /// Whether the template asks for calls in the form that [`crate::CallStream::new`] reads.
    pub fn asks_for_json_calls(&self) -> bool {
        self.source.jinja.contains(crate::CALL_OPEN) && !self.asks_for_xml_calls()
    }

    /// The same for [`crate::CallStream::xml`].
    pub fn asks_for_xml_calls(&self) -> bool {
        self.source.jinja.contains(crate::CALL_OPEN) && self.source.jinja.contains(crate::calls::FUNCTION_OPEN)
    }

    /// Whether the template writes gpt-oss's Harmony, in which thinking, the answer and each call are messages.
    pub fn writes_harmony(&self) -> bool {
        [harmony::START, harmony::CHANNEL].iter().all(|marker| self.source.jinja.contains(marker))
    }

    /// Fails on a template that does not parse.
    pub fn check(&self) -> Result<()> {
        self.with_parsed(|_| Ok(()))
    }

    /// The text of `chat`, ending where the assistant's reply begins.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        Ok(self.render_request(chat.clone().into())?.text)
    }

    pub fn render_request(&self, request: ChatRequest) -> Result<Rendered> {
        let most_bytes = {
            let (text_bytes, values) = request.size();
            OWN_BYTES + 16 * (text_bytes + 4 * values)
        };
        let ChatRequest { chat: Chat { mut messages, mut tools, mut variables }, mut effort, continued } = request;
        if self.writes_harmony() {
            tools.iter_mut().for_each(harmony::fit_tool);
            // It always thinks, so the least is the nearest to none.
            effort = effort.or((variables.get("enable_thinking") == Some(&false.into())).then_some(0));
        }
        let has_reasoning = messages.iter().any(|message| message.get("reasoning_content").is_some_and(|it| it != ""));
        let mut unfinished = String::new();
        if let (Some(key), Some(last)) = (&continued, messages.last_mut()) {
            unfinished = last.get(key).and_then(Value::as_str).unwrap_or_default().into();
            last.insert(key.clone(), format!("{unfinished}{CUT}").into());
            variables.insert("add_generation_prompt".into(), false.into());
        }
        self.with_parsed(|template| {
            let probe_tools =
                json!([{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]);
            let probe_tools = if tools.is_empty() { Value::Null } else { probe_tools };
            let probe =
                |messages| template.render(Serde(self.context(&Map::new(), probe_tools.clone(), messages))).ok();
            let dialect = Dialect { source: &self.source.jinja, probe: &probe };
            let tools = if tools.is_empty() { Value::Null } else { tools.into() };
            let mut context = self.context(&variables, tools, dialect.translate(messages)?);

            let mut text = self.at_nearest_effort(template, &mut context, effort).map_err(failure)?;
            if text.len() > most_bytes {
                return Err(Error::Template("it wrote past the limit of 1 MiB and 16 times the conversation".into()));
            }
            let thinking = match &continued {
                Some(key) => cut(&mut text, key, &unfinished)?,
                None => Thinking::after(&text),
            };
            Ok(Rendered { text, thinking, drops_reasoning: has_reasoning && !dialect.shows_reasoning() })
        })
    }

    /// transformers adds the block `{% generation %}`, which renders as `{% with %}` does. The parser says where each
    /// is, so the same words in a string or a comment are left alone.
    fn with_parsed<T>(&self, work: impl FnOnce(&Template) -> Result<T>) -> Result<T> {
        let mut jinja = self.source.jinja.clone();
        loop {
            let error = match self.environment.template_from_named_str("template", &jinja) {
                Ok(template) => return work(&template),
                Err(error) => error,
            };
            let unknown = error.detail().and_then(|detail| detail.strip_prefix("unknown statement "));
            match (unknown, error.range().filter(|range| jinja.get(range.clone()) == unknown)) {
                (Some("generation"), Some(range)) => jinja.replace_range(range, "with"),
                (Some("endgeneration"), Some(range)) => jinja.replace_range(range, "endwith"),
                _ => return Err(failure(error)),
            }
        }
    }

    fn context(&self, variables: &Map<String, Value>, tools: Value, messages: Vec<Value>) -> Map<String, Value> {
        let mut context = Map::new();
        for (name, token) in [("bos_token", &self.source.bos_token), ("eos_token", &self.source.eos_token)] {
            context.extend(token.as_deref().map(|token| (name.into(), token.into())));
        }
        context.insert("add_generation_prompt".into(), true.into());
        context.insert("documents".into(), Value::Null);
        context.extend(variables.clone());
        context.insert("tools".into(), tools);
        context.insert("messages".into(), messages.into());
        context
    }

    /// Renders with the level nearest to `effort` that the template takes. It is offered low, medium and high, and
    /// any other that it names.
    fn at_nearest_effort(
        &self,
        template: &Template,
        context: &mut Map<String, Value>,
        effort: Option<usize>,
    ) -> std::result::Result<String, minijinja::Error> {
        let (key, jinja) = ("reasoning_effort", &self.source.jinja);
        if let Some(effort) = effort.filter(|_| jinja.contains(key) && !context.contains_key(key)) {
            let is_named =
                |level: &str| jinja.contains(&format!("'{level}'")) || jinja.contains(&format!("\"{level}\""));
            let mut levels: Vec<_> = EFFORTS.into_iter().enumerate().rev().collect();
            levels.retain(|(_, level)| matches!(*level, "low" | "medium" | "high") || is_named(level));
            levels.sort_by_key(|(index, _)| index.abs_diff(effort));
            for (_, level) in levels {
                context.insert(key.into(), level.into());
                if let Ok(text) = template.render(Serde(&*context)) {
                    return Ok(text);
                }
            }
            context.shift_remove(key);
        }
        template.render(Serde(&*context))
    }
}

/// Ends `text` where the last message's `key` ended, and says where that leaves the think block.
fn cut(text: &mut String, key: &str, unfinished: &str) -> Result<Thinking> {
    let hidden = || Error::Template(format!("it does not show the last message's `{key}`, so that cannot go on"));
    let at = text.rfind(CUT.trim_end()).ok_or_else(hidden)?;
    let was_trimmed = !text[at..].starts_with(CUT) && !unfinished.trim().is_empty();
    text.truncate(if was_trimmed { text[..at].trim_end().len() } else { at });
    Ok(match unfinished.rfind(THINK_OPEN) > unfinished.rfind(THINK_CLOSE) || key != "content" {
        true => Thinking::Open,
        false if unfinished.is_empty() => Thinking::after(text),
        false => Thinking::Off,
    })
}

fn failure(cause: minijinja::Error) -> Error {
    if cause.kind() == ErrorKind::OutOfFuel { Error::TemplateFuel } else { Error::Template(cause.to_string()) }
}
