//! Reads `tools`, `tool_choice` and `parallel_tool_calls`.

use serde_json::{Value, json};
use tare_text::{ChatTemplate, Tokenizer, ToolTypes};

use super::fields::Fields;
use super::{Refusal, Result};
use crate::job::Calls;
use crate::limits;

const NAME_BYTES: usize = 128;

#[derive(Default)]
pub struct Tools {
    /// For the template, as the client wrote them.
    pub shown: Vec<Value>,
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

impl Tools {
    pub fn read(shown: Vec<Value>, fields: &mut Fields, template: &ChatTemplate, format: CallFormat) -> Result<Self> {
        if shown.len() > limits::TOOLS {
            return Err(Refusal::invalid("tools", format!("has {}, and the limit is {}", shown.len(), limits::TOOLS)));
        }
        let mut callable = shown.iter().enumerate().map(Function::read).collect::<Result<Vec<_>>>()?;
        let mut parallel = fields.take("parallel_tool_calls")?.unwrap_or(true);
        let choice = fields.value("tool_choice").unwrap_or("auto".into());
        let (mode, chosen) = match (&choice["type"], &choice["allowed_tools"]) {
            (kind, _) if kind == "function" => {
                parallel = false;
                (Some("required"), Some(std::slice::from_ref(&choice)))
            }
            (kind, allowed) if kind == "allowed_tools" => {
                (allowed["mode"].as_str(), Some(allowed["tools"].as_array().map_or(&[][..], Vec::as_slice)))
            }
            (kind, _) => (choice.as_str().or(kind.as_str()), None),
        };
        if let Some(chosen) = chosen {
            let names: Vec<&Value> = chosen.iter().map(|tool| &tool.get("function").unwrap_or(tool)["name"]).collect();
            if let Some(name) = names.iter().find(|name| !callable.iter().any(|function| ***name == function.name)) {
                return Err(Refusal::invalid("tool_choice", "names a function that is not in `tools`").quoting(name));
            }
            callable.retain(|function| names.iter().any(|name| **name == function.name));
        }
        let required = match mode.map(|mode| if mode == "any" { "required" } else { mode }) {
            Some("none") => return Ok(Self::default()),
            Some("auto") if callable.is_empty() => return Ok(Self::default()),
            Some("required") if callable.is_empty() => return Err(Refusal::invalid("tool_choice", "needs `tools`")),
            Some(mode @ ("auto" | "required")) => mode == "required",
            _ => {
                return Err(Refusal::invalid(
                    "tool_choice",
                    "must be none, auto, required, a function or allowed_tools",
                ));
            }
        };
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
        let calls = if parallel { Calls::Many } else { Calls::One };
        Ok(Self { narrowed: callable.len() < shown.len(), shown, callable, calls, required })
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
    fn read((index, tool): (usize, &Value)) -> Result<Self> {
        let mut tool = Fields::of(&format!("tools[{index}]"), tool.clone())?;
        tool.only("type", &[json!("function")])?;
        // Other keys reach the model through the template.
        let mut function = tool.object("function")?;
        let name: String = function.need("name")?;
        if !(1..=NAME_BYTES).contains(&name.len()) {
            return Err(Refusal::invalid(&function.name("name"), format!("must be from 1 to {NAME_BYTES} bytes")));
        }
        let mut parameters = function.value("parameters").unwrap_or(json!({"additionalProperties": false}));
        if !parameters.is_object() {
            return Err(Refusal::invalid(&function.name("parameters"), "must be a JSON Schema object"));
        } else if parameters["type"].is_null() || parameters["type"] == "" {
            parameters["type"] = "object".into();
        } else if parameters["type"] != "object" {
            return Err(Refusal::invalid(&function.name("parameters"), "must describe an object"));
        }
        Ok(Self { name, parameters, param: function.name("parameters"), strict: function.flag("strict")? })
    }
}
