//! A model that guesses: a small one with the same tokens, or a hybrid's prediction layer.
//!
//! It has one cache, which follows whichever conversation guessed last. A guess need not be exact, so that cache may start
//! anywhere in the conversation.

use std::sync::Arc;

use candle_core::Result;
use tare_backends::{Cpu, Feed, Keep, Model, Runner, Threads};
use tare_cpu::Isa;
use tare_formats::Weights;
use tare_models::image_ids::is_image;
use tare_plan::DrafterPlan;
use tare_state::Sequence;

use crate::packing::{Arrival, Packing};

/// A draft model that is further behind than this starts again, from so many tokens back.
const CATCH_UP_TOKENS: usize = 512;

pub(super) struct Drafter {
    model: Arc<Model>,
    runner: Runner,
    sequence: Sequence,
    /// The position in the conversation of the sequence's first token.
    start: usize,
    /// The sequence's tokens that were the conversation's, and not guesses.
    known_tokens: usize,
    logits: Vec<f32>,
    chunk_tokens: usize,
    /// For a prediction layer: the length of a state, and the states that go with the tokens after the known ones.
    hidden: usize,
    states: Vec<f32>,
    /// What it is about to read.
    unread: Vec<u32>,
}

/// The model that is guessed for, as it was loaded.
pub(crate) struct Host<'a> {
    pub model: &'a Model,
    pub weights: &'a Weights,
    pub arrival: Arrival,
    pub isa: Isa,
    /// The threads of the CPU kernels, if any step runs on them.
    pub threads: Option<Threads>,
}

impl Drafter {
    pub fn load(plan: &DrafterPlan, host: Host, packing: &mut Packing) -> crate::error::Result<Self> {
        let (weights, arrival) = if plan.is_predictor {
            (host.weights.predictor()?, host.arrival)
        } else {
            let own = Weights::map(&plan.spec)?;
            let arrival = Arrival::of(plan.spec.has_interleaved_weights(), host.arrival.packs());
            (arrival.ready(&own, |tensor| tensor.role.is_resident())?, arrival)
        };
        let model = Arc::new(arrival.model(&plan.steps, &weights)?.sharing_with(host.model));
        let threads = host.threads.map_or_else(|| Threads::start(plan.settings.threads), Ok)?;
        packing.add(arrival, &model, &plan.matrices(), host.isa, &threads)?;
        let backend = Cpu::new(model.clone(), host.isa, &plan.scratch, threads)?;
        let states = plan.steps.model.states.iter().map(|state| (state.memory, None));
        Ok(Self {
            model,
            runner: Runner::new(plan.steps.clone(), Box::new(backend)),
            sequence: Sequence::new(states, &plan.settings)?,
            start: 0,
            known_tokens: 0,
            logits: vec![0.0; plan.scratch.logits],
            chunk_tokens: plan.scratch.rows,
            hidden: if plan.is_predictor { plan.steps.model.shape.hidden } else { 0 },
            states: Vec::with_capacity(plan.state_words[1]),
            unread: Vec::with_capacity(plan.scratch.rows),
        })
    }

    pub fn is_predictor(&self) -> bool {
        self.hidden > 0
    }

    /// How many of its known tokens a conversation has too.
    fn shared_with(&self, tokens: &[u32]) -> usize {
        self.sequence.shared_with(tokens.get(self.start..).unwrap_or(&[])).min(self.known_tokens)
    }

    fn restart(&mut self, start: usize) {
        self.sequence.truncate(0);
        self.states.clear();
        self.known_tokens = 0;
        self.start = start;
    }

    /// For a prediction layer: takes the states of a conversation's last tokens. It reads them once it has a chunk.
    pub fn follow(&mut self, tokens: &[u32], states: &[f32]) -> Result<()> {
        let first = tokens.len() - states.len() / self.hidden;
        let shared = self.shared_with(&tokens[..=first]);
        if shared < self.known_tokens {
            self.states.clear();
        }
        self.known_tokens = shared;
        self.sequence.truncate(shared);
        // A state goes with the token after its own.
        match (first + 1).checked_sub(self.start + shared) {
            // Where a conversation goes another way, the state before its first new token is lost.
            Some(due) if due <= self.states.len() / self.hidden + 1 && due <= self.chunk_tokens => {
                self.states.resize(due * self.hidden, 0.0);
            }
            _ => self.restart(first + 1),
        }
        for state in states.chunks_exact(self.hidden) {
            if self.states.len() == self.chunk_tokens * self.hidden {
                self.read(tokens[self.start + self.known_tokens..][..self.chunk_tokens].iter().copied())?;
                self.known_tokens += self.chunk_tokens;
            }
            self.states.extend(state);
        }
        Ok(())
    }

    /// Reads what it lacks of a conversation that is `held` and then `next`. Returns whether it can guess from there.
    pub fn catch_up(&mut self, held: &[u32], next: u32) -> Result<bool> {
        let mut kept = self.shared_with(held);
        if self.is_predictor() {
            let rows = self.states.len() / self.hidden;
            if rows == 0 || kept < self.known_tokens || self.start + kept + rows != held.len() + 1 {
                return Ok(false);
            }
            self.sequence.truncate(kept);
        } else {
            // Guesses that were right need not be read again.
            kept = self.sequence.reusable(self.sequence.shared_with(held.get(self.start..).unwrap_or(&[])));
            self.sequence.truncate(kept);
            let capacity = self.sequence.capacity();
            let is_near = (self.start + kept..self.start + kept + CATCH_UP_TOKENS).contains(&held.len());
            if !is_near || held.len() - self.start >= capacity || kept == 0 {
                self.restart(held.len().saturating_sub(CATCH_UP_TOKENS.min(capacity - capacity.div_ceil(4))));
            }
            if !self.sequence.can_resume() {
                self.sequence.rewind()?;
            }
        }
        let unread = &held[self.start + self.sequence.tokens().len()..];
        let (chunks, rest) = unread.split_at(unread.len() / self.chunk_tokens * self.chunk_tokens);
        chunks.chunks(self.chunk_tokens).try_for_each(|chunk| self.read(chunk.iter().copied()))?;
        self.read(rest.iter().copied().chain([next]))?;
        self.known_tokens = self.sequence.tokens().len();
        self.sequence.snapshot().and(Ok(true))
    }

    /// Reads its own guess, to guess further. Returns whether it had room.
    pub fn go_on(&mut self, guess: u32) -> Result<bool> {
        if self.sequence.tokens().len() == self.sequence.capacity() {
            return Ok(false);
        } else if self.is_predictor() {
            self.runner.states(&self.model, &mut self.states)?;
        }
        self.read([guess].into_iter()).and(Ok(true))
    }

    /// The likeliest next token of the first `vocab`, and its probability.
    pub fn guess(&mut self, vocab: usize) -> Result<(u32, f32)> {
        self.runner.logits(0, &mut self.logits)?;
        let logits = &self.logits[..vocab.min(self.logits.len())];
        let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let token = logits.iter().position(|&logit| logit == top).unwrap_or(0);
        // The tail changes too little to be worth its exponentials.
        let total: f32 = logits.iter().filter(|&&logit| logit > top - 8.0).map(|logit| (logit - top).exp()).sum();
        Ok((token as u32, 1.0 / total.max(1.0)))
    }

    fn read(&mut self, tokens: impl Iterator<Item = u32>) -> Result<()> {
        // The model's embedding may have more padding than this one.
        let last = self.logits.len() as u32 - 1;
        self.unread.clear();
        self.unread.extend(tokens.map(|id| if is_image(id) { id } else { id.min(last) }));
        let feed = Feed { sequence: &mut self.sequence, tokens: &self.unread };
        let passed = self.runner.pass_given(&mut [feed], Keep::Last, &self.states);
        self.states.clear();
        passed
    }

    /// Makes all of its memory resident, to measure it.
    pub fn fill(&mut self) -> Result<()> {
        self.restart(0);
        while let room @ 1.. = self.chunk_tokens.min(self.sequence.capacity() - self.sequence.tokens().len()) {
            self.states.resize(room * self.hidden, 1.0);
            self.read(std::iter::repeat_n(0, room))?;
        }
        self.sequence.snapshot().and_then(|()| self.guess(1)).map(drop)
    }
}
