//! Writes one reply from start to end.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use tare_state::Sequence;
use tare_text::{Delta, Prompt, Tokenizer};

use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::reply::generation::{Generation, Reply, Request};
use crate::reply::verify::{Drawn, Guesses};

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
        if !prompt.images.is_empty() && self.sight.is_none() {
            return Err(Error::NoTower);
        }
        self.claim(sequence)?;
        sequence.set_images(&prompt.images);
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
        let mut next = if on_text(&delta).is_continue() { generation.next_token() } else { None };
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
            let room = generation.tokens_left() - 1;
            let step = self.reply_step(sequence, token, room, |logits, _| {
                match generation.accept(tokenizer, logits) {
                    Ok(delta) => {
                        let drawn_at = Instant::now();
                        next = if on_text(&delta).is_continue() { generation.next_token() } else { None };
                        showing += drawn_at.elapsed();
                    }
                    Err(error) => {
                        accepted = Err(error);
                        next = None;
                    }
                }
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
