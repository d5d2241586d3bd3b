//! From a row of logits to what the client is told: bias, grammar, sampling, log probabilities and tool calls.

use tare_engine::{Generation, Stop};
use tare_text::{CallStream, Piece, Thinking};

use crate::grammar::Constraint;
use crate::job::{Calls, Ending, Event, Failure, Job, Progress, Rules, Scored};
use crate::model::Model;

pub struct Reply {
    generation: Generation,
    constraint: Option<Constraint>,
    calls: Option<CallStream>,
    cached_tokens: usize,
    reasoning_tokens: usize,
}

impl Reply {
    pub fn new(model: &Model, job: &Job, cached_tokens: usize) -> Result<Self, Failure> {
        let Rules { grammar, calls, .. } = &*job.rules;
        Ok(Self {
            generation: Generation::new(&job.input.prompt, &job.request, model.context_tokens)?,
            constraint: grammar.as_deref().map(|grammar| model.constraint(grammar)).transpose()?,
            calls: (*calls != Calls::None).then(|| CallStream::new(*calls == Calls::One)),
            cached_tokens,
            reasoning_tokens: 0,
        })
    }

    pub fn last_token(&self) -> Option<&u32> {
        self.generation.tokens().last()
    }

    pub fn draw(&mut self, model: &Model, rules: &Rules, logits: &mut [f32]) -> Event {
        let (ends, before) = (model.tokenizer.end_tokens(), self.generation.thinking());
        let untouched = rules.top_logprobs.map(|count| (logits.to_vec(), count));
        let banned = ends.iter().filter(|_| rules.endless).map(|&end| (end, f32::NEG_INFINITY));
        for (token, bias) in rules.bias.iter().copied().chain(banned) {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit += bias;
            }
        }
        if let Some(constraint) = &mut self.constraint {
            constraint.mask(logits, before)?;
        }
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
            reasoning: delta.reasoning,
            pieces,
            scored: untouched.zip(shown).map(|((logits, count), token)| score(&logits, token, count)),
            ending: reason.map(|reason| Ending { reason, cached_tokens, completion_tokens, reasoning_tokens }),
        })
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
