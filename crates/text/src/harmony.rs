//! Harmony, gpt-oss's chat format. A reply is several messages, each `<|start|>assistant HEADER<|message|>TEXT<|end|>`.
//! The header names a channel, and for a call a function. The last message ends with an end token.

use std::mem;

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
/// The words of a header, beside its recipient.
const LABELS: [&str; 7] = ["assistant", ANALYSIS, "commentary", "final", "json", "code", "text"];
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
    /// The parts that an earlier message has written to.
    written: Vec<Part>,
    /// Goes before the message's first text.
    gap: &'static str,
    quotation: Quotation,
    /// The text not yet taken.
    reasoning: String,
    content: String,
    /// Those not yet taken. `None` where no tools were offered, so that a call is text in its channel.
    pub calls: Option<Vec<Piece>>,
}

/// Follows a message's quotation marks, since a marker inside them is text.
#[derive(Default)]
struct Quotation {
    /// Of a call's JSON.
    is_in_string: bool,
    is_escaped: bool,
    last: [char; 2],
}

impl Quotation {
    fn follow(&mut self, text: &str) {
        for character in text.chars() {
            self.is_in_string ^= character == '"' && !self.is_escaped;
            self.is_escaped = character == '\\' && !self.is_escaped;
            self.last = [self.last[1], character];
        }
    }
}

impl Messages {
    pub fn new(part: Part, finds_calls: bool) -> Self {
        Self {
            part,
            header: String::new(),
            has_markers: false,
            written: Vec::new(),
            gap: "",
            quotation: Quotation::default(),
            reasoning: String::new(),
            content: String::new(),
            calls: finds_calls.then(Vec::new),
        }
    }

    /// The reasoning and the content since the last time.
    pub fn take_text(&mut self) -> (String, String) {
        (mem::take(&mut self.reasoning), mem::take(&mut self.content))
    }

    /// `ended` says that no more will come.
    pub fn push_text(&mut self, text: &str, ended: bool) {
        if self.part != Part::Header {
            return self.write(text);
        }
        self.header += text;
        if !ended && self.header.len() <= MOST_HEADER_BYTES {
            return;
        }
        if self.has_markers || self.header.starts_with(" to=") {
            self.open(Opening::Implied);
        } else {
            self.part = Part::Content;
            let answer = mem::take(&mut self.header);
            self.write(&answer);
        }
    }

    fn write(&mut self, text: &str) {
        if text.is_empty() {
            return;
        }
        self.quotation.follow(text);
        if !self.written.contains(&self.part) {
            self.written.push(self.part);
        }
        match (self.part, &mut self.calls) {
            (Part::Arguments, Some(calls)) => calls.push(Piece::Arguments(text.into())),
            (Part::Reasoning, _) => self.reasoning.extend([mem::take(&mut self.gap), text]),
            _ => self.content.extend([mem::take(&mut self.gap), text]),
        }
    }

    /// Whether `token`, coming next, gives the reply its form.
    pub fn is_marker(&self, token: &str) -> bool {
        let is_quoted = match self.part {
            Part::Header => false,
            _ if [MESSAGE, CONSTRAIN].contains(&token) => self.quotation.last[1] != '\0',
            Part::Arguments => self.quotation.is_in_string,
            Part::Reasoning | Part::Content => matches!(self.quotation.last, [' ' | '(', '`']),
        };
        MARKERS.contains(&token) && !is_quoted
    }

    pub fn push_marker(&mut self, marker: &str) {
        match (self.part, marker) {
            (Part::Header, MESSAGE) => self.open(Opening::Marked),
            (Part::Header, CHANNEL | CONSTRAIN) => self.header.push(' '),
            (_, MESSAGE | CONSTRAIN) => {}
            // A model may leave out `<|end|>`, or that and `<|start|>assistant`.
            (part, _) => {
                if part == Part::Header {
                    self.open(Opening::Implied);
                }
                self.part = Part::Header;
            }
        }
        self.has_markers = true;
    }

    /// Begins the message that the header names.
    fn open(&mut self, opening: Opening) {
        let header = mem::take(&mut self.header);
        let is_label = |word: &str| LABELS.contains(&word) || word.starts_with("to=");
        let mut stray = header.trim_start();
        while let Some(word) = stray.split_whitespace().next().filter(|word| is_label(word)) {
            stray = stray[word.len()..].trim_start();
        }
        let mut labels: Vec<&str> = header[..header.len() - stray.len()].split_whitespace().collect();
        if opening == Opening::Marked {
            // What stands between the labels is the model's own text, unless it is one word after the channel: a type.
            let follows_channel = labels.iter().any(|&label| label != "assistant");
            labels = header.split_whitespace().filter(|word| is_label(word)).collect();
            stray = stray.trim_end();
            while let Some(word) = stray.split_whitespace().next_back().filter(|word| is_label(word)) {
                stray = stray[..stray.len() - word.len()].trim_end();
            }
            self.begin(Part::Content);
            if !follows_channel || stray.contains(char::is_whitespace) {
                self.write(stray);
            }
            stray = "";
        } else if LABELS.iter().any(|label| label.starts_with(stray)) {
            // The reply was cut short in the header.
            return;
        }
        let function = labels.iter().find_map(|word| word.strip_prefix(TO_FUNCTION)).filter(|name| !name.is_empty());
        let part = match (function, &mut self.calls) {
            (Some(name), Some(calls)) if opening == Opening::Marked || stray.starts_with('{') => {
                calls.push(Piece::Call(name.into()));
                Part::Arguments
            }
            _ if labels.contains(&ANALYSIS) => Part::Reasoning,
            _ => Part::Content,
        };
        self.begin(part);
        self.write(stray);
    }

    fn begin(&mut self, part: Part) {
        self.part = part;
        self.gap = if self.written.contains(&part) { "\n\n" } else { "" };
        self.quotation = Quotation::default();
    }
}

/// How a header ended.
#[derive(Clone, Copy, PartialEq)]
enum Opening {
    /// With `<|message|>`.
    Marked,
    /// The model left that out, so whatever follows the labels is the message.
    Implied,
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
