//! The functions that a request offers, and which of them the reply may or must call.

use serde_json::{Value, json};
use tare_text::{ChatTemplate, Tokenizer, ToolTypes};

use crate::job::Calls;
use crate::limits;
use crate::refusal::{Refusal, Result};
use crate::request::fields::Fields;

const NAME_BYTES: usize = 128;

#[derive(Default)]
pub struct Tools {
    pub callable: Vec<Function>,
    pub calls: Calls,
    /// The reply must be a call.
    pub required: bool,
    /// Only some of those shown are callable.
    pub narrowed: bool,
}

/// How a model writes its calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallFormat {
    Json,
    Xml,
    /// As messages of their own. Its answers are messages too.
    Harmony,
}

impl CallFormat {
    pub fn of(tokenizer: &Tokenizer) -> Self {
        match tokenizer.template() {
            _ if tokenizer.speaks_harmony() => Self::Harmony,
            Ok(template) if template.asks_for_xml_calls() => Self::Xml,
            _ => Self::Json,
        }
    }
}

pub struct Function {
    pub name: String,
    pub parameters: Value,
    /// The request's name for `parameters`.
    pub param: String,
    pub strict: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    None,
    Auto,
    Required,
}

pub struct ToolChoice {
    pub mode: Mode,
    /// The functions that may be called, if not all.
    pub names: Option<Vec<String>>,
    pub is_parallel: bool,
}

impl Mode {
    pub fn parse(word: Option<&str>) -> Result<Self> {
        match word {
            Some("none") => Ok(Self::None),
            Some("auto") => Ok(Self::Auto),
            Some("required" | "any") => Ok(Self::Required),
            _ => Err(Refusal::invalid("tool_choice", "must be none, auto, required, a function or allowed_tools")),
        }
    }
}

impl ToolChoice {
    /// In OpenAI's APIs, `parallel_tool_calls` stands beside the choice.
    pub fn new(mode: Mode, fields: &mut Fields) -> Result<Self> {
        Ok(Self { mode, names: None, is_parallel: fields.take("parallel_tool_calls")?.unwrap_or(true) })
    }

    /// Just one call, of this function.
    pub fn only(self, name: String) -> Self {
        Self { mode: Mode::Required, names: Some(vec![name]), is_parallel: false }
    }
}

impl Tools {
    /// They have no calls where the model is to be shown none.
    pub fn new(
        offered: Vec<Function>,
        choice: ToolChoice,
        template: &ChatTemplate,
        format: CallFormat,
    ) -> Result<Self> {
        let count = offered.len();
        if count > limits::TOOLS {
            return Err(Refusal::invalid("tools", format!("has {count}, and the limit is {}", limits::TOOLS)));
        }
        let mut callable = offered;
        if let Some(names) = &choice.names {
            if let Some(name) = names.iter().find(|name| !callable.iter().any(|function| function.name == **name)) {
                let refusal = Refusal::invalid("tool_choice", "names a function that is not in `tools`");
                return Err(refusal.quoting(Value::from(name.as_str())));
            }
            callable.retain(|function| names.contains(&function.name));
        }
        let required = choice.mode == Mode::Required;
        if required && callable.is_empty() {
            return Err(Refusal::invalid("tool_choice", "needs `tools`"));
        } else if choice.mode == Mode::None || callable.is_empty() {
            return Ok(Self::default());
        }
        if !template.shows_tools() {
            return Err(Refusal::unsupported("tools", " by this model's chat template"));
        } else if !required && format == CallFormat::Json && !template.asks_for_json_calls() {
            let detail = " for this model unless `tool_choice` requires a call: its own calls are in neither of Qwen's \
                          formats, nor in Harmony";
            return Err(Refusal::unsupported("tools", detail));
        } else if format == CallFormat::Xml && callable.iter().any(|function| !fits_a_tag(&function.name)) {
            return Err(Refusal::invalid("tools", "has a name with `>` or a newline, which this model cannot write"));
        } else if format == CallFormat::Harmony
            && callable.iter().any(|function| function.name.contains(char::is_whitespace))
        {
            return Err(Refusal::invalid("tools", "has a name with white space, which this model cannot write"));
        }
        let calls = if choice.is_parallel { Calls::Many } else { Calls::One };
        Ok(Self { narrowed: callable.len() < count, callable, calls, required })
    }

    pub fn types(&self) -> ToolTypes {
        let mut types = ToolTypes::default();
        self.callable.iter().for_each(|function| types.add(&function.name, &function.parameters));
        types
    }
}

/// Whether a call in XML can name it.
pub fn fits_a_tag(name: &str) -> bool {
    (1..=NAME_BYTES).contains(&name.len()) && !name.contains(['>', '\n'])
}

impl Function {
    /// `tool` is the object that declared it, and `parameters_key` is that object's key for the schema.
    pub fn new(name: String, parameters: Option<Value>, tool: &mut Fields, parameters_key: &str) -> Result<Self> {
        if !(1..=NAME_BYTES).contains(&name.len()) {
            return Err(Refusal::invalid(&tool.name("name"), format!("must be from 1 to {NAME_BYTES} bytes")));
        }
        let param = tool.name(parameters_key);
        let mut parameters = parameters.unwrap_or(json!({"additionalProperties": false}));
        if !parameters.is_object() {
            return Err(Refusal::invalid(&param, "must be a JSON Schema object"));
        } else if parameters["type"].is_null() || parameters["type"] == "" {
            parameters["type"] = "object".into();
        } else if parameters["type"] != "object" {
            return Err(Refusal::invalid(&param, "must describe an object"));
        }
        Ok(Self { name, parameters, param, strict: tool.flag("strict")? })
    }
}
