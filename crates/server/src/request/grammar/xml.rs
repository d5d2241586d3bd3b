//! The grammar of a tool call in XML, where a string stands bare and any other value is JSON.
//!
//! llguidance enforces the JSON. A string's keywords become a regular expression here, and are one terminal together with
//! the closing tag, since the lexer would not give back the start of a tag that it had taken for text.

use serde_json::{Value, json};
use tare_text::SchemaTypes;

use crate::refusal::{Refusal, Result};
use crate::request::tools::{Function, fits_a_tag};
use tare_engine::lark::{json_rule, literal, regex_rule};
use tare_engine::schema::MOST_BYTES;

/// The terminals that every call uses. No line of a value starts with a tag at which a reader could take it to
/// end, except within an example of a call.
pub const SHARED: &str = r#"VALUE_END: "\n</parameter>\n"
LINES: /(?s:.*)/ & ~/(?s:(.*\n)?)(<\/parameter>|<parameter=|<function=)(?s:.*)/
EXAMPLE: (/<function=(?s:.*)/ & ~/(?s:.*)<\/function>(?s:.*)/) "</function>"
PLAIN: ((LINES "\n")? EXAMPLE)* LINES
ANY_VALUE: PLAIN VALUE_END
ANY_PARAMETER: /<parameter=[^>\n]{1,64}>\n/
"#;
const PLAIN: &str = "PLAIN";

/// Keywords that tie parameters to one another, or that a list of parameters cannot express.
#[rustfmt::skip]
const BEYOND_PARAMETERS: [&str; 15] = [
    "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "minProperties", "maxProperties", "patternProperties",
    "propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties",
];
/// The most schemas that one string may be made of, through references and alternatives.
const MOST_SCHEMAS: usize = 256;

const DATE: &str = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29";
const TIME: &str = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
const HOST: &str = r"[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*(\.[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*)*";

/// Each matches only texts of its format, and all the usual ones.
fn of_format(name: &str) -> Option<String> {
    let byte = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
    let hex = "[0-9a-fA-F]";
    let groups = format!("({hex}{{1,4}}(:{hex}{{1,4}}){{0,3}})?");
    let clock = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)";
    let in_uri = format!("([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{hex}{{2}})*");
    Some(match name {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("({DATE})T{TIME}"),
        "duration" => format!("P([0-9]+W|{clock}|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({clock})?)"),
        "email" => format!(r"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{HOST}"),
        "hostname" => HOST.into(),
        "ipv4" => format!(r"{byte}(\.{byte}){{3}}"),
        "ipv6" => format!("{hex}{{1,4}}(:{hex}{{1,4}}){{7}}|{groups}::({hex}{{1,4}}(:{hex}{{1,4}}){{0,2}})?"),
        "uuid" => format!("{hex}{{8}}(-{hex}{{4}}){{3}}-{hex}{{12}}"),
        "uri" => format!("[a-zA-Z][a-zA-Z0-9+.-]*:{in_uri}(#{in_uri})?"),
        _ => return None,
    })
}

/// The rule `name` and those that it uses: a call from its function's name to the end of its last parameter. Parameters come in the schema's
/// order, and one that it does not list only if it lists none.
pub fn call(name: &str, function: &Function, root: &Value) -> Result<String> {
    let mut writer = Writer { grammar: String::new(), root, types: SchemaTypes::new(root), param: &function.param };
    let object = writer.object()?;
    let required: Vec<&str> = object["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let others = &object["additionalProperties"];
    let listed = object["properties"].as_object().into_iter().flatten().map(|(key, schema)| (key.as_str(), schema));
    let unlisted = required.iter().filter(|&&key| object["properties"].get(key).is_none()).map(|&key| (key, others));
    let mut parts = vec![literal(&format!("{}>\n", function.name))];
    for (index, (key, schema)) in listed.chain(unlisted).enumerate() {
        let is_required = required.contains(&key);
        if !fits_a_tag(key) {
            return Err(writer.refusal("a parameter's name is empty, is long, or has `>` or a newline"));
        } else if is_required || *schema != false {
            let value = writer.value(&format!("{name}_{index}"), schema)?;
            let tag = literal(&format!("<parameter={key}>\n"));
            parts.push(format!("({tag} {value}){}", if is_required { "" } else { "?" }));
        }
    }
    if object["properties"].is_null() && required.is_empty() && *others != false {
        parts.push(format!("(ANY_PARAMETER {})*", writer.value(&format!("{name}_any"), others)?));
    }
    writer.add(&format!("{name}: {}\n", parts.join(" ")))?;
    Ok(writer.grammar)
}

struct Writer<'a> {
    grammar: String,
    /// The function's whole schema, which references point into.
    root: &'a Value,
    types: SchemaTypes<'a>,
    param: &'a str,
}

impl<'a> Writer<'a> {
    fn refusal(&self, cause: &str) -> Refusal {
        Refusal::invalid(self.param, format!("cannot be enforced in this model's XML calls: {cause}"))
    }

    /// References can make a grammar far longer than its schema, so it is measured as it grows.
    fn within_limit(&self, more_bytes: usize) -> Result<()> {
        match self.grammar.len() + more_bytes {
            ..=MOST_BYTES => Ok(()),
            _ => Err(self.refusal(&format!("it takes more than the limit of {} bytes", MOST_BYTES))),
        }
    }

    fn add(&mut self, lines: &str) -> Result<()> {
        self.within_limit(lines.len()).map(|()| self.grammar += lines)
    }

    fn referred(&self, schema: &Value) -> Result<Option<&'a Value>> {
        match self.types.referred(schema) {
            None if schema["$ref"].is_string() => Err(self.refusal("a `$ref` does not point into the schema")),
            target => Ok(target),
        }
    }

    /// The schema that lists the parameters.
    fn object(&self) -> Result<&'a Value> {
        let lists = |schema: &Value| !schema["properties"].is_null() || !schema["required"].is_null();
        let object = match self.referred(self.root)? {
            Some(referred) if !lists(self.root) => referred,
            _ => self.root,
        };
        let has = |key: &str| self.root.get(key).or(object.get(key)).is_some();
        match BEYOND_PARAMETERS.into_iter().find(|key| has(key)).or(object.get("$ref").map(|_| "$ref")) {
            Some(key) => Err(self.refusal(&format!("`{key}` is on the object of parameters"))),
            None => Ok(object),
        }
    }

    /// What matches a value and its closing tag. Any rule that this needs is named after `name`.
    fn value(&mut self, name: &str, schema: &'a Value) -> Result<String> {
        let types: Vec<&str> = self.types.of(schema).names().collect();
        let text = self.text(schema, &mut { MOST_SCHEMAS })?;
        let is_free = schema.as_object().is_none_or(|keywords| keywords.keys().all(|key| only_describes(key)));
        if text.as_deref() == Some(PLAIN) && (is_free || types == ["string"]) {
            return Ok("ANY_VALUE".into());
        }
        let mut ways = Vec::new();
        let mut in_json: Vec<&str> = types.iter().copied().filter(|&kind| kind != "string").collect();
        if let Some(mut text) = text {
            // A reader takes what starts so for JSON, which must then be held to the schema.
            for (_, start) in [("object", r"\{"), ("array", r"\[")].iter().filter(|(kind, _)| types.contains(kind)) {
                text = format!(r"{text} & ~/\s*{start}(?s:.*)/");
            }
            let null = if in_json.contains(&"null") { " | \"null\"" } else { "" };
            in_json.retain(|&kind| kind != "null");
            let terminal = name.to_ascii_uppercase();
            self.add(&format!("{terminal}: (({text}){null}) VALUE_END\n"))?;
            ways.push(terminal);
        }
        if !in_json.is_empty() {
            self.add(&format!("{name}: {}\n", json_rule(self.alone(schema, &in_json))))?;
            ways.push(format!("{name} VALUE_END"));
        }
        if ways.is_empty() {
            Err(self.refusal("no value suits a parameter"))
        } else {
            Ok(format!("({})", ways.join(" | ")))
        }
    }

    /// A parameter's schema as one that stands by itself, and that allows only these types.
    fn alone(&self, schema: &Value, types: &[&str]) -> Value {
        let mut alone = json!({"allOf": [schema, {"type": types}]});
        if move_references(&mut alone) {
            let mut root = self.root.clone();
            move_references(&mut root);
            alone["$defs"] = json!({"root": root});
        }
        alone
    }

    /// An expression for the strings that a schema allows, if it allows any.
    fn text(&mut self, schema: &'a Value, left: &mut usize) -> Result<Option<String>> {
        *left =
            left.checked_sub(1).ok_or_else(|| self.refusal("a parameter has too many alternatives, or is its own"))?;
        if *schema == false || !self.types.of(schema).names().any(|kind| kind == "string") {
            return Ok(None);
        } else if let Some(key) = ["not", "if"].into_iter().find(|key| schema.get(key).is_some()) {
            return Err(self.refusal(&format!("`{key}` is on a string")));
        }
        let mut all = self.own_terms(schema)?;
        for part in schema["allOf"].as_array().into_iter().flatten().chain(self.referred(schema)?) {
            let Some(text) = self.text(part, left)? else { return Ok(None) };
            all.push(text);
        }
        for parts in ["anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()) {
            let mut ways = String::new();
            for part in parts {
                let separator = if ways.is_empty() { "" } else { " | " };
                ways.extend(self.text(part, left)?.map(|text| format!("{separator}({text})")));
                self.within_limit(ways.len())?;
            }
            if ways.is_empty() {
                return Ok(None);
            }
            all.push(format!("({ways})"));
        }
        all.retain(|term| term != PLAIN);
        all.push(PLAIN.into());
        self.within_limit(all.iter().map(String::len).sum()).map(|()| Some(all.join(" & ")))
    }

    /// An expression for each keyword on the string itself.
    fn own_terms(&self, schema: &Value) -> Result<Vec<String>> {
        let regex = |pattern: &str| regex_rule(pattern, "dw");
        let mut terms = Vec::new();
        for values in [schema["enum"].as_array().map(Vec::as_slice), schema.get("const").map(std::slice::from_ref)] {
            let texts = values.map(|values| Vec::from_iter(values.iter().filter_map(Value::as_str).map(literal)));
            terms.extend(texts.map(|texts| format!("({})", texts.join(" | "))));
        }
        if let lengths @ ([Some(_), _] | [_, Some(_)]) = ["minLength", "maxLength"].map(|key| schema[key].as_u64()) {
            let most = lengths[1].map_or(String::new(), |most| most.to_string());
            terms.push(format!("/(?s:.{{{},{most}}})/", lengths[0].unwrap_or(0)));
        }
        terms.extend(schema["pattern"].as_str().map(|pattern| regex(&as_whole(pattern))));
        if let Some(name) = schema["format"].as_str() {
            terms.push(regex(&of_format(name).ok_or_else(|| self.refusal("a string has an unknown `format`"))?));
        }
        Ok(terms)
    }
}

fn only_describes(keyword: &str) -> bool {
    matches!(keyword, "title" | "description" | "default" | "examples" | "deprecated" | "$comment")
}

/// Points each reference into `$defs/root`. Returns whether there was any.
fn move_references(schema: &mut Value) -> bool {
    match schema {
        Value::Array(items) => items.iter_mut().map(move_references).filter(|&found| found).count() > 0,
        Value::Object(entries) => {
            let moved = entries.iter_mut().map(|(key, value)| match value {
                Value::String(reference) if key == "$ref" && reference.starts_with('#') => {
                    reference.insert_str(1, "/$defs/root");
                    true
                }
                other => move_references(other),
            });
            moved.filter(|&found| found).count() > 0
        }
        _ => false,
    }
}

/// A schema's pattern may match anywhere, unless it is anchored. This is the same as a match of the whole text.
fn as_whole(pattern: &str) -> String {
    let mut whole = String::new();
    let mut depth = 0usize;
    let mut in_class = false;
    let mut characters = pattern.chars().peekable();
    loop {
        whole += if characters.next_if_eq(&'^').is_some() { "(?:" } else { "(?s:.*)(?:" };
        let mut is_anchored = false;
        let has_more = loop {
            let Some(character) = characters.next() else { break false };
            let is_outermost = depth == 0 && !in_class;
            match character {
                '|' if is_outermost => break true,
                '$' if is_outermost && matches!(characters.peek(), None | Some('|')) => {
                    is_anchored = true;
                    continue;
                }
                '[' | ']' => in_class = character == '[',
                '(' if !in_class => depth += 1,
                ')' if !in_class => depth = depth.saturating_sub(1),
                _ => {}
            }
            whole.push(character);
            whole.extend((character == '\\').then(|| characters.next()).flatten());
        };
        whole += if is_anchored { ")" } else { ")(?s:.*)" };
        if !has_more {
            break;
        }
        whole.push('|');
    }
    whole
}
