//! Renders a Jinja chat template as transformers does.

pub(crate) mod control;
pub(crate) mod dialect;
pub(crate) mod fallback;
pub(crate) mod fuel;
pub(crate) mod parts;
pub(crate) mod python;
pub(crate) mod rendered;
pub(crate) mod spelling;

use std::cell::RefCell;
use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, State, Template};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::conversation::chat::Chat;
use crate::conversation::request::{ChatRequest, EFFORTS};
use crate::error::{Error, Result};
use crate::harmony;
use crate::reply::{THINK_CLOSE, THINK_OPEN, Thinking};
use crate::template::control::{ControlTokens, Marks};
use crate::template::dialect::Dialect;
use crate::template::fallback::{FALLBACKS, plain_tool};
use crate::template::fuel::refusal;
use crate::template::parts::Parts;
use crate::template::rendered::Rendered;

/// What a template may write beyond what the conversation accounts for.
const OWN_BYTES: usize = 1 << 20;
/// Put after the text that is to go on, to find where the template leaves it. The space shows whether it trims.
const CUT: &str = "\u{e000}CUT_HERE\u{e000} ";

/// The variables that a template is given.
type Context = BTreeMap<String, minijinja::Value>;

/// A template as plain data, for sending to another process.
#[derive(Clone, Serialize, Deserialize)]
pub struct TemplateSource {
    jinja: String,
    bos_token: Option<String>,
    eos_token: Option<String>,
    control_tokens: ControlTokens,
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    source: TemplateSource,
}

impl From<TemplateSource> for ChatTemplate {
    fn from(source: TemplateSource) -> Self {
        let mut template = Self::new(source.jinja, source.bos_token, source.eos_token);
        template.source.control_tokens = source.control_tokens;
        template
    }
}

impl ChatTemplate {
    /// A faulty `source` fails when it is rendered, so that it does not stand in the way of raw prompts.
    pub fn new(source: String, bos_token: Option<String>, eos_token: Option<String>) -> Self {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.expect("the delimiters are the default ones"));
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
        let jinja = source.replace("\r\n", "\n");
        let control_tokens = ControlTokens::default();
        Self { environment, source: TemplateSource { jinja, bos_token, eos_token, control_tokens } }
    }

    /// Tells the template which texts are control tokens in its model's vocabulary.
    pub(crate) fn with_control_tokens(mut self, vocabulary: &[&str]) -> Self {
        let TemplateSource { jinja, bos_token, eos_token, control_tokens } = &mut self.source;
        let others = spelling::TAGS.into_iter().chain(bos_token.as_deref()).chain(eos_token.as_deref());
        *control_tokens = ControlTokens::of(jinja, &Vec::from_iter(others), vocabulary);
        self
    }

    pub fn source(&self) -> &TemplateSource {
        &self.source
    }

    pub fn jinja(&self) -> &str {
        &self.source.jinja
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
        self.with_parsed(&Marks::new(&self.source.control_tokens), 0, |_| Ok(()))
    }

    /// The text of `chat`, ending where the assistant's reply begins. For ids use [`crate::Tokenizer::chat_prompt`], since the
    /// text alone does not tell the template's control tokens from a message that spells one.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        Ok(self.render_request(chat.clone().into())?.text)
    }

    pub fn render_request(&self, request: ChatRequest) -> Result<Rendered> {
        let most_bytes = {
            let (text_bytes, values) = request.size();
            OWN_BYTES + 16 * (text_bytes + 4 * values)
        };
        let ChatRequest { chat, mut effort, continued, image_mark } = request;
        let Chat { messages, mut tools, mut variables, images } = chat;
        if self.writes_harmony() {
            tools.iter_mut().for_each(harmony::fit_tool);
            // It always thinks, so the least is the nearest to none.
            effort = effort.or((variables.get("enable_thinking") == Some(&false.into())).then_some(0));
        }
        let marks = Marks::new(&self.source.control_tokens);
        let mut messages: Vec<Value> = messages.into_iter().map(Value::from).collect();
        let mut has_reasoning = false;
        for message in messages.iter_mut().filter(|message| message["role"] == "assistant") {
            if message.get("reasoning_content").is_some_and(|reasoning| reasoning != "") {
                has_reasoning = true;
            } else if let Some(Value::String(content)) = message.get_mut("content") {
                *content = spelling::mark_think_block(content, &marks);
            }
        }
        let mut unfinished = String::new();
        if let (Some(key), Some(last)) = (&continued, messages.last_mut()) {
            unfinished = last[key].as_str().unwrap_or_default().into();
            last[key] = format!("{unfinished}{CUT}").into();
            variables.insert("add_generation_prompt".into(), false.into());
        }
        self.with_parsed(&marks, messages.len(), |template| {
            let probe_tools =
                json!([{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]);
            let probe_tools = if tools.is_empty() { Value::Null } else { probe_tools };
            let probe_as_given = |messages: Vec<Value>| {
                let context = self.context(Map::new(), probe_tools.clone(), &marks);
                self.render_messages(template, context, &messages, None).ok()
            };
            let parts = Parts::new(&self.source.jinja, &probe_as_given, &image_mark);
            let probe = |messages: Vec<Value>| probe_as_given(parts.of(&messages).0.into_owned());
            let dialect = Dialect { source: &self.source.jinja, probe: &probe, marks: &marks };
            let listed = if tools.is_empty() { Value::Null } else { tools.as_slice().into() };
            let context = self.context(variables, listed, &marks);

            let image_keys = RefCell::default();
            let render = |messages: &[Value]| {
                let (messages, keys) = parts.of(messages);
                let messages = &*messages;
                image_keys.replace(keys);
                self.render_messages(template, context.clone(), messages, effort).or_else(|error| {
                    if tools.is_empty() || error.kind() == ErrorKind::OutOfFuel {
                        return Err(error);
                    }
                    let mut context = context.clone();
                    context.insert("tools".into(), Serde(Value::from_iter(tools.iter().map(plain_tool))).into());
                    self.render_messages(template, context, messages, effort).or(Err(error))
                })
            };
            let mut marked = with_fallbacks(dialect.translate(messages)?, &marks, render)?;
            let thinking = match &continued {
                Some(key) => cut(&mut marked, key, &unfinished, &marks)?,
                None => None,
            };
            let (text, control_tokens) = marks.unmark(&marked);
            if text.len() > most_bytes {
                return Err(Error::Template("it wrote past the limit of 1 MiB and 16 times the conversation".into()));
            }
            let rendered = Rendered {
                thinking: thinking.unwrap_or_else(|| Thinking::after(&text)),
                text,
                control_tokens,
                drops_reasoning: has_reasoning && !dialect.shows_reasoning(),
                image_keys: image_keys.take(),
                images: Vec::new(),
                framed: None,
            };
            Ok(rendered.with_images(&images))
        })
    }

    /// transformers adds the block `{% generation %}`, which renders as `{% with %}` does. The parser says where each
    /// is, so the same words in a string or a comment are left alone.
    fn with_parsed<T>(&self, marks: &Marks, messages: usize, work: impl FnOnce(&Template) -> Result<T>) -> Result<T> {
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(fuel::for_messages(messages)));
        let mut jinja = marks.mark(&self.source.jinja);
        loop {
            let error = match environment.template_from_named_str("template", &jinja) {
                Ok(template) => return work(&template),
                Err(error) => error,
            };
            let unknown = error.detail().and_then(|detail| detail.strip_prefix("unknown statement "));
            match (unknown, error.range().filter(|range| jinja.get(range.clone()) == unknown)) {
                (Some("generation"), Some(range)) => jinja.replace_range(range, "with"),
                (Some("endgeneration"), Some(range)) => jinja.replace_range(range, "endwith"),
                _ => return Err(failure(error, marks)),
            }
        }
    }

    /// All that a template is given but the messages.
    fn context(&self, variables: Map<String, Value>, tools: Value, marks: &Marks) -> Context {
        let mut context = Map::new();
        for (name, token) in [("bos_token", &self.source.bos_token), ("eos_token", &self.source.eos_token)] {
            context.extend(token.as_deref().map(|token| (name.into(), marks.mark(token).into())));
        }
        context.insert("add_generation_prompt".into(), true.into());
        context.insert("documents".into(), Value::Null);
        context.extend(variables);
        context.insert("tools".into(), tools);
        context.into_iter().map(|(name, value)| (name, Serde(value).into())).collect()
    }

    /// Renders with the level nearest to `effort` that the template takes. It is offered low, medium and high, and
    /// any other that it names.
    fn render_messages(
        &self,
        template: &Template,
        mut context: Context,
        messages: &[Value],
        effort: Option<usize>,
    ) -> std::result::Result<String, minijinja::Error> {
        let messages = messages.iter().map(|message| minijinja::Value::from(Serde(with_reasoning_aliases(message))));
        context.insert("messages".into(), messages.collect());
        let key = "reasoning_effort";
        let jinja = &self.source.jinja;
        if let Some(effort) = effort.filter(|_| jinja.contains(key) && !context.contains_key(key)) {
            let is_named =
                |level: &str| jinja.contains(&format!("'{level}'")) || jinja.contains(&format!("\"{level}\""));
            let mut levels: Vec<_> = EFFORTS.into_iter().enumerate().rev().collect();
            levels.retain(|(_, level)| matches!(*level, "low" | "medium" | "high") || is_named(level));
            levels.sort_by_key(|(index, _)| index.abs_diff(effort));
            for (_, level) in levels {
                context.insert(key.into(), level.into());
                if let Ok(text) = template.render(context.clone()) {
                    return Ok(text);
                }
            }
            context.remove(key);
        }
        template.render(context)
    }
}

/// Renders the messages or, where the template raises an error, the first plainer form of them that it takes. If it takes
/// none, the error is the first one.
fn with_fallbacks(
    mut messages: Vec<Value>,
    marks: &Marks,
    render: impl Fn(&[Value]) -> std::result::Result<String, minijinja::Error>,
) -> Result<String> {
    let error = match render(&messages) {
        Ok(text) => return Ok(text),
        Err(error) => error,
    };
    if error.kind() != ErrorKind::OutOfFuel {
        for fallback in FALLBACKS {
            messages = fallback(messages, marks);
            if let Ok(text) = render(&messages) {
                return Ok(text);
            }
        }
    }
    Err(failure(error, marks))
}

/// Templates read a past reply's thinking under any of three keys.
fn with_reasoning_aliases(message: &Value) -> Value {
    let mut aliased = message.clone();
    if message["reasoning_content"].is_string() {
        aliased["thinking"] = message["reasoning_content"].clone();
        aliased["reasoning"] = message["reasoning_content"].clone();
    }
    aliased
}

/// Ends `text` where the last message's `key` ended. Says where that leaves the think block, unless the message is empty and
/// so the template decides.
fn cut(text: &mut String, key: &str, unfinished: &str, marks: &Marks) -> Result<Option<Thinking>> {
    let hidden = || Error::Template(format!("it does not show the last message's `{key}`, so that cannot go on"));
    let at = text.rfind(CUT.trim_end()).ok_or_else(hidden)?;
    let was_trimmed = !text[at..].starts_with(CUT) && !unfinished.trim().is_empty();
    text.truncate(if was_trimmed { text[..at].trim_end().len() } else { at });
    let last = |tag| unfinished.rfind(&marks.mark(tag));
    Ok(match last(THINK_OPEN) > last(THINK_CLOSE) || key != "content" {
        true => Some(Thinking::Open),
        false if unfinished.is_empty() => None,
        false => Some(Thinking::Off),
    })
}

fn failure(cause: minijinja::Error, marks: &Marks) -> Error {
    match cause.kind() {
        ErrorKind::OutOfFuel => Error::TemplateFuel,
        _ => Error::Template(marks.unmark(&cause.to_string()).0),
    }
}
