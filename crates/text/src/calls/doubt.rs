//! Decides whether what reads as a call is one, or is only quoted. An agent runs what it is given, so a doubt is settled
//! towards text.

use std::sync::Arc;

use super::call::Call;
use super::piece::CALL_OPEN;
use super::prose::Setting;
use super::scan::{FUNCTION_OPEN, Flow, Step, first_tag, named};
use super::types::ToolTypes;
use super::xml_value::Patience;

/// The reasons to hold a call back until more of the reply has come.
pub(super) struct Doubts {
    /// The call is text, and only its end has to be found.
    is_set_off: bool,
    /// The call is text if this follows, and closes the code that it is in.
    closer: Option<String>,
    /// The call is text if its last line goes on.
    is_in_sentence: bool,
    /// The call is text if anything but calls follows.
    is_in_thinking: bool,
    /// The call is text if the model leaves it unfinished.
    must_be_whole: bool,
}

pub(super) enum Verdict {
    Call,
    /// This many bytes are text.
    Text(usize),
    /// The first byte is text, and what follows it has to be read again.
    StrayBracket,
    Wait,
}

impl Doubts {
    /// For the call that `text` opens.
    pub fn of(text: &str, setting: Setting, is_in_thinking: bool, must_be_whole: bool) -> Self {
        // Models end the line after the first tag of a call that they mean.
        let after_tag = text.strip_prefix(CALL_OPEN).or(named(text, FUNCTION_OPEN).ok().map(|(_, rest)| rest));
        let is_laid_out = after_tag.is_some_and(|rest| rest.trim_start_matches([' ', '\r']).starts_with('\n'));
        let Setting { is_set_off, closer, is_introduced } = setting;
        Self { is_set_off, closer, is_in_sentence: is_introduced || !is_laid_out, is_in_thinking, must_be_whole }
    }

    fn may_be_quoted(&self) -> bool {
        self.is_set_off || self.closer.is_some() || self.is_in_sentence || self.is_in_thinking
    }

    /// `call` is what `text` opens, and `arguments` the text after its opening.
    pub fn judge(&self, call: Call, text: &str, arguments: &str, flow: Flow, tools: &Arc<ToolTypes>) -> Verdict {
        if !self.may_be_quoted() && (!self.must_be_whole || flow == Flow::Cut) {
            return Verdict::Call;
        }
        match call.skip(arguments, flow, self.patience(flow)) {
            Step::Waiting(_) => Verdict::Wait,
            // The code may close within what was read, and a real call follow.
            Step::Broken(_) if self.closer.is_some() => Verdict::StrayBracket,
            // A call within this one's value is no call either.
            Step::Broken(rest) => Verdict::Text(text.len() - rest.len()),
            Step::Whole(rest) => match self.is_quoted(rest, flow, tools) {
                Some(true) => Verdict::Text(text.len() - rest.len()),
                Some(false) => Verdict::Call,
                None => Verdict::Wait,
            },
        }
    }

    fn patience(&self, flow: Flow) -> Patience {
        let is_hasty = self.closer.is_some() || flow == Flow::Open && self.may_be_quoted();
        if is_hasty { Patience::TakesFirstBalanced } else { Patience::AwaitsTheEnd }
    }

    /// By the text that follows the call, without any further calls in it. `None` until that shows it.
    fn is_quoted(&self, mut rest: &str, flow: Flow, tools: &Arc<ToolTypes>) -> Option<bool> {
        if self.is_set_off {
            return Some(true);
        }
        let mut following = String::new();
        loop {
            let (at, next) = first_tag(rest, flow, |at| Call::open(&rest[at..], flow, tools));
            following += &rest[..at];
            let (same_line, later_lines) = following.split_at(following.find('\n').unwrap_or(following.len()));
            if self.closer.as_ref().is_some_and(|closer| following.contains(closer))
                || self.is_in_thinking && !following.trim().is_empty()
                || self.is_in_sentence && !same_line.trim().is_empty()
            {
                return Some(true);
            }
            let is_line_over = !self.is_in_sentence || !later_lines.is_empty();
            if self.closer.is_none() && !self.is_in_thinking && is_line_over {
                return Some(false);
            }
            let Some((call, arguments)) = next else {
                return match flow {
                    Flow::Open => None,
                    Flow::Ended => Some(false),
                    Flow::Cut => Some(true),
                };
            };
            match call.skip(arguments, flow, self.patience(flow)) {
                Step::Whole(after) => rest = after,
                Step::Waiting(_) => return None,
                Step::Broken(_) => {
                    following.push('<');
                    rest = &rest[at + 1..];
                }
            }
        }
    }
}
