//! The types that tools' schemas allow their parameters. A call in XML writes a string bare, so only these tell `7` from `"7"`.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

/// How far references and alternatives are followed. Beyond, anything goes.
const MOST_LEVELS: usize = 64;
/// The most schemas in which a function's parameters are looked for.
const MOST_SCHEMAS: usize = 256;
const NAMES: [&str; 7] = ["null", "boolean", "integer", "number", "array", "object", "string"];

/// A set of JSON Schema's types.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JsonTypes(u8);

impl JsonTypes {
    pub(super) const ANY: Self = Self((1 << NAMES.len()) - 1);

    /// With the spellings that tools' authors use for the same. An unknown name allows anything.
    fn named(name: &str) -> Self {
        let name = name.to_ascii_lowercase();
        let name = match name.as_str() {
            "str" | "text" => "string",
            "bool" => "boolean",
            "int" => "integer",
            "float" | "double" => "number",
            "list" => "array",
            "dict" => "object",
            name => name,
        };
        let own = NAMES.iter().position(|known| *known == name).map_or(Self::ANY, |place| Self(1 << place));
        if name == "number" { own.or(Self::named("integer")) } else { own }
    }

    fn name_of(value: &Value) -> &'static str {
        match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => "integer",
            Value::Number(_) => "number",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
            Value::String(_) => "string",
        }
    }

    fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    fn any_of(each: impl Iterator<Item = Self>) -> Self {
        each.fold(Self(0), Self::or)
    }

    pub fn names(self) -> impl Iterator<Item = &'static str> {
        NAMES.into_iter().enumerate().filter(move |(place, _)| self.0 & 1 << place != 0).map(|(_, name)| name)
    }

    pub(super) fn is_only_string(self) -> bool {
        self == Self::named("string")
    }

    pub(super) fn allows(self, name: &str) -> bool {
        self.names().any(|allowed| allowed == name)
    }

    /// The JSON for a value's text: what that spells if its type is allowed, and otherwise a string. Where no string is allowed,
    /// the text may be in quotes, or be an object or an array that `mend` can make sound.
    pub(super) fn to_json(self, text: &str, mend: fn(&str) -> Option<String>) -> String {
        let is_allowed = |json: &str| {
            serde_json::from_str(json)
                .is_ok_and(|value: Value| !value.is_string() && self.allows(Self::name_of(&value)))
        };
        let spelled = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" if self != Self::ANY => "null",
            spelled => spelled,
        };
        // The text is kept and not written again, so that a long number loses no digit.
        if is_allowed(spelled) {
            return spelled.into();
        }
        if !self.allows("string") {
            let readings = [mend(spelled), serde_json::from_str(spelled).ok()];
            let word = spelled.chars().all(char::is_alphabetic).then(|| spelled.to_ascii_lowercase());
            if let Some(json) = readings.into_iter().chain([word]).flatten().find(|json| is_allowed(json)) {
                return json;
            }
        }
        Value::from(text).to_string()
    }
}

/// Works out the types that the parts of one schema allow, each only once however often it is referred to.
#[doc(hidden)]
pub struct SchemaTypes<'a> {
    root: &'a Value,
    known: HashMap<*const Value, JsonTypes>,
}

impl<'a> SchemaTypes<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { root, known: HashMap::new() }
    }

    pub fn of(&mut self, schema: &'a Value) -> JsonTypes {
        self.within(schema, MOST_LEVELS)
    }

    /// What a schema's `$ref` points to, if it has one that points into the root.
    pub fn referred(&self, schema: &Value) -> Option<&'a Value> {
        self.root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
    }

    fn within(&mut self, schema: &'a Value, levels: usize) -> JsonTypes {
        if let Some(&known) = self.known.get(&std::ptr::from_ref(schema)) {
            return known;
        }
        let Some(levels) = levels.checked_sub(1) else { return JsonTypes::ANY };
        // For a schema that refers to itself.
        self.known.insert(schema, JsonTypes::ANY);
        let listed = |key: &str| schema[key].as_array().map(|items| items.iter());
        let of_value = |value| JsonTypes::named(JsonTypes::name_of(value));
        let mut limits = vec![
            schema["type"].as_str().map(JsonTypes::named),
            listed("type").map(|names| JsonTypes::any_of(names.filter_map(Value::as_str).map(JsonTypes::named))),
            listed("enum").map(|values| JsonTypes::any_of(values.map(of_value))),
            schema.get("const").map(of_value),
        ];
        for key in ["anyOf", "oneOf"] {
            limits.push(listed(key).map(|each| JsonTypes::any_of(each.map(|part| self.within(part, levels)))));
        }
        let also = listed("allOf").into_iter().flatten().chain(self.referred(schema));
        limits.extend(also.map(|part| Some(self.within(part, levels))));
        let mut allowed = JsonTypes(limits.into_iter().flatten().fold(JsonTypes::ANY.0, |all, limit| all & limit.0));
        // OpenAPI's way to allow null.
        if schema["nullable"] == true {
            allowed = allowed.or(JsonTypes::named("null"));
        }
        self.known.insert(schema, allowed);
        allowed
    }
}

/// What a [`crate::CallStream`] needs to know of a request's tools.
#[derive(Debug, Default)]
pub struct ToolTypes(HashMap<String, Function>);

#[derive(Debug)]
struct Function {
    parameters: HashMap<String, JsonTypes>,
    /// Of a parameter that the schema does not list.
    others: JsonTypes,
}

impl ToolTypes {
    /// Adds a function, whose `parameters` are the JSON Schema of an object.
    pub fn add(&mut self, name: &str, parameters: &Value) {
        let mut types = SchemaTypes::new(parameters);
        let mut function =
            Function { parameters: HashMap::new(), others: types.of(&parameters["additionalProperties"]) };
        // Its properties may be spread over references and alternatives.
        let mut objects = vec![parameters];
        let mut read = 0;
        while let Some(&object) = objects.get(read) {
            read += 1;
            let parts = ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|key| object[key].as_array()).flatten();
            for part in parts.chain(types.referred(object)).take(MOST_SCHEMAS) {
                if objects.len() < MOST_SCHEMAS && !objects.iter().any(|&known| std::ptr::eq(known, part)) {
                    objects.push(part);
                }
            }
            for (key, schema) in object["properties"].as_object().into_iter().flatten() {
                let own = types.of(schema);
                function.parameters.entry(key.clone()).and_modify(|known| *known = known.or(own)).or_insert(own);
            }
        }
        self.0.insert(name.into(), function);
    }

    /// An upper estimate of the memory that it holds.
    pub fn bytes(&self) -> usize {
        let entry = |name: &String| name.len() + 3 * size_of::<(String, Function)>();
        self.0.iter().map(|(name, function)| entry(name) + function.parameters.keys().map(entry).sum::<usize>()).sum()
    }

    pub(super) fn has(&self, function: &str) -> bool {
        self.0.contains_key(function)
    }
}

/// What is known of the function that one call names, which may be nothing.
#[derive(Clone)]
pub(super) struct Signature {
    tools: Arc<ToolTypes>,
    function: String,
}

impl Signature {
    pub fn new(tools: &Arc<ToolTypes>, function: &str) -> Self {
        Self { tools: tools.clone(), function: function.into() }
    }

    fn function(&self) -> Option<&Function> {
        self.tools.0.get(&self.function)
    }

    pub fn lists(&self, key: &str) -> bool {
        self.function().is_some_and(|function| function.parameters.contains_key(key))
    }

    pub fn types_of(&self, key: &str) -> JsonTypes {
        self.function().map_or(JsonTypes::ANY, |it| it.parameters.get(key).copied().unwrap_or(it.others))
    }

    pub fn only_parameter(&self) -> Option<&str> {
        let parameters = &self.function()?.parameters;
        if parameters.len() == 1 { parameters.keys().next().map(String::as_str) } else { None }
    }
}
