//! Sorts text in which calls stand between tags into its prose and its calls.

use std::mem;
use std::sync::Arc;

use super::call::Call;
use super::doubt::{Doubts, Verdict};
use super::piece::Pieces;
use super::prose::Prose;
use super::scan::{Flow, Step, first_tag, past_closing};
use super::types::ToolTypes;
use super::xml_value::Patience;

/// A call in doubt is read again whenever more text comes. Past this length, that waits for text that could end it.
const REREAD_BYTES: usize = 4 << 10;

enum Place {
    Text,
    /// The text that is held opens a call, after any white space.
    Doubt(Doubts),
    Arguments(Call),
    Closing,
    Full,
}

pub(super) struct TaggedCalls {
    tools: Arc<ToolTypes>,
    only_one: bool,
    pub is_thinking: bool,
    pub holds_until_whole: bool,
    place: Place,
    held: String,
    prose: Prose,
}

/// The next place with the text that is left, or else the text that has to wait for more.
enum Progress<'a> {
    To(Place, &'a str),
    Wait(Place, &'a str),
}

impl TaggedCalls {
    pub fn new(only_one: bool, tools: Arc<ToolTypes>) -> Self {
        Self {
            tools,
            only_one,
            is_thinking: false,
            holds_until_whole: false,
            place: Place::Text,
            held: String::new(),
            prose: Prose::default(),
        }
    }

    pub fn is_full(&self) -> bool {
        matches!(self.place, Place::Full)
    }

    pub fn is_in_call(&self) -> bool {
        matches!(self.place, Place::Doubt(_) | Place::Arguments(_))
    }

    /// Whether the latest text is in code, where a call is probably only quoted.
    pub fn is_in_code(&self) -> bool {
        matches!(self.place, Place::Text | Place::Doubt(_)) && self.prose.is_in_code()
    }

    pub fn push(&mut self, text: &str, flow: Flow, pieces: &mut Pieces) {
        self.held += text;
        let may_end_call = flow != Flow::Open || text.contains(['>', '`', '~']);
        if self.held.len() > REREAD_BYTES && self.is_in_call() && !may_end_call {
            return;
        }
        // What could be decided before the end is, so that the outcome is the same however the text was cut.
        self.read(Flow::Open, pieces);
        if flow != Flow::Open {
            self.read(flow, pieces);
        }
    }

    fn read(&mut self, flow: Flow, pieces: &mut Pieces) {
        let held = mem::take(&mut self.held);
        let mut progress = Progress::To(mem::replace(&mut self.place, Place::Text), &held);
        loop {
            progress = match progress {
                Progress::To(Place::Text, text) => self.text(text, flow, pieces),
                Progress::To(Place::Doubt(doubts), text) => self.doubt(doubts, text, flow, pieces),
                Progress::To(Place::Arguments(call), text) => self.arguments(call, text, flow, pieces),
                Progress::To(Place::Closing, text) => match past_closing(text, flow) {
                    Some(rest) => Progress::To(Place::Text, rest),
                    None => Progress::Wait(Place::Closing, text),
                },
                Progress::To(Place::Full, _) => Progress::Wait(Place::Full, ""),
                Progress::Wait(place, text) => {
                    self.place = place;
                    self.held = text.into();
                    return;
                }
            }
        }
    }

    fn text<'a>(&mut self, text: &'a str, flow: Flow, pieces: &mut Pieces) -> Progress<'a> {
        let (at, call) = first_tag(text, flow, |at| Call::open(&text[at..], flow, &self.tools));
        // The template puts back the newlines before a call.
        let blank = text[..at].trim_end().len();
        let newline = text[blank..at].find('\n').map_or(at, |offset| blank + offset);
        let end = if call.is_none() && flow != Flow::Open { text.len() } else { newline };
        self.prose.read(&text[..end]);
        pieces.prose(&text[..end]);
        if call.is_none() {
            return Progress::Wait(Place::Text, &text[end..]);
        }
        self.prose.read(&text[end..at]);
        let doubts = Doubts::of(&text[at..], self.prose.setting(), self.is_thinking, self.holds_until_whole);
        Progress::To(Place::Doubt(doubts), &text[end..])
    }

    fn doubt<'a>(&mut self, doubts: Doubts, held: &'a str, flow: Flow, pieces: &mut Pieces) -> Progress<'a> {
        let text = held.trim_start();
        let opened = Call::open(text, flow, &self.tools).ok();
        let quoted_bytes = match opened {
            None => None,
            Some((call, arguments)) => match doubts.judge(call.clone(), text, arguments, flow, &self.tools) {
                Verdict::Wait => return Progress::Wait(Place::Doubt(doubts), held),
                Verdict::Call => {
                    self.prose.end_line();
                    pieces.begin_call(&call.name);
                    return Progress::To(Place::Arguments(call), arguments);
                }
                Verdict::Text(bytes) => Some(bytes),
                Verdict::StrayBracket => None,
            },
        };
        match quoted_bytes {
            // What a quoted call's values hold opens and closes nothing.
            Some(_) => self.prose.end_line(),
            None => self.prose.read("<"),
        }
        let (quoted, rest) = held.split_at(held.len() - text.len() + quoted_bytes.unwrap_or(1));
        pieces.prose(quoted);
        Progress::To(Place::Text, rest)
    }

    fn arguments<'a>(&mut self, mut call: Call, text: &'a str, flow: Flow, pieces: &mut Pieces) -> Progress<'a> {
        let mut json = String::new();
        let step = call.read(text, flow, Patience::AwaitsTheEnd, &mut json);
        pieces.arguments(&json);
        let next = match step {
            Step::Waiting(rest) => return Progress::Wait(Place::Arguments(call), rest),
            Step::Whole(rest) => {
                pieces.finish_call();
                Progress::To(if self.only_one { Place::Full } else { Place::Closing }, rest)
            }
            Step::Broken(rest) => Progress::To(Place::Text, rest),
        };
        pieces.text(&call.into_stray_text());
        pieces.follows_call = true;
        next
    }
}
