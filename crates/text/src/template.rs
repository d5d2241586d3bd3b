//! Renders a Jinja chat template as transformers does.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, State};
use serde_json::{Map, Value};

use crate::{Chat, Error, Result, fuel, python};

/// The most steps that one rendering may take. A step is an instruction or 64 bytes of new data, so this bounds memory
/// too. Qwen3's template takes about a hundred a message.
pub const TEMPLATE_FUEL: u64 = 10_000_000;
/// What a template may write beyond what the conversation accounts for.
const OWN_BYTES: usize = 1 << 20;

pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
    bos_token: Option<String>,
    eos_token: Option<String>,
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
        Self { environment, source: source.replace("\r\n", "\n"), bos_token, eos_token }
    }

    /// Whether the template shows a chat's tools to the model. One that does not would drop them silently.
    pub fn shows_tools(&self) -> bool {
        self.source.contains("tools")
    }

    /// Whether the template asks for calls in the form that [`crate::CallStream`] reads. Qwen3-Coder's has the same
    /// tags round XML.
    pub fn asks_for_json_calls(&self) -> bool {
        self.source.contains(crate::CALL_OPEN) && !self.source.contains("<function=")
    }

    /// The text of `chat`, ending where the assistant's reply begins.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        let mut context = Map::new();
        for (name, token) in [("bos_token", &self.bos_token), ("eos_token", &self.eos_token)] {
            context.extend(token.as_deref().map(|token| (name.into(), token.into())));
        }
        context.insert("add_generation_prompt".into(), true.into());
        context.insert("documents".into(), Value::Null);
        context.extend(chat.variables.clone());
        context.insert("tools".into(), if chat.tools.is_empty() { Value::Null } else { chat.tools.clone().into() });
        let messages = chat.messages.iter().map(|message| self.adapt(message.clone()));
        context.insert("messages".into(), messages.collect::<Result<_>>()?);

        let text = self.environment.render_named_str("template", &self.source, Serde(&context)).map_err(|cause| {
            if cause.kind() == ErrorKind::OutOfFuel { Error::TemplateFuel } else { Error::Template(cause.to_string()) }
        })?;
        if text.len() > OWN_BYTES && text.len() - OWN_BYTES > 16 * Value::from(context).to_string().len() {
            return Err(Error::Template("it wrote past the limit of 1 MiB and 16 times the conversation".into()));
        }
        Ok(text)
    }

    /// Puts a message in the terms that this template knows. Most skip a role they have not heard of, silently.
    fn adapt(&self, mut message: Map<String, Value>) -> Result<Value> {
        let names = |role: &str| [format!("'{role}'"), format!("\"{role}\"")].iter().any(|it| self.source.contains(it));
        match message.get("role").and_then(Value::as_str).unwrap_or_default() {
            "system" | "user" | "assistant" | "tool" => {}
            role @ ("developer" | "function" | "ipython") if names(role) => {}
            "developer" => message["role"] = "system".into(),
            role => return Err(Error::Chat(format!("the role {role:?} is not system, user, assistant or tool"))),
        }
        // The API carries a call's arguments as JSON in a string. Only some templates allow for that.
        if !self.source.contains("arguments is string") {
            let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
            for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
                if let Some(Ok(parsed)) = arguments.as_str().map(serde_json::from_str) {
                    *arguments = parsed;
                }
            }
        }
        Ok(message.into())
    }
}

pub(crate) fn refusal(cause: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string())
}
