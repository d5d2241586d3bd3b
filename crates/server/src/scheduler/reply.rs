//! From a row of logits to what the client is told: bias, grammar, sampling, log probabilities and tool calls.

use std::collections::HashMap;

use tare_engine::{Generation, Stop};
use tare_text::{CallStream, Piece, Thinking};

use crate::grammar::Constraint;
use crate::job::{Calls, Ending, Event, Failure, Job, Progress, RecentPenalties, Rules, Scored};
use crate::model::Model;

pub struct Reply {
    generation: Generation,
    constraint: Option<Constraint>,
    calls: Option<CallStream>,
    cached_tokens: usize,
    /// Those of the think block, with its tags.
    reasoning_tokens: usize,
    /// Those drawn while it was open.
    thought_tokens: usize,
}

impl Reply {
    pub fn new(model: &Model, job: &Job, cached_tokens: usize) -> Result<Self, Failure> {
        let Rules { grammar, calls, xml_tools, .. } = &*job.rules;
        let mut generation = Generation::new(&job.input.prompt, &job.request, model.context_tokens)?;
        generation.stop_at_tokens(&job.rules.stop_tokens);
        if job.rules.keeps_stop_string {
            generation.keep_stop_string();
        }
        if job.rules.shows_special_tokens {
            generation.show_special_tokens();
        }
        Ok(Self {
            generation,
            constraint: grammar.as_deref().map(|grammar| model.grammars()?.constraint(grammar)).transpose()?,
            calls: (*calls != Calls::None).then(|| match xml_tools {
                Some(tools) => CallStream::xml(*calls == Calls::One, tools.clone()),
                None => CallStream::new(*calls == Calls::One),
            }),
            cached_tokens,
            reasoning_tokens: 0,
            thought_tokens: 0,
        })
    }

    pub fn last_token(&self) -> Option<&u32> {
        self.generation.tokens().last()
    }

    /// Applies to `logits` what the request asks for beyond the engine's sampling.
    fn steer(&mut self, model: &Model, job: &Job, logits: &mut [f32]) -> Result<(), Failure> {
        let (rules, thinking) = (&job.rules, self.generation.thinking());
        let is_early = self.generation.tokens().len() < rules.min_tokens;
        let ends = model.tokenizer.end_tokens().iter().chain(&rules.stop_tokens);
        let banned = ends.filter(|_| is_early).map(|&end| (end, f32::NEG_INFINITY));
        for (token, bias) in rules.bias.iter().copied().chain(banned) {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit += bias;
            }
        }
        if let Some(penalties) = &rules.recent_penalties {
            penalise(logits, penalties, job.input.prompt.tokens.iter().chain(self.generation.tokens()));
        }
        let is_spent =
            thinking == Thinking::Open && rules.thinking_tokens.is_some_and(|most| self.thought_tokens >= most);
        if is_spent && let Some(close) = model.tokenizer.think_end_token() {
            (0..)
                .zip(&mut *logits)
                .for_each(|(token, logit)| *logit = if token == close { 0.0 } else { f32::NEG_INFINITY });
        }
        self.thought_tokens += usize::from(thinking == Thinking::Open);
        self.constraint.as_mut().map_or(Ok(()), |constraint| constraint.mask(logits, thinking))
    }

    pub fn draw(&mut self, model: &Model, job: &Job, logits: &mut [f32]) -> Event {
        let rules = &job.rules;
        let (ends, before) = (model.tokenizer.end_tokens(), self.generation.thinking());
        let untouched = rules.top_logprobs.map(|count| (logits.to_vec(), count));
        self.steer(model, job, logits)?;
        let delta = self.generation.accept(&model.tokenizer, logits)?;
        let (token, after, stop) = (self.last_token().copied(), self.generation.thinking(), self.generation.stop());
        model.metrics.completion_tokens.inc_by(token.is_some().into());
        self.reasoning_tokens += usize::from(token.is_some() && [before, after].contains(&Thinking::Open));
        if let (Some(constraint), Some(token)) = (&mut self.constraint, self.generation.next_token()) {
            constraint.follow(token, [before, after], &delta.content)?;
        }

        let pieces = match &mut self.calls {
            Some(calls) => calls.push(&delta.content, stop.is_some()),
            None if delta.content.is_empty() => Vec::new(),
            None => vec![Piece::Text(delta.content)],
        };
        let reason = match (stop, &self.calls) {
            (_, Some(calls)) if calls.is_full() || stop == Some(Stop::EndToken) && calls.calls() > 0 => {
                Some("tool_calls")
            }
            (Some(Stop::MaxTokens | Stop::ContextFull), _) => Some("length"),
            _ => stop.map(|_| "stop"),
        };
        let Self { cached_tokens, reasoning_tokens, .. } = *self;
        let completion_tokens = self.generation.tokens().len();
        let shown = token.filter(|token| !ends.contains(token));
        Ok(Progress {
            reasoning: if rules.hides_reasoning { String::new() } else { delta.reasoning },
            pieces,
            scored: untouched.zip(shown).map(|((logits, count), token)| score(&logits, token, count)),
            ending: reason.map(|reason| Ending { reason, cached_tokens, completion_tokens, reasoning_tokens }),
        })
    }
}

fn penalise<'a>(logits: &mut [f32], penalties: &RecentPenalties, tokens: impl DoubleEndedIterator<Item = &'a u32>) {
    let mut uses = HashMap::<u32, f32>::new();
    tokens.rev().take(penalties.tokens).for_each(|&token| *uses.entry(token).or_default() += 1.0);
    for (token, uses) in uses {
        let logit = &mut logits[token as usize];
        let scaled = if *logit < 0.0 { *logit * penalties.repetition } else { *logit / penalties.repetition };
        *logit = scaled - penalties.presence - penalties.frequency * uses;
    }
}

/// The log probabilities of `drawn` and of the `count` likeliest tokens.
fn score(logits: &[f32], drawn: u32, count: usize) -> Scored {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let log_total = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum::<f64>().ln() as f32;
    let mut likeliest: Vec<(u32, f32)> = Vec::with_capacity(count + 1);
    let logprob = |logit: f32| logit - largest - log_total;
    for (token, value) in (0..).zip(logits.iter().copied().map(logprob)) {
        if likeliest.len() < count || likeliest.last().is_some_and(|&(_, least)| value > least) {
            likeliest.insert(likeliest.partition_point(|&(_, kept)| kept >= value), (token, value));
            likeliest.truncate(count);
        }
    }
    Scored { drawn: (drawn, logprob(logits[drawn as usize])), likeliest: likeliest.into() }
}
