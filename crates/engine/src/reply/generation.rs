//! One reply in the making: from a row of logits to a token and the text that it settles.

use serde::Serialize;
use tare_text::{Delta, Piece, Prompt, ReplyStream, Thinking, Tokenizer};

use crate::error::{Error, Result};
use crate::grammar::constraint::Constraint;
use crate::reply::logprobs::{Logprobs, Unchanged};
use crate::reply::sample::{Sampler, Sampling};
use crate::reply::thinking::ThinkingLimit;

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
    /// One for each token, if [`Sampling::top_logprobs`] asks for them, but for those that have been taken already.
    pub logprobs: Vec<Logprobs>,
}

/// A reply in the making. It takes a row of logits at a time and owns no cache, so that many can share a batch.
pub struct Generation {
    sampler: Sampler,
    stream: ReplyStream,
    text: Delta,
    tokens: Vec<u32>,
    /// How many tokens may be drawn, and what sets that limit.
    most_tokens: usize,
    limit: Stop,
    min_tokens: usize,
    constraint: Option<Constraint>,
    skips_grammar: bool,
    top_logprobs: Option<usize>,
    logprobs: Vec<Logprobs>,
    stop: Option<Stop>,
    stop_tokens: Vec<u32>,
    thinking_limit: ThinkingLimit,
    shows_special_tokens: bool,
    spells_end_token: bool,
    finds_calls: bool,
    /// What a [`Drawing`] has left for the next call of [`Self::accept`].
    drawn_ahead: Option<Result<u32>>,
}

/// The part of [`Generation::accept`] that goes through all the logits, for any thread to do just before that call.
pub struct Drawing<'a> {
    generation: &'a mut Generation,
    tokenizer: &'a Tokenizer,
}

impl Drawing<'_> {
    pub(crate) fn run(&mut self, logits: &mut [f32]) {
        self.generation.drawn_ahead = Some(self.generation.draw(self.tokenizer, logits));
    }
}

impl Generation {
    /// Fails on a prompt that is empty, or longer than a cache of `capacity_tokens`.
    pub fn new(prompt: &Prompt, request: &Request, capacity_tokens: usize) -> Result<Self> {
        Self::check_prompt(prompt, capacity_tokens)?;
        // The last token drawn is never fed, so it needs no room.
        let room = capacity_tokens - prompt.tokens.len() + 1;
        let (most_tokens, limit) = match request.max_tokens {
            Some(most) if most <= room => (most, Stop::MaxTokens),
            _ => (room, Stop::ContextFull),
        };
        let sampling = &request.sampling;
        Ok(Self {
            sampler: Sampler::new(sampling, &prompt.tokens)?,
            min_tokens: sampling.min_tokens,
            constraint: sampling.grammar.as_ref().map(|grammar| grammar.constraint(prompt.thinking)).transpose()?,
            skips_grammar: false,
            top_logprobs: sampling.top_logprobs,
            logprobs: Vec::new(),
            stream: ReplyStream::new(prompt.thinking, &request.stop),
            text: Delta::default(),
            tokens: Vec::new(),
            most_tokens,
            limit,
            stop: (most_tokens == 0).then_some(Stop::MaxTokens),
            stop_tokens: Vec::new(),
            thinking_limit: ThinkingLimit::new(prompt.thinking_tokens),
            shows_special_tokens: prompt.is_chat,
            spells_end_token: false,
            finds_calls: false,
            drawn_ahead: None,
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

    /// The grammar neither holds nor follows the next token.
    pub fn skip_grammar(&mut self) {
        self.skips_grammar = true;
    }

    /// The log probabilities of the tokens drawn since the last time.
    pub fn take_logprobs(&mut self) -> Vec<Logprobs> {
        std::mem::take(&mut self.logprobs)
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

    /// For [`crate::Task::drawing`]. A reply's first token has none. Nor has a reply with a grammar: the allocator keeps a
    /// reserve for each thread that has worked on one, and the plan counts one thread.
    pub fn drawing<'a>(&'a mut self, tokenizer: &'a Tokenizer) -> Option<Drawing<'a>> {
        if self.tokens.is_empty() || self.stop.is_some() || self.constraint.is_some() {
            return None;
        }
        Some(Drawing { generation: self, tokenizer })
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
        let token = match self.drawn_ahead.take() {
            Some(drawn) => drawn?,
            None => self.draw(tokenizer, logits)?,
        };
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
        if ends {
            self.stop = Some(Stop::EndToken);
        } else if self.stream.stopped() {
            self.stop = Some(Stop::StopString);
        } else if self.tokens_left() == 0 {
            self.stop = Some(self.limit);
        }
        let skips_grammar = std::mem::take(&mut self.skips_grammar);
        if self.stop.is_some() {
            delta.append(&self.stream.finish());
        } else if let Some(constraint) = &mut self.constraint
            && !skips_grammar
        {
            constraint.follow(token, [thinking, self.stream.thinking()], &delta.content)?;
        }
        self.text.append(&delta);
        Ok(delta)
    }

    /// Rules out the tokens that may not come next, and samples from the rest.
    fn draw(&mut self, tokenizer: &Tokenizer, logits: &mut [f32]) -> Result<u32> {
        let thinking = self.thinking();
        let changing = self.sampler.changed_tokens().chain(tokenizer.think_end_token());
        let unchanged = self.top_logprobs.map(|count| Unchanged::of(logits, count, changing));
        self.sampler.add_biases(logits);
        if self.tokens.len() < self.min_tokens {
            for &end in tokenizer.end_tokens().iter().chain(&self.stop_tokens) {
                if let Some(logit) = logits.get_mut(end as usize) {
                    *logit = f32::NEG_INFINITY;
                }
            }
        }
        if let Some(constraint) = &mut self.constraint
            && !self.skips_grammar
        {
            constraint.mask(logits, thinking)?;
        }
        self.thinking_limit.steer(tokenizer, thinking, self.tokens.last().copied(), logits);
        let token = self.sampler.sample_biased(logits)?;
        if let Some(unchanged) = unchanged {
            self.logprobs.push(unchanged.with_drawn(logits, token));
        }
        Ok(token)
    }

    pub(crate) fn tokens_left(&self) -> usize {
        self.most_tokens - self.tokens.len()
    }

    /// The token to feed next, or `None` once the reply has ended.
    pub fn next_token(&self) -> Option<u32> {
        if self.stop.is_some() { None } else { self.tokens.last().copied() }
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
        Reply {
            content,
            reasoning,
            tokens: self.tokens,
            stop: self.stop.unwrap_or(Stop::Cancelled),
            logprobs: self.logprobs,
        }
    }
}
