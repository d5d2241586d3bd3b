//! Shows the model each kind of tool as a plain function, and remembers what each function stood for.

use serde_json::{Value, json};

use crate::api::fields::Fields;
use crate::api::history::{self, object};
use crate::api::{Refusal, Result};
use crate::journal::Journal;
use crate::limits;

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
    /// Its place in the request, such as `tools[2].tools[0].`.
    prefix: String,
}

impl Catalog {
    pub fn find(&self, flat_name: &str) -> Option<&Tool> {
        self.0.iter().find(|tool| tool.flat_name == flat_name)
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|tool| 2 * (size_of::<Tool>() + tool.flat_name.len() + tool.prefix.len())).sum()
    }

    /// The request's name for what the chat reader calls `tools[INDEX].function.KEY`.
    pub fn own_name(&self, param: &str) -> Option<String> {
        let (index, key) = param.strip_prefix("tools[")?.split_once("].function.")?;
        Some(format!("{}{key}", self.0.get(index.parse::<usize>().ok()?)?.prefix))
    }

    /// The function that stands for a tool of type `kind`. `preface` goes before its description.
    fn add(&mut self, mut tool: Fields, kind: &str, namespace: Option<&str>, preface: Option<String>) -> Result<Value> {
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
        let function = history::function(flat_name.clone(), description, parameters, tool.flag("strict")?);
        self.0.push(Tool { namespace: namespace.map(String::from), name, is_custom, flat_name, prefix: tool.name("") });
        Ok(function)
    }
}

/// Rewrites `tools` and `tool_choice`. `additional` are tools that came among the input's items.
pub fn translate(fields: &mut Fields, additional: Vec<Fields>, journal: &Journal) -> Result<Catalog> {
    let mut catalog = Catalog::default();
    let mut functions = Vec::new();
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
                    functions.push(catalog.add(inner, &kind, Some(&namespace), preface.take())?);
                }
            }
            kind => functions.push(catalog.add(tool, kind, None, None)?),
        }
    }
    fields.set("tools", functions.into());
    if fields.left().get("tool_choice").is_some_and(Value::is_object) {
        let choice = choice(fields.object("tool_choice")?)?;
        fields.set("tool_choice", choice);
    }
    Ok(catalog)
}

fn choice(mut choice: Fields) -> Result<Value> {
    let function = |mut named: Fields| Ok(json!({"type": "function", "name": flat_name(&mut named)?}));
    match choice.need::<String>("type")?.as_str() {
        "function" | "custom" => function(choice),
        "allowed_tools" => {
            let tools = choice.objects("tools")?.into_iter().map(function).collect::<Result<Value>>()?;
            let allowed = object([("mode", choice.need("mode")?), ("tools", tools)]);
            Ok(object([("type", "allowed_tools".into()), ("allowed_tools", allowed)]))
        }
        _ => Err(Refusal::invalid(&choice.name("type"), "must be function, custom or allowed_tools")),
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
