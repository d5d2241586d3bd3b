//! Harmony, gpt-oss's chat format. A reply is several messages, each `<|start|>assistant HEADER<|message|>TEXT<|end|>`.
//! The header names a channel, and for a call a function. The last message ends with an end token.

use serde_json::Value;

use crate::calls::Piece;

pub const START: &str = "<|start|>";
pub const CHANNEL: &str = "<|channel|>";
pub const CONSTRAIN: &str = "<|constrain|>";
pub const MESSAGE: &str = "<|message|>";
pub const END: &str = "<|end|>";
/// The special tokens that give a reply its form. Ordinary tokens that spell one are text.
pub const MARKERS: [&str; 5] = [START, CHANNEL, CONSTRAIN, MESSAGE, END];
/// End an answer, and a call.
pub(crate) const ENDS: [&str; 2] = ["<|return|>", "<|call|>"];

/// The channel of thinking.
pub const ANALYSIS: &str = "analysis";
/// Comes before the name in a call's header.
pub const TO_FUNCTION: &str = "to=functions.";
/// Anything longer is not a header, but an answer that lacks one.
const MOST_HEADER_BYTES: usize = 512;

/// What the next text belongs to.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Part {
    Header,
    Reasoning,
    Content,
    Arguments,
}

/// Sorts a reply's text by its markers.
pub(crate) struct Messages {
    pub part: Part,
    /// With a space for each marker.
    header: String,
    has_markers: bool,
    has_arguments: bool,
    /// The parts that an earlier message has written to.
    written: Vec<Part>,
    /// Goes before the message's first text.
    gap: &'static str,
    /// Those not yet taken. `None` where no tools were offered, so that a call is text in its channel.
    pub calls: Option<Vec<Piece>>,
}

impl Messages {
    pub fn new(part: Part, finds_calls: bool) -> Self {
        Self {
            part,
            header: String::new(),
            has_markers: false,
            has_arguments: false,
            written: Vec::new(),
            gap: "",
            calls: finds_calls.then(Vec::new),
        }
    }

    /// Returns the reasoning and the content in `text`. `ended` says that no more will come.
    pub fn push_text(&mut self, text: &str, ended: bool) -> (String, String) {
        let mut text = text.to_owned();
        if self.part == Part::Header {
            self.header += &text;
            let is_cut_short = self.has_markers || self.header.starts_with(" to=");
            if self.header.len() <= MOST_HEADER_BYTES && (!ended || is_cut_short) {
                return Default::default();
            }
            (self.part, text) = (Part::Content, std::mem::take(&mut self.header));
        }
        if !text.is_empty() && self.part != Part::Arguments {
            text.insert_str(0, std::mem::take(&mut self.gap));
            if !self.written.contains(&self.part) {
                self.written.push(self.part);
            }
        }
        match (self.part, &mut self.calls) {
            (Part::Arguments, Some(calls)) => {
                self.has_arguments |= !text.trim().is_empty();
                calls.push(Piece::Arguments(text));
                if ended {
                    self.close();
                }
                Default::default()
            }
            (Part::Reasoning, _) => (text, String::new()),
            _ => (String::new(), text),
        }
    }

    pub fn push_marker(&mut self, marker: &str) {
        self.has_markers = true;
        match (self.part, marker) {
            (Part::Header, MESSAGE) => self.open(),
            (Part::Header, CHANNEL | CONSTRAIN) => self.header.push(' '),
            (_, MESSAGE | CONSTRAIN) => {}
            // A model may leave out `<|end|>`, or that and `<|start|>assistant`.
            _ => self.close(),
        }
    }

    fn open(&mut self) {
        let mut words = self.header.split_whitespace();
        let function = words.clone().find_map(|word| word.strip_prefix(TO_FUNCTION)).filter(|name| !name.is_empty());
        self.part = match (function, &mut self.calls) {
            (Some(name), Some(calls)) => {
                calls.push(Piece::Call(name.into()));
                Part::Arguments
            }
            _ if words.any(|word| word == ANALYSIS) => Part::Reasoning,
            _ => Part::Content,
        };
        self.gap = if self.written.contains(&self.part) { "\n\n" } else { "" };
        self.has_arguments = false;
    }

    fn close(&mut self) {
        if let (Part::Arguments, false, Some(calls)) = (self.part, self.has_arguments, &mut self.calls) {
            calls.push(Piece::Arguments("{}".into()));
        }
        self.part = Part::Header;
        self.header.clear();
    }
}

/// gpt-oss's template adds a tool's description, and the default of a choice, to a string. It fails on any that is not one.
pub(crate) fn fit_tool(tool: &mut Value) {
    let Some(Value::Object(function)) = tool.get_mut("function") else { return };
    if !function.get("description").is_some_and(Value::is_string) {
        function.insert("description".into(), "".into());
    }
    let properties = function.get_mut("parameters").and_then(|schema| schema.get_mut("properties")?.as_object_mut());
    for property in properties.into_iter().flat_map(|properties| properties.values_mut()) {
        let is_choice = ["enum", "oneOf"].iter().any(|key| property.get(key).is_some());
        if let Some(default) = property.get_mut("default").filter(|default| is_choice && !default.is_string()) {
            *default = default.to_string().into();
        }
    }
}
