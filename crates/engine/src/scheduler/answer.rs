//! The task that most programs want: a reply, sampled as a request says.

use std::ops::ControlFlow;
use std::sync::Arc;

use tare_models::image_ids::ImageSpan;
use tare_text::{Delta, Prompt, Tokenizer};

use super::task::{Reuse, Task};
use crate::error::{Error, Result};
use crate::reply::generation::{Drawing, Generation, Reply, Request};
use crate::reply::verify::Guesses;

pub struct Answer<'a> {
    label: usize,
    tokenizer: &'a Tokenizer,
    prompt: Prompt,
    forks: Vec<usize>,
    generation: Generation,
    cached_tokens: usize,
    guesses: Guesses,
    /// Settled since [`Self::take_text`] was last called.
    text: Delta,
    failure: Option<Arc<Error>>,
}

impl<'a> Answer<'a> {
    /// `label` is the caller's own, to tell its answers apart. `capacity_tokens` is the engine's context.
    pub fn new(
        label: usize,
        tokenizer: &'a Tokenizer,
        prompt: Prompt,
        request: &Request,
        capacity_tokens: usize,
    ) -> Result<Self> {
        let generation = Generation::new(&prompt, request, capacity_tokens)?;
        let forks = tokenizer.forks(&prompt.tokens);
        Ok(Self {
            label,
            tokenizer,
            prompt,
            forks,
            generation,
            cached_tokens: 0,
            guesses: Guesses::default(),
            text: Delta::default(),
            failure: None,
        })
    }

    pub fn label(&self) -> usize {
        self.label
    }

    /// The part of the prompt that was not read again.
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens
    }

    pub fn guesses(&self) -> Guesses {
        self.guesses
    }

    /// The text that has been settled since this was last called, for streaming.
    pub fn take_text(&mut self) -> Delta {
        std::mem::take(&mut self.text)
    }

    /// The whole reply. One that has not ended counts as cancelled.
    pub fn into_reply(self) -> Result<Reply, Arc<Error>> {
        self.failure.map_or_else(|| Ok(self.generation.into_reply()), Err)
    }
}

impl Task for Answer<'_> {
    fn prompt(&self) -> &[u32] {
        &self.prompt.tokens
    }

    fn images(&self) -> &[ImageSpan] {
        &self.prompt.images
    }

    fn draw(&mut self, logits: &mut [f32]) -> Option<u32> {
        match self.generation.accept(self.tokenizer, logits) {
            Ok(delta) => self.text.append(&delta),
            Err(error) => self.fail(Arc::new(error)),
        }
        if self.failure.is_none() { self.generation.next_token() } else { None }
    }

    fn drawing(&mut self) -> Option<Drawing<'_>> {
        self.generation.drawing(self.tokenizer)
    }

    fn count_guesses(&mut self, guesses: Guesses) {
        self.guesses += guesses;
    }

    fn fail(&mut self, error: Arc<Error>) {
        self.failure = Some(error);
    }

    fn reuse(&self) -> Reuse<'_> {
        Reuse { forks: &self.forks, ..Reuse::default() }
    }

    fn begin(&mut self, cached_tokens: usize) -> ControlFlow<()> {
        self.cached_tokens = cached_tokens;
        ControlFlow::Continue(())
    }
}
