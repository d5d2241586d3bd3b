//! Reads what a reply's content must be, and writes the grammar that this and the tools hold it to.

use serde_json::{Value, json};
use tare_confine::{Limits, Overrun};
use tare_text::{CALL_CLOSE, CALL_OPEN};

use super::fields::Fields;
use super::lark::{json_rule, literal};
use super::tools::{CallFormat, Function, Tools};
use super::{App, Refusal, Result, closing, harmony_grammar, schema, xml_grammar};
use crate::grammar::TryGrammar;
use crate::job::Failure;
use crate::journal::Journal;
use crate::limits;
use crate::model::Model;

/// What the content must be.
pub struct Answer {
    /// The field that says so.
    param: String,
    /// In llguidance's dialect of Lark.
    rule: String,
    properties: usize,
}

impl Answer {
    fn json(param: String, schema: Value) -> Result<Self> {
        // vLLM takes a schema as text too.
        let text = schema.as_str().filter(|text| text.len() <= limits::SCHEMA_BYTES);
        let schema = text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or(schema);
        let schema = if schema == true { json!({}) } else { schema };
        schema::check_depth(&param, &schema)?;
        Ok(Self { param, properties: schema::properties(&schema), rule: json_rule(schema) })
    }
}

/// From OpenAI's `response_format`, or any other server's field for the same.
pub fn answer(fields: &mut Fields, journal: &Journal) -> Result<Option<Answer>> {
    let mut asked = Vec::from_iter(response_format(fields, journal)?);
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
            let rule = format!("/{}/", llguidance::regex_to_lark(&pattern, ""));
            asked.push(Answer { param: fields.name(&regex), rule, properties: 0 });
        }
        if let Some(texts) = fields.take::<Vec<String>>(&choice)?.filter(|texts| !texts.is_empty()) {
            let rule = texts.iter().map(|text| literal(text)).collect::<Vec<_>>().join(" | ");
            asked.push(Answer { param: fields.name(&choice), rule: format!("CHOICE\nCHOICE: {rule}"), properties: 0 });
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

fn response_format(fields: &mut Fields, journal: &Journal) -> Result<Option<Answer>> {
    let mut format = fields.object("response_format")?;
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
            Some(Answer::json("response_format".into(), any_object())?)
        }
        ("json_object" | "json_schema", None) => return Err(Refusal::invalid(&wrapper.name("schema"), "is required")),
        _ => return Err(Refusal::invalid(&format.name("type"), "must be text, json_object or json_schema")),
    };
    wrapper.finish(journal);
    format.finish(journal);
    Ok(answer)
}

fn any_object() -> Value {
    json!({"type": "object"})
}

/// Why a grammar cannot be used.
enum Unfit {
    /// A looser one may do.
    Form(Refusal),
    Cost(Refusal),
}

impl From<Unfit> for Refusal {
    fn from((Unfit::Form(refusal) | Unfit::Cost(refusal)): Unfit) -> Self {
        refusal
    }
}

fn check_size(grammar_bytes: usize, properties: usize, param: &str) -> Result<(), Unfit> {
    check_limit(grammar_bytes, limits::SCHEMA_BYTES, "bytes", param)?;
    check_limit(properties, limits::PROPERTIES, "properties", param)
}

fn check_limit(size: usize, most: usize, unit: &str, param: &str) -> Result<(), Unfit> {
    if size > most {
        let cause = format!("has {size} {unit} to enforce, and the limit is {most}");
        return Err(Unfit::Form(Refusal::invalid(param, cause)));
    }
    Ok(())
}

fn tried(app: &App, grammar: String, param: &str) -> Result<String, Unfit> {
    let trial = TryGrammar(grammar);
    let refusal = |failure| Refusal::from(failure).about(param);
    match app.helper.run(&trial, Limits { heap_bytes: limits::COMPILE_BYTES, time: limits::COMPILE_TIME }) {
        Ok(Ok(())) => Ok(trial.0),
        Ok(Err(failure @ Failure::Costly(_))) => Err(Unfit::Cost(refusal(failure))),
        Ok(Err(failure)) => Err(Unfit::Form(refusal(failure))),
        Err(fault @ Overrun::Process(_)) => Err(Unfit::Cost(Refusal::internal(format!("the schema {fault}")))),
        Err(overrun) => Err(Unfit::Cost(refusal(Failure::Costly(format!("it {overrun}"))))),
    }
}

/// A grammar that is known to compile within the limits, or `None` where the reply is free.
pub fn grammar(app: &App, model: &Model, tools: &Tools, answer: Option<Answer>) -> Result<Option<String>> {
    let grammar = write(app, tools, answer, CallFormat::of(&model.tokenizer))?;
    // The vocabulary's tries are built now, so that no running reply waits for them.
    grammar.as_ref().map(|_| model.grammars()).transpose()?;
    Ok(grammar)
}

fn write(app: &App, tools: &Tools, answer: Option<Answer>, format: CallFormat) -> Result<Option<String>> {
    if let Some(Answer { param, rule, properties }) = &answer {
        // The top-level field is the one that a client can act on.
        let field = param.split('.').next().unwrap_or(param);
        let alone = if format == CallFormat::Harmony {
            harmony_grammar::start(Some(rule), false)
        } else {
            format!("start: answer\nanswer: {rule}\n")
        };
        check_size(alone.len(), *properties, field)?;
        let alone = tried(app, alone, field)?;
        if tools.callable.is_empty() {
            return Ok(Some(alone));
        }
    }
    let is_narrow = tools.narrowed || tools.callable.iter().any(|function| function.strict);
    if !tools.required && !is_narrow && answer.is_none() {
        return Ok(None);
    }
    let rule = answer.as_ref().map(|answer| answer.rule.as_str());
    let (start, close) = match format {
        CallFormat::Harmony if tools.required => (harmony_grammar::start(None, true), String::new()),
        CallFormat::Harmony => (harmony_grammar::start(rule.or(Some("/(?s:.*)/")), true), String::new()),
        CallFormat::Json | CallFormat::Xml => start_with_tags(tools, format, rule),
    };
    let with_calls = |every_schema: bool| {
        let names: Vec<_> = (0..tools.callable.len()).map(|index| format!("call_{index}")).collect();
        let mut grammar = format!("{start}call: ({}) {close}\n", names.join(" | "));
        grammar += if format == CallFormat::Xml { xml_grammar::SHARED } else { "" };
        let mut all_properties = answer.as_ref().map_or(0, |answer| answer.properties);
        for (name, function) in names.iter().zip(&tools.callable) {
            let mut schema = if every_schema || function.strict { function.parameters.clone() } else { any_object() };
            schema::check_depth(&function.param, &schema).map_err(Unfit::Form)?;
            closing::close(&mut schema);
            let properties = schema::properties(&schema);
            check_size(0, properties, "tools")?;
            let rules = match format {
                CallFormat::Harmony => harmony_grammar::call(name, function, schema),
                CallFormat::Xml => xml_grammar::call(name, function, &schema).map_err(Unfit::Form)?,
                CallFormat::Json => json_call(name, function, schema),
            };
            check_size(rules.len(), properties, "tools")?;
            grammar += &rules;
            all_properties += properties;
            if every_schema {
                // The looser grammar will do, and compiles sooner.
                check_size(grammar.len(), all_properties, "tools")?;
            }
            check_limit(grammar.len(), limits::ALL_CALLS_BYTES, "bytes", "tools")?;
        }
        tried(app, grammar, "tools")
    };
    // A tool that is not strict may use keywords that cannot be enforced. Its arguments are then any object.
    match with_calls(true) {
        Err(Unfit::Form(_)) => Ok(Some(with_calls(false)?)),
        outcome => Ok(Some(outcome?)),
    }
}

/// The first rules for a model whose calls are between tags in its content, and what closes a call.
fn start_with_tags(tools: &Tools, format: CallFormat, answer: Option<&str>) -> (String, String) {
    // What starts a call after the opening tag, and what follows its arguments.
    let (lead, ending) = if format == CallFormat::Xml { ("\n<function=", "</function>") } else { ("", "}") };
    let open = literal(&format!("{CALL_OPEN}{lead}"));
    let calls = format!("{open} call ({} call)*", literal(&format!("\n{CALL_OPEN}{lead}")));
    let start = match answer {
        _ if tools.required => format!("start: {calls}\n"),
        Some(rule) => format!("start: answer | {calls}\nanswer: {rule}\n"),
        None => {
            // A call in XML counts even without its opening tag.
            let trigger = if format == CallFormat::Xml { literal(lead.trim_start()) } else { open };
            format!("start: (opening call)* TEXT\nopening[lazy]: TEXT {trigger}\nTEXT: /(?s:.*)/\n")
        }
    };
    (start, literal(&format!("{ending}\n{CALL_CLOSE}")))
}

/// The rule `name`: a call from after its opening tag to the end of its arguments.
fn json_call(name: &str, function: &Function, schema: Value) -> String {
    let head = literal(&format!("\n{{\"name\": {}, \"arguments\": ", literal(&function.name)));
    format!("{name}: {head} {name}_arguments\n{name}_arguments: {}\n", json_rule(schema))
}
