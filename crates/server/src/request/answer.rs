//! Reads what a reply's content must be.

use serde_json::{Value, json};
use tare_engine::lark::{json_rule, literal, regex_rule};
use tare_engine::schema;

use crate::journal::Journal;
use crate::refusal::{Refusal, Result};
use crate::request::fields::Fields;

/// What the content must be.
pub struct Answer {
    /// The field that says so, and the outermost one of its own, which a client can act on.
    param: String,
    pub field: String,
    /// In llguidance's dialect of Lark.
    pub rule: String,
    pub properties: usize,
}

impl Answer {
    fn new(param: String, rule: String, properties: usize) -> Self {
        let field = param.split('.').next().unwrap_or(&param).into();
        Self { param, field, rule, properties }
    }

    fn json(param: String, schema: Value) -> Result<Self> {
        // vLLM takes a schema as text too.
        let text = schema.as_str().filter(|text| text.len() <= schema::MOST_BYTES);
        let schema = text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or(schema);
        let schema = if schema == true { json!({}) } else { schema };
        schema::check_depth(&schema).map_err(|error| Refusal::of_grammar(&param, error))?;
        let properties = schema::properties(&schema);
        Ok(Self::new(param, json_rule(schema), properties))
    }
}

/// From an object in the form of OpenAI's `response_format`, or any other server's field for the same. `own_format` is an
/// API's own such object.
pub fn read(fields: &mut Fields, own_format: Option<Fields>, journal: &Journal) -> Result<Option<Answer>> {
    let usual_format = fields.object("response_format")?;
    let mut asked = Vec::from_iter(response_format(own_format.unwrap_or(usual_format), journal)?);
    let mut nested = fields.object("structured_outputs")?;
    for key in ["grammar", "structural_tag"] {
        nested.only(key, &[json!("")])?;
    }
    if nested.flag("json_object")? {
        asked.push(Answer::json(nested.name("json_object"), any_object())?);
    }
    for key in ["json_schema", "format"] {
        match fields.value(key) {
            None => {}
            Some(word) if word == "" => {}
            Some(word) if word == "json" || word == json!({}) => asked.push(Answer::json(key.into(), any_object())?),
            Some(schema) => asked.push(Answer::json(key.into(), schema)?),
        }
    }
    for (fields, prefix) in [(&mut nested, ""), (fields, "guided_")] {
        let [json, regex, choice] = ["json", "regex", "choice"].map(|kind| format!("{prefix}{kind}"));
        if let Some(schema) = fields.value(&json) {
            asked.push(Answer::json(fields.name(&json), schema)?);
        }
        if let Some(pattern) = fields.take::<String>(&regex)? {
            asked.push(Answer::new(fields.name(&regex), regex_rule(&pattern, ""), 0));
        }
        if let Some(texts) = fields.take::<Vec<String>>(&choice)?.filter(|texts| !texts.is_empty()) {
            let rule = texts.iter().map(|text| literal(text)).collect::<Vec<_>>().join(" | ");
            asked.push(Answer::new(fields.name(&choice), format!("CHOICE\nCHOICE: {rule}"), 0));
        }
    }
    nested.finish(journal);
    // A client that serves several kinds of server may send the same schema twice, or `json_object` beside it.
    let is_loose = |answer: &Answer| answer.rule == json_rule(any_object());
    asked.sort_by_key(is_loose);
    match asked.iter().find(|other| other.rule != asked[0].rule && !is_loose(other)) {
        Some(other) => Err(Refusal::invalid(&other.param, format!("disagrees with `{}`", asked[0].param))),
        None => Ok(asked.into_iter().next()),
    }
}

fn response_format(mut format: Fields, journal: &Journal) -> Result<Option<Answer>> {
    let field = format.own_name().to_owned();
    let kind = format.take::<String>("type")?.unwrap_or_default().trim().to_ascii_lowercase();
    let mut wrapper = format.object("json_schema")?;
    // A schema is enforced whether or not it is strict.
    for label in ["strict", "name", "description"] {
        wrapper.value(label);
        format.value(label);
    }
    let wrapped = wrapper.value("schema").map(|schema| (wrapper.name("schema"), schema));
    let given = wrapped.or(format.value("schema").map(|schema| (format.name("schema"), schema)));
    let answer = match (kind.as_str(), given) {
        ("" | "text", None) | ("text", _) => None,
        ("" | "json_object" | "json_schema", Some((param, schema))) => Some(Answer::json(param, schema)?),
        ("json_object" | "json_schema", None) if wrapper.left().is_empty() => {
            Some(Answer::json(field.clone(), any_object())?)
        }
        ("json_object" | "json_schema", None) => return Err(Refusal::invalid(&wrapper.name("schema"), "is required")),
        _ => return Err(Refusal::invalid(&format.name("type"), "must be text, json_object or json_schema")),
    };
    wrapper.finish(journal);
    format.finish(journal);
    Ok(answer.map(|answer| Answer { field, ..answer }))
}

pub fn any_object() -> Value {
    json!({"type": "object"})
}
