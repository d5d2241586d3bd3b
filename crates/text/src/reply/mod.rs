//! Turns a reply's bytes into text as they arrive: whole characters, thinking apart, cut at a stop string.

pub(crate) mod stops;

use std::mem;

use serde::{Deserialize, Serialize};

use crate::calls::Piece;
use crate::harmony::{self, Messages, Part};
use crate::reply::stops::{Stops, undecided_from};

pub(crate) const THINK_OPEN: &str = "<think>";
pub(crate) const THINK_CLOSE: &str = "</think>";

/// Where a prompt leaves the model's think block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Thinking {
    /// All output is content.
    Off,
    /// The reply may begin with `<think>`.
    Possible,
    /// The prompt opened the block, so the reply begins inside it.
    Open,
}

impl Thinking {
    /// The state after a rendered chat.
    pub fn after(prompt: &str) -> Self {
        match prompt.trim_end() {
            end if end.ends_with(THINK_OPEN) => Self::Open,
            end if end.ends_with(THINK_CLOSE) => Self::Off,
            end => match end.strip_suffix(harmony::MESSAGE) {
                Some(header) if header.ends_with(harmony::ANALYSIS) => Self::Open,
                Some(_) => Self::Off,
                None => Self::Possible,
            },
        }
    }
}

/// Text that is now certain. Where both parts have some, the reasoning came first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Delta {
    pub reasoning: String,
    pub content: String,
}

impl Delta {
    pub fn is_empty(&self) -> bool {
        self.reasoning.is_empty() && self.content.is_empty()
    }

    pub fn append(&mut self, next: &Delta) {
        self.reasoning += &next.reasoning;
        self.content += &next.content;
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Start,
    BeforeReasoning,
    Reasoning,
    BeforeContent,
    Content,
    Stopped,
}

/// Holds back whatever the next token could still change. The result does not depend on how the bytes are cut.
pub struct ReplyStream {
    place: Place,
    stops: Stops,
    partial_character: Vec<u8>,
    held: String,
    /// Of a reply in Harmony, whose place is in the content until it stops.
    messages: Option<Messages>,
    /// Only a token opens or closes the think block. Otherwise its tags are looked for in the text.
    has_think_tokens: bool,
}

impl ReplyStream {
    /// `stops` end the content. They are not looked for in the reasoning, where they would leave no answer at all.
    pub fn new(thinking: Thinking, stops: &[String]) -> Self {
        let place = match thinking {
            Thinking::Off => Place::Content,
            Thinking::Possible => Place::Start,
            Thinking::Open => Place::BeforeReasoning,
        };
        Self {
            place,
            stops: Stops::new(stops),
            partial_character: Vec::new(),
            held: String::new(),
            messages: None,
            has_think_tokens: false,
        }
    }

    /// For a model whose `<think>` and `</think>` come through [`Self::push_added`]. Ordinary tokens that spell one are text.
    pub fn expect_think_tokens(&mut self) {
        self.has_think_tokens = true;
    }

    /// Reads a reply that has not begun as Harmony, unless all of it is to be content.
    pub fn read_harmony(&mut self, finds_calls: bool) {
        let part = match self.thinking() {
            Thinking::Off => return,
            Thinking::Possible => Part::Header,
            Thinking::Open => Part::Reasoning,
        };
        (self.place, self.messages) = (Place::Content, Some(Messages::new(part, finds_calls)));
    }

    /// What has come of Harmony's calls since the last time. They are not part of the content.
    pub fn take_calls(&mut self) -> Vec<Piece> {
        self.messages.as_mut().and_then(|messages| messages.calls.as_mut()).map(mem::take).unwrap_or_default()
    }

    /// Makes the stop string that ends the content a part of it.
    pub fn keep_stop_string(&mut self) {
        self.stops.keeps_match = true;
    }

    /// Takes one of the tokenizer's added tokens, such as `<|im_start|>` or `</think>`. One that is a whole stop string
    /// ends the reply even in the reasoning, as an end token does. One that is not shown still counts towards a stop
    /// string that holds it.
    pub fn push_added(&mut self, token: &str, is_shown: bool) -> Delta {
        let in_content = self.thinking() != Thinking::Open && !self.stopped();
        let stops = self.stops.strings();
        if stops.iter().any(|stop| stop == token) && !(is_shown && self.place == Place::Content) {
            let mut delta = self.finish();
            delta.content += if self.stops.keeps_match && is_shown { token } else { "" };
            self.place = Place::Stopped;
            delta
        } else if self.messages.as_ref().is_some_and(|messages| messages.is_marker(token)) && !self.stopped() {
            self.give_up_partial_character();
            let mut delta = self.release(false);
            if !self.stopped() {
                delta.content += &self.search("", true, true);
            }
            if let Some(messages) = &mut self.messages {
                messages.push_marker(token);
            }
            // A header may have held text.
            delta.append(&self.release(false));
            delta
        } else if let Some(place) = self.place_after_tag(token) {
            self.give_up_partial_character();
            let delta = if place == Place::BeforeContent { self.release(true) } else { Delta::default() };
            self.held.clear();
            self.place = place;
            delta
        } else if is_shown {
            self.push(token.as_bytes())
        } else if in_content && stops.iter().any(|stop| stop.contains(token)) {
            self.place = Place::Content;
            let mut delta = self.release(false);
            if !self.stopped() {
                delta.content += &self.search(token, false, false);
            }
            delta
        } else {
            Delta::default()
        }
    }

    /// Where a token leaves the reply, if it opens or closes the think block.
    fn place_after_tag(&self, token: &str) -> Option<Place> {
        match (self.place, token) {
            _ if !self.has_think_tokens => None,
            (Place::Start, THINK_OPEN) => Some(Place::BeforeReasoning),
            (Place::BeforeReasoning | Place::Reasoning, THINK_CLOSE) => Some(Place::BeforeContent),
            _ => None,
        }
    }

    fn search(&mut self, content: &str, is_shown: bool, ended: bool) -> String {
        let certain = self.stops.push(content, is_shown, ended);
        if self.stops.matched {
            self.place = Place::Stopped;
        }
        certain
    }

    pub fn push(&mut self, bytes: &[u8]) -> Delta {
        let mut pending = mem::take(&mut self.partial_character);
        pending.extend_from_slice(bytes);
        let last = pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        if str::from_utf8(last).is_err_and(|error| error.error_len().is_none()) {
            self.partial_character = pending.split_off(pending.len() - last.len());
        }
        self.held += &String::from_utf8_lossy(&pending);
        self.release(false)
    }

    /// The output has ended: gives up what was held back.
    pub fn finish(&mut self) -> Delta {
        self.give_up_partial_character();
        self.release(true)
    }

    fn give_up_partial_character(&mut self) {
        self.held += &String::from_utf8_lossy(&mem::take(&mut self.partial_character));
    }

    /// Where the output so far leaves the think block.
    pub fn thinking(&self) -> Thinking {
        match (self.place, self.messages.as_ref().map(|messages| messages.part)) {
            (Place::Start, _) | (Place::Content, Some(Part::Header)) => Thinking::Possible,
            (Place::BeforeReasoning | Place::Reasoning, _) | (Place::Content, Some(Part::Reasoning)) => Thinking::Open,
            (Place::BeforeContent | Place::Content | Place::Stopped, _) => Thinking::Off,
        }
    }

    /// A stop string has appeared.
    pub fn stopped(&self) -> bool {
        self.place == Place::Stopped
    }

    fn release(&mut self, ended: bool) -> Delta {
        let mut delta = Delta::default();
        let mut held = mem::take(&mut self.held);
        if let (Some(messages), Place::Content) = (&mut self.messages, self.place) {
            messages.push_text(&held, ended);
            (delta.reasoning, held) = messages.take_text();
        }
        let mut rest = held.as_str();
        let certain = |text: &str, marker: &str| if ended { text.len() } else { undecided_from(text, marker) };
        let kept = loop {
            (self.place, rest) = match self.place {
                Place::Start if self.has_think_tokens && !ended && rest.trim_start().is_empty() => break rest,
                Place::Start if self.has_think_tokens => (Place::Content, rest),
                Place::Start => match rest.trim_start().strip_prefix(THINK_OPEN) {
                    Some(after) => (Place::BeforeReasoning, after),
                    None if !ended && THINK_OPEN.starts_with(rest.trim_start()) => break rest,
                    None => (Place::Content, rest),
                },
                // The template puts the newlines round the tags back when the conversation goes on.
                Place::BeforeReasoning | Place::BeforeContent => match rest.trim_start_matches('\n') {
                    "" => break "",
                    after if self.place == Place::BeforeReasoning => (Place::Reasoning, after),
                    after => (Place::Content, after),
                },
                Place::Reasoning if self.has_think_tokens => {
                    let reasoning = rest.trim_end_matches('\n');
                    delta.reasoning += reasoning;
                    break &rest[reasoning.len()..];
                }
                Place::Reasoning => {
                    let close = rest.find(THINK_CLOSE);
                    let reasoning = rest[..close.unwrap_or_else(|| certain(rest, THINK_CLOSE))].trim_end_matches('\n');
                    delta.reasoning += reasoning;
                    match close {
                        Some(at) => (Place::BeforeContent, &rest[at + THINK_CLOSE.len()..]),
                        None => break &rest[reasoning.len()..],
                    }
                }
                Place::Content => {
                    delta.content += &self.search(rest, true, ended);
                    break "";
                }
                Place::Stopped => break "",
            };
        };
        self.held = kept.into();
        delta
    }
}
