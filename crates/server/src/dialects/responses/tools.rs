//! Shows the model each kind of tool as a plain function, and remembers what each function stood for.

use serde_json::{Value, json};

use crate::journal::Journal;
use crate::limits;
use crate::refusal::{Refusal, Result};
use crate::request::fields::Fields;
use crate::request::history::History;
use crate::request::tools::{Mode, ToolChoice};

/// The one parameter of the function that stands for a custom tool.
pub const CUSTOM_INPUT: &str = "input";

/// The tools, in the order in which the model is shown them.
#[derive(Default)]
pub struct Catalog(Vec<Tool>);

pub struct Tool {
    pub namespace: Option<String>,
    pub name: String,
    /// It takes a text, and not JSON.
    pub is_custom: bool,
    /// The name that the model calls it by.
    flat_name: String,
}

impl Catalog {
    pub fn find(&self, flat_name: &str) -> Option<&Tool> {
        self.0.iter().find(|tool| tool.flat_name == flat_name)
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|tool| 2 * (size_of::<Tool>() + tool.flat_name.len())).sum()
    }

    /// Offers the function that stands for a tool of type `kind`. `preface` goes before its description.
    fn add(
        &mut self,
        mut tool: Fields,
        kind: &str,
        namespace: Option<&str>,
        preface: Option<String>,
        history: &mut History,
    ) -> Result<()> {
        let is_custom = kind == "custom";
        if !is_custom && kind != "function" {
            return Err(Refusal::unsupported(&tool.name("type"), ", since the server runs no tools").quoting(kind));
        } else if self.0.len() == limits::TOOLS {
            return Err(Refusal::invalid("tools", format!("has more than the limit of {}", limits::TOOLS)));
        }
        let name: String = tool.need("name")?;
        let flat_name = flatten(namespace, &name);
        if self.find(&flat_name).is_some() {
            return Err(Refusal::invalid(&tool.name("name"), "is that of an earlier tool"));
        }
        let paragraphs = Vec::from_iter(preface.into_iter().chain(tool.take("description")?));
        let description = (!paragraphs.is_empty()).then(|| paragraphs.join("\n\n"));
        let parameters = if is_custom { Some(custom_parameters(&mut tool)?) } else { tool.value("parameters") };
        history.offer(flat_name.clone(), description, parameters, &mut tool, "parameters")?;
        self.0.push(Tool { namespace: namespace.map(String::from), name, is_custom, flat_name });
        Ok(())
    }
}

/// Offers `tools`. `additional` are tools that came among the input's items.
pub fn offer(
    fields: &mut Fields,
    additional: Vec<Fields>,
    history: &mut History,
    journal: &Journal,
) -> Result<Catalog> {
    let mut catalog = Catalog::default();
    for mut tool in fields.objects("tools")?.into_iter().chain(additional) {
        match tool.need::<String>("type")?.as_str() {
            // Codex offers these two unasked, and works without them.
            "tool_search" => journal.once("the tool `tool_search` is left out".into()),
            kind if kind.starts_with("web_search") => journal.once("the tool `web_search` is left out".into()),
            "namespace" => {
                let namespace: String = tool.need("name")?;
                // Said once, with the first of its tools.
                let mut preface = tool.take::<String>("description")?.filter(|text| !text.is_empty());
                for mut inner in tool.objects("tools")? {
                    let kind: String = inner.need("type")?;
                    catalog.add(inner, &kind, Some(&namespace), preface.take(), history)?;
                }
            }
            kind => catalog.add(tool, kind, None, None, history)?,
        }
    }
    Ok(catalog)
}

pub fn choice(fields: &mut Fields) -> Result<ToolChoice> {
    let given = fields.value("tool_choice").unwrap_or("auto".into());
    if !given.is_object() {
        return ToolChoice::new(Mode::parse(given.as_str())?, fields);
    }
    let mut given = Fields::of("tool_choice", given)?;
    match given.need::<String>("type")?.as_str() {
        "function" | "custom" => Ok(ToolChoice::new(Mode::Required, fields)?.only(flat_name(&mut given)?)),
        "allowed_tools" => {
            let names = given.objects("tools")?.iter_mut().map(flat_name).collect::<Result<_>>()?;
            let mode = Mode::parse(given.need::<Value>("mode")?.as_str())?;
            Ok(ToolChoice { names: Some(names), ..ToolChoice::new(mode, fields)? })
        }
        _ => Err(Refusal::invalid(&given.name("type"), "must be function, custom or allowed_tools")),
    }
}

/// The model's name for the tool that an object gives by `name` and `namespace`.
pub fn flat_name(named: &mut Fields) -> Result<String> {
    Ok(flatten(named.take::<String>("namespace")?.as_deref(), &named.need::<String>("name")?))
}

fn flatten(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}.{name}"))
}

/// The model writes the text inside its own form of a call, where a grammar for the bare text cannot be enforced.
fn custom_parameters(tool: &mut Fields) -> Result<Value> {
    let mut input = json!({"type": "string"});
    let mut format = tool.object("format")?;
    match format.take::<String>("type")?.as_deref() {
        None | Some("text") => {}
        Some("grammar") => {
            let syntax: String = format.need("syntax")?;
            let definition: String = format.need("definition")?;
            input["description"] = format!("Text that follows this {syntax} grammar:\n{definition}").into();
        }
        Some(_) => return Err(Refusal::invalid(&format.name("type"), "must be text or grammar")),
    }
    Ok(json!({"type": "object", "properties": {CUSTOM_INPUT: input}, "required": [CUSTOM_INPUT]}))
}
