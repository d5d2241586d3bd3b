//! Writes the grammar that a request's answer and tools hold its reply to.

mod harmony;
mod strict_schema;
mod xml;

use serde_json::Value;
use tare_confine::GrammarFailure;
use tare_engine::lark::{answer_alone, harmony_start, json_rule, literal};
use tare_engine::{Grammar, GrammarError, schema};
use tare_text::{CALL_CLOSE, CALL_OPEN};

use crate::app::App;
use crate::job::Failure;
use crate::limits;
use crate::model::ServedModel;
use crate::refusal::{Refusal, Result};
use crate::request::answer::{Answer, any_object};
use crate::request::tools::{CallFormat, Function, Tools};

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

impl Unfit {
    fn of(param: &str, error: GrammarError) -> Self {
        let is_costly = matches!(error, GrammarError::Costly(_));
        let refusal = Refusal::of_grammar(param, error);
        if is_costly { Self::Cost(refusal) } else { Self::Form(refusal) }
    }
}

fn check_size(grammar_bytes: usize, properties: usize, param: &str) -> Result<(), Unfit> {
    schema::check_size(grammar_bytes, properties).map_err(|error| Unfit::of(param, error))
}

fn tried(app: &App, grammar: String, param: &str) -> Result<String, Unfit> {
    match app.helper.try_grammar(&grammar) {
        Ok(()) => Ok(grammar),
        Err(GrammarFailure::Refused(error)) => Err(Unfit::of(param, error)),
        Err(failure) => Err(Unfit::Cost(Refusal::internal(failure))),
    }
}

/// A grammar that is known to compile within the limits, or `None` where the reply is free.
pub fn of(app: &App, model: &ServedModel, tools: &Tools, answer: Option<Answer>) -> Result<Option<Grammar>> {
    let Some(lark) = write(app, tools, answer, CallFormat::of(&model.tokenizer))? else { return Ok(None) };
    // The vocabulary's tries are built now, so that no running reply waits for them.
    Ok(Some(model.grammars().map_err(Failure::Grammar)?.lark(&lark)))
}

fn write(app: &App, tools: &Tools, answer: Option<Answer>, format: CallFormat) -> Result<Option<String>> {
    if let Some(Answer { field, rule, properties, .. }) = &answer {
        let alone = answer_alone(rule, format == CallFormat::Harmony);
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
        CallFormat::Harmony if tools.required => (harmony_start(None, true), String::new()),
        CallFormat::Harmony => (harmony_start(rule.or(Some("/(?s:.*)/")), true), String::new()),
        CallFormat::Json | CallFormat::Xml => start_with_tags(tools, format, rule),
    };
    let with_calls = |every_schema: bool| {
        let names: Vec<_> = (0..tools.callable.len()).map(|index| format!("call_{index}")).collect();
        let mut grammar = format!("{start}call: ({}) {close}\n", names.join(" | "));
        grammar += if format == CallFormat::Xml { xml::SHARED } else { "" };
        let mut all_properties = answer.as_ref().map_or(0, |answer| answer.properties);
        for (name, function) in names.iter().zip(&tools.callable) {
            let mut schema = if every_schema || function.strict { function.parameters.clone() } else { any_object() };
            schema::check_depth(&schema).map_err(|error| Unfit::of(&function.param, error))?;
            strict_schema::close(&mut schema);
            let properties = schema::properties(&schema);
            check_size(0, properties, "tools")?;
            let rules = match format {
                CallFormat::Harmony => harmony::call(name, function, schema),
                CallFormat::Xml => xml::call(name, function, &schema).map_err(Unfit::Form)?,
                CallFormat::Json => json_call(name, function, schema),
            };
            check_size(rules.len(), properties, "tools")?;
            grammar += &rules;
            all_properties += properties;
            if every_schema {
                // The looser grammar will do, and compiles sooner.
                check_size(grammar.len(), all_properties, "tools")?;
            }
            schema::check_limit(grammar.len(), limits::ALL_CALLS_BYTES, "bytes")
                .map_err(|error| Unfit::of("tools", error))?;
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
