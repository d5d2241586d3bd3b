//! Writes a reply: one request's state, and the loop that drives it alone.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use serde::Serialize;
use tare_state::Sequence;
use tare_text::{Delta, Piece, Prompt, ReplyStream, Thinking, Tokenizer};

use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::sample::{Sampler, Sampling};
use crate::thinking::ThinkingLimit;
use crate::trial::{Drawn, Guesses};

/// How to write a reply. The default is greedy, and goes on until the model ends it or the cache is full.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    pub sampling: Sampling,
    pub max_tokens: Option<usize>,
    /// The answer ends just before the first of these.
    pub stop: Vec<String>,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    EndToken,
    StopString,
    MaxTokens,
    ContextFull,
    Cancelled,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    pub content: String,
    pub reasoning: String,
    /// Every token drawn, the one that ended the reply included.
    pub tokens: Vec<u32>,
    pub stop: Stop,
}

/// A reply in the making. It takes a row of logits at a time and owns no cache, so that many can share a batch.
pub struct Generation {
    sampler: Sampler,
    stream: ReplyStream,
    text: Delta,
    tokens: Vec<u32>,
    /// How many tokens may be drawn, and what sets that limit.
    limit: (usize, Stop),
    stop: Option<Stop>,
    stop_tokens: Vec<u32>,
    thinking_limit: ThinkingLimit,
    shows_special_tokens: bool,
    spells_end_token: bool,
    finds_calls: bool,
}

impl Generation {
    /// Fails on a prompt that is empty, or longer than a cache of `capacity_tokens`.
    pub fn new(prompt: &Prompt, request: &Request, capacity_tokens: usize) -> Result<Self> {
        Self::check_prompt(prompt, capacity_tokens)?;
        // The last token drawn is never fed, so it needs no room.
        let room = capacity_tokens - prompt.tokens.len() + 1;
        let limit = match request.max_tokens {
            Some(most) if most <= room => (most, Stop::MaxTokens),
            _ => (room, Stop::ContextFull),
        };
        Ok(Self {
            sampler: Sampler::new(&request.sampling, &prompt.tokens)?,
            stream: ReplyStream::new(prompt.thinking, &request.stop),
            text: Delta::default(),
            tokens: Vec::new(),
            limit,
            stop: (limit.0 == 0).then_some(Stop::MaxTokens),
            stop_tokens: Vec::new(),
            thinking_limit: ThinkingLimit::new(prompt.thinking_tokens),
            shows_special_tokens: prompt.is_chat,
            spells_end_token: false,
            finds_calls: false,
        })
    }

    /// Makes these tokens end the reply, as the model's own end tokens do.
    pub fn stop_at_tokens(&mut self, tokens: &[u32]) {
        self.stop_tokens = tokens.into();
    }

    /// Makes the stop string that ends the reply a part of it.
    pub fn keep_stop_string(&mut self) {
        self.stream.keep_stop_string();
    }

    /// Whether to spell out special tokens, other than one that ends the reply. Unless this is called, a chat's reply does.
    pub fn show_special_tokens(&mut self, shows: bool) {
        self.shows_special_tokens = shows;
    }

    /// If the next token is one of the model's end tokens, it is text and the reply goes on.
    pub fn spell_end_token(&mut self) {
        self.spells_end_token = true;
    }

    /// The thinking repeated itself exactly, and is closed for that.
    pub fn has_looped(&self) -> bool {
        self.thinking_limit.has_looped()
    }

    /// Keeps the tool calls of a reply in Harmony out of its text, for [`Self::take_calls`].
    pub fn find_calls(&mut self) {
        self.finds_calls = true;
    }

    /// What has come of those calls since the last time.
    pub fn take_calls(&mut self) -> Vec<Piece> {
        self.stream.take_calls()
    }

    /// Lets a caller refuse a prompt before it loads a model or queues a request.
    pub fn check_prompt(prompt: &Prompt, capacity_tokens: usize) -> Result<()> {
        match prompt.tokens.len() {
            0 => Err(Error::EmptyPrompt),
            tokens if tokens > capacity_tokens => Err(Error::PromptTooLong { tokens, capacity_tokens }),
            _ => Ok(()),
        }
    }

    /// Draws from the logits of the last token fed, and returns the text that this settles.
    pub fn accept(&mut self, tokenizer: &Tokenizer, logits: &mut [f32]) -> Result<Delta> {
        if self.stop.is_some() {
            return Ok(Delta::default());
        }
        if self.tokens.is_empty() && tokenizer.speaks_harmony() {
            self.stream.read_harmony(self.finds_calls);
        } else if self.tokens.is_empty() && tokenizer.has_think_tokens() {
            self.stream.expect_think_tokens();
        }
        let thinking = self.thinking();
        self.thinking_limit.steer(tokenizer, thinking, self.tokens.last().copied(), logits);
        let token = self.sampler.sample(logits)?;
        self.tokens.push(token);
        if thinking == Thinking::Open {
            self.thinking_limit.follow(&self.tokens);
        }
        let is_spelled = std::mem::take(&mut self.spells_end_token);
        let ends = tokenizer.end_tokens().contains(&token) && !is_spelled || self.stop_tokens.contains(&token);
        let bytes = tokenizer.reply_bytes(token);
        let mut delta = match tokenizer.added_text(token) {
            _ if ends => Delta::default(),
            Some(text) => self.stream.push_added(text, self.shows_special_tokens || !bytes.is_empty()),
            None => self.stream.push(&bytes),
        };
        self.stop = match self.limit {
            _ if ends => Some(Stop::EndToken),
            _ if self.stream.stopped() => Some(Stop::StopString),
            (most, reason) => (self.tokens.len() == most).then_some(reason),
        };
        if self.stop.is_some() {
            delta.append(&self.stream.finish());
        }
        self.text.append(&delta);
        Ok(delta)
    }

    /// The token to feed next, or `None` once the reply has ended.
    pub fn next_token(&self) -> Option<u32> {
        self.tokens.last().copied().filter(|_| self.stop.is_none())
    }

    /// Every token drawn so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Why the reply ended, once it has.
    pub fn stop(&self) -> Option<Stop> {
        self.stop
    }

    /// Where the reply so far leaves the think block.
    pub fn thinking(&self) -> Thinking {
        self.stream.thinking()
    }

    /// The reply so far. One that has not ended counts as cancelled.
    pub fn into_reply(self) -> Reply {
        let Delta { reasoning, content } = self.text;
        Reply { content, reasoning, tokens: self.tokens, stop: self.stop.unwrap_or(Stop::Cancelled) }
    }
}

/// Tokens fed, and the time that they took with their sampling.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    pub tokens: usize,
    pub time: Duration,
}

impl Pace {
    /// 0 where nothing was fed.
    pub fn tokens_per_s(&self) -> f64 {
        if self.tokens == 0 { 0.0 } else { self.tokens as f64 / self.time.as_secs_f64() }
    }
}

#[derive(Clone, Debug)]
pub struct Completion {
    pub reply: Reply,
    /// The part of the prompt that the sequence already held.
    pub cached_tokens: usize,
    pub prefill: Pace,
    pub decode: Pace,
}

impl Engine {
    /// Replies to `prompt`, reusing whatever start of it `sequence` already holds.
    ///
    /// `on_text` is called after every token, perhaps with no text, and can cancel the reply.
    pub fn generate(
        &mut self,
        sequence: &mut Sequence,
        tokenizer: &Tokenizer,
        prompt: &Prompt,
        request: &Request,
        on_text: impl FnMut(&Delta) -> ControlFlow<()>,
    ) -> Result<Completion> {
        Ok(self.generate_counting_guesses(sequence, tokenizer, prompt, request, on_text)?.0)
    }

    /// The same, with what speculation came to.
    pub fn generate_counting_guesses(
        &mut self,
        sequence: &mut Sequence,
        tokenizer: &Tokenizer,
        prompt: &Prompt,
        request: &Request,
        mut on_text: impl FnMut(&Delta) -> ControlFlow<()>,
    ) -> Result<(Completion, Guesses)> {
        let mut generation = Generation::new(prompt, request, sequence.capacity())?;
        if self.plan().spec().embeds() {
            self.plan().spec().check_generates()?;
        }
        self.claim(sequence)?;
        let forks = tokenizer.forks(&prompt.tokens);
        let mut cached_tokens = sequence.keep_prefix_with_forks(&prompt.tokens, &forks);
        let mut trail = self.disk.as_mut().and_then(|disk| disk.trail(sequence, None));
        if let Some((disk, trail)) = self.disk.as_mut().zip(trail.as_ref()) {
            disk.restore(trail, sequence, &prompt.tokens[..prompt.tokens.len() - 1])?;
            if sequence.tokens().len() != cached_tokens {
                cached_tokens = sequence.keep_prefix_with_forks(&prompt.tokens, &forks);
                sequence.snapshot()?;
            }
        }
        let started = Instant::now();
        let unread = &prompt.tokens[cached_tokens..];
        let delta = generation.accept(tokenizer, self.feed(sequence, unread)?)?;
        let prefill = Pace { tokens: unread.len(), time: started.elapsed() };
        let mut next = on_text(&delta).continue_value().and(generation.next_token());
        if let Some((disk, trail)) = self.disk.as_mut().zip(trail.as_mut()) {
            disk.keep_pages(trail, sequence);
            disk.keep_snapshots(trail, sequence);
        }

        let mut decode = Pace::default();
        let mut guesses = Guesses::default();
        while let Some(token) = next {
            let started = Instant::now();
            let mut showing = Duration::ZERO;
            let mut accepted = Ok(());
            let room = generation.limit.0 - generation.tokens.len() - 1;
            let step = self.reply_step(sequence, token, room, |logits, _| {
                let delta = generation.accept(tokenizer, logits).map_err(|error| accepted = Err(error));
                let drawn_at = Instant::now();
                next = delta.ok().and_then(|delta| on_text(&delta).continue_value()).and(generation.next_token());
                showing += drawn_at.elapsed();
                next.map_or(Drawn::End, Drawn::Token)
            })?;
            accepted?;
            decode.tokens += 1 + step.accepted_tokens;
            decode.time += started.elapsed() - showing;
            guesses += step;
            if let Some((disk, trail)) = self.disk.as_mut().zip(trail.as_mut()) {
                disk.keep_pages(trail, sequence);
            }
        }
        if generation.has_looped() {
            log::warn!("the thinking repeated itself, so it was closed");
        }
        Ok((Completion { reply: generation.into_reply(), cached_tokens, prefill, decode }, guesses))
    }
}
