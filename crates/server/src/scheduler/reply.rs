//! From the engine's tokens and text to what the client is told: tool calls, whole lines, and why a reply ended.

use std::time::Instant;

use tare_engine::{Drawing, Generation, Stop};
use tare_text::{CallStream, Flow, Piece, Thinking, Tokenizer};

use crate::job::{Calls, Ending, Event, Failure, Job, Progress, Rules};
use crate::model::ServedModel;

/// More than a reply's start is held back by, while it could still open a think block.
const HELD_TOKENS: usize = 16;

pub struct Reply {
    generation: Generation,
    calls: Option<CallStream>,
    lines: Lines,
    cached_tokens: usize,
    /// Those of the think block, with its tags.
    reasoning_tokens: usize,
}

impl Reply {
    pub fn new(model: &ServedModel, job: &Job, cached_tokens: usize) -> Result<Self, Failure> {
        let mut generation = Generation::new(&job.input.prompt, &job.request, job.rules.context_tokens)?;
        generation.stop_at_tokens(&job.rules.stop_tokens);
        if job.rules.keeps_stop_string {
            generation.keep_stop_string();
        }
        if let Some(shows) = job.rules.shows_special_tokens {
            generation.show_special_tokens(shows);
        }
        if job.rules.calls != Calls::None {
            generation.find_calls();
        }
        Ok(Self {
            generation,
            calls: call_stream(model, &job.rules),
            lines: Lines::default(),
            cached_tokens,
            reasoning_tokens: 0,
        })
    }

    pub fn last_token(&self) -> Option<&u32> {
        self.generation.tokens().last()
    }

    pub fn has_looped(&self) -> bool {
        self.generation.has_looped()
    }

    pub fn drawing<'a>(&'a mut self, tokenizer: &'a Tokenizer) -> Option<Drawing<'a>> {
        self.generation.drawing(tokenizer)
    }

    pub fn draw(&mut self, model: &ServedModel, job: &Job, logits: &mut [f32]) -> Event {
        let rules = &job.rules;
        let before = self.generation.thinking();
        if rules.grammar_is_of_calls && self.calls.as_ref().is_some_and(CallStream::is_in_code) {
            // A call that is quoted in code is text, and need not be sound.
            self.generation.skip_grammar();
        }
        if self.calls.as_ref().is_some_and(CallStream::quotes_end_token) {
            self.generation.spell_end_token();
        }
        let mut delta = self.generation.accept(&model.tokenizer, logits)?;
        let token = self.last_token().copied();
        let after = self.generation.thinking();
        let stop = self.generation.stop();
        model.metrics.completion_tokens.inc_by(token.is_some().into());
        self.reasoning_tokens += usize::from(token.is_some() && [before, after].contains(&Thinking::Open));

        let is_past_last_line = self.lines.cut(rules, &mut delta.content, stop.is_some());
        let flow = match stop {
            None => Flow::Open,
            Some(Stop::EndToken) => Flow::Ended,
            Some(_) => Flow::Cut,
        };
        let mut pieces = Vec::new();
        match &mut self.calls {
            Some(calls) => {
                let thinking_flow = if before == Thinking::Open && after != Thinking::Open { Flow::Cut } else { flow };
                delta.reasoning = calls.push_thinking(&delta.reasoning, thinking_flow);
                pieces = calls.push_calls(self.generation.take_calls());
                pieces.extend(calls.push_content(&delta.content, flow));
            }
            None if delta.content.is_empty() => {}
            None => pieces.push(Piece::Text(delta.content)),
        }
        let reason = match (stop, &self.calls) {
            _ if is_past_last_line => Some("length"),
            (_, Some(calls)) if calls.has_only_whole_calls() && (calls.is_full() || flow == Flow::Ended) => {
                Some("tool_calls")
            }
            (None, Some(calls)) if calls.is_full() => Some("stop"),
            (Some(Stop::MaxTokens | Stop::ContextFull), _) => Some("length"),
            _ => stop.map(|_| "stop"),
        };
        let Self { cached_tokens, reasoning_tokens, .. } = *self;
        let completion_tokens = self.generation.tokens().len();
        let stop_string = match stop {
            Some(Stop::StopString) if !is_past_last_line => {
                matched_stop(&model.tokenizer, self.generation.tokens(), &job.request.stop)
            }
            _ => None,
        };
        let is_end_token =
            stop == Some(Stop::EndToken) && token.is_some_and(|it| model.tokenizer.end_tokens().contains(&it));
        let logprobs = self.generation.take_logprobs().pop();
        Ok(Progress {
            reasoning: if rules.hides_reasoning { String::new() } else { delta.reasoning },
            pieces,
            // Those who score a prompt drop the last entry unseen.
            scored: if is_end_token && !rules.scores_prompt { None } else { logprobs },
            ending: reason.map(|reason| Ending {
                reason,
                stop_string,
                cached_tokens,
                completion_tokens,
                reasoning_tokens,
            }),
            ..Progress::default()
        })
    }
}

fn call_stream(model: &ServedModel, rules: &Rules) -> Option<CallStream> {
    let only_one = rules.calls == Calls::One;
    let mut calls = match rules.calls {
        Calls::None => return None,
        _ if model.tokenizer.speaks_harmony() => CallStream::apart(only_one, rules.tools.clone()),
        _ => CallStream::xml(only_one, rules.tools.clone()),
    };
    if !rules.is_streamed || rules.holds_calls {
        calls.hold_until_whole();
    }
    Some(calls)
}

/// Ends a completion for an editor where its block of code does, or where its time is up.
#[derive(Default)]
struct Lines {
    first_token: Option<Instant>,
    /// The white space that a later line has begun with, held back until the line is known to be wanted.
    indent: Option<String>,
}

impl Lines {
    /// Leaves in `content` what is certain, and returns whether the reply is to end there.
    fn cut(&mut self, rules: &Rules, content: &mut String, ended: bool) -> bool {
        if rules.least_indent == 0 && rules.time_for_lines.is_none() {
            return false;
        }
        let elapsed = self.first_token.get_or_insert_with(Instant::now).elapsed();
        for character in std::mem::take(content).chars() {
            match (&mut self.indent, character) {
                (Some(indent), ' ' | '\t') => indent.push(character),
                (Some(indent), _) if indent.len() < rules.least_indent && !matches!(character, '\r' | '\n') => {
                    return true;
                }
                _ => {
                    content.extend(self.indent.take());
                    content.push(character);
                }
            }
            if character == '\n' {
                if rules.time_for_lines.is_some_and(|time| elapsed > time) {
                    return true;
                }
                self.indent = Some(String::new());
            }
        }
        content.extend(self.indent.take_if(|_| ended));
        false
    }
}

/// Which of `stops` ended a reply: the first to be completed by its last token, and of those the longest.
fn matched_stop(tokenizer: &Tokenizer, tokens: &[u32], stops: &[String]) -> Option<usize> {
    // A special token that is not shown counts only towards a stop string that holds it.
    let is_searched = |token: &u32| match tokenizer.added_text(*token) {
        Some(text) if tokenizer.reply_bytes(*token).is_empty() => stops.iter().any(|stop| stop.contains(text)),
        _ => true,
    };
    let longest = stops.iter().map(String::len).max()?;
    let mut recent: Vec<u32> = tokens.iter().copied().rev().filter(is_searched).take(longest + HELD_TOKENS).collect();
    recent.reverse();
    let text: Vec<u8> = recent.iter().flat_map(|&token| tokenizer.token_bytes(token)).collect();
    let last_start = text.len() - tokenizer.token_bytes(*recent.last()?).len();
    let ending_at = |end: usize| {
        let found = (0..stops.len()).filter(|&at| !stops[at].is_empty() && text[..end].ends_with(stops[at].as_bytes()));
        found.max_by_key(|&at| stops[at].len())
    };
    // An earlier match may have been held back, while it could still have been the start of a think block.
    (last_start + 1..=text.len()).chain((1..=last_start).rev()).find_map(ending_at)
}
