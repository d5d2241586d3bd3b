//! A cache that requests use in turn, and how much of it the next one keeps.
//!
//! Attention's rounding depends on where a prompt is cut. So the cuts depend only on positions, never on the load,
//! and a prefix is kept in a way that repeats a fresh run's bits wherever that costs little.

use std::time::{Duration, Instant};

use tare_engine::{Feed, Sequence};

use super::reply::Reply;
use crate::job::{Event, Failure, Job};
use crate::journal::Journal;
use crate::model::{Model, SlotLedger};

/// Attention works in tiles of this many tokens, so a cut between tiles changes nothing.
const TILE_TOKENS: usize = 32;
/// Fewer tokens than this would be attended singly, as they are not in a fresh run.
const TAIL_TOKENS: usize = 8;
/// Reading a prompt is logged this often, and also after each quarter of one that has [`LONG_PROMPT_TOKENS`].
const PROGRESS_TIME: Duration = Duration::from_secs(5);
const LONG_PROMPT_TOKENS: usize = 2048;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Prefill,
    Decode,
}

pub struct Slot {
    sequence: Sequence,
    /// The length of the latest prompt, and of its lasting part.
    prompt_tokens: usize,
    lasting_tokens: usize,
    /// What that prompt ended in; empty if it was not read to its end.
    prompt_logits: Vec<f32>,
    cache_salt: Option<String>,
    /// `None`, which sorts first, for a slot that was never used or a request that has had no step.
    pub last_fed: Option<Instant>,
    running: Option<Running>,
}

struct Running {
    job: Job,
    reply: Reply,
    last_sent: Instant,
    /// When the prompt's progress was last logged, and the tokens then held.
    logged: (Instant, usize),
}

/// The free slot that holds most of the job's prompt, unless taking it would throw away much more than it saves.
/// Then it is the slot that has been unused longest.
pub fn choose(slots: &[Slot], job: &Job) -> Option<usize> {
    let free = || (0..slots.len()).filter(|&index| slots[index].is_free());
    let kept = free().map(|index| (slots[index].reusable(job), index));
    let worthwhile = kept.filter(|&(kept, index)| kept > 0 && 2 * kept >= slots[index].lasting_tokens).max();
    worthwhile.map(|(_, index)| index).or_else(|| free().min_by_key(|&index| slots[index].last_fed))
}

impl Slot {
    pub fn new(sequence: Sequence) -> Self {
        Self {
            sequence,
            prompt_tokens: 0,
            lasting_tokens: 0,
            prompt_logits: Vec::new(),
            cache_salt: None,
            last_fed: None,
            running: None,
        }
    }

    pub fn is_free(&self) -> bool {
        self.running.is_none()
    }

    pub fn is_abandoned(&self) -> bool {
        self.running.as_ref().is_some_and(|running| running.job.events.is_closed())
    }

    /// How long the reply has waited for its client to read.
    pub fn paused_for(&self) -> Duration {
        let paused = self.running.as_ref().filter(|running| running.job.events.capacity() == 0);
        paused.map_or(Duration::ZERO, |running| running.last_sent.elapsed())
    }

    /// `None` if the slot has nothing to feed, or no one to take the result.
    pub fn phase(&self) -> Option<Phase> {
        let events = &self.running.as_ref()?.job.events;
        let phase = if self.prompt_logits.is_empty() { Phase::Prefill } else { Phase::Decode };
        (events.capacity() > 0 && !events.is_closed()).then_some(phase)
    }

    fn reusable(&self, job: &Job) -> usize {
        let prompt = &job.input.prompt.tokens;
        let shared = self.sequence.tokens().iter().zip(prompt).take_while(|(held, wanted)| held == wanted).count();
        if job.rules.afresh || job.rules.cache_salt != self.cache_salt {
            0
        } else if shared == prompt.len() && shared == self.prompt_tokens && !self.prompt_logits.is_empty() {
            // The same prompt again.
            shared
        } else if shared >= self.lasting_tokens && prompt.len() > self.prompt_tokens {
            // The same conversation, a turn later.
            shared.min(prompt.len() - 1)
        } else {
            shared.min(prompt.len().saturating_sub(TAIL_TOKENS)) / TILE_TOKENS * TILE_TOKENS
        }
    }

    pub fn begin(&mut self, model: &Model, job: Job) {
        let cached = self.sequence.reusable(self.reusable(&job));
        let reply = match Reply::new(model, &job, cached) {
            Ok(reply) => reply,
            Err(failure) => {
                model.metrics.failed.inc();
                return drop(job.events.try_send(Err(failure)));
            }
        };
        (self.prompt_tokens, self.lasting_tokens) = (job.input.prompt.tokens.len(), job.input.lasting_tokens);
        model.metrics.prompt_tokens.inc_by(self.prompt_tokens as u64);
        model.metrics.cached_tokens.inc_by(cached as u64);
        self.sequence.truncate(cached);
        self.last_fed = None;
        self.cache_salt.clone_from(&job.rules.cache_salt);
        self.running = Some(Running { job, reply, last_sent: Instant::now(), logged: (Instant::now(), cached) });
        if cached == self.prompt_tokens {
            self.fed(model, &mut self.prompt_logits.clone());
        } else {
            self.prompt_logits.clear();
        }
    }

    /// The prompt up to the next multiple of `chunk`, or else the token last drawn.
    pub fn feed(&mut self, chunk: usize) -> Option<Feed<'_>> {
        let (running, held) = (self.running.as_ref()?, self.sequence.tokens().len());
        let tokens = match held < self.prompt_tokens {
            true => &running.job.input.prompt.tokens[held..(held + 1).next_multiple_of(chunk).min(self.prompt_tokens)],
            false => std::slice::from_ref(running.reply.last_token()?),
        };
        Some(Feed { sequence: &mut self.sequence, tokens })
    }

    /// Takes the logits that [`Self::feed`] led to.
    pub fn fed(&mut self, model: &Model, logits: &mut [f32]) {
        self.last_fed = Some(Instant::now());
        let held = self.sequence.tokens().len();
        let Some(running) = self.running.as_mut().filter(|_| held >= self.prompt_tokens) else { return };
        if held == self.prompt_tokens {
            logits.clone_into(&mut self.prompt_logits);
            model.metrics.first_token.observe(running.job.submitted.elapsed().as_secs_f64());
        }
        let event = running.reply.draw(model, &running.job, logits);
        self.send(model, event);
    }

    pub fn log_progress(&mut self, model: &Model, journal: &Journal) {
        let (held, whole) = (self.sequence.tokens().len(), self.prompt_tokens);
        let Some(running) = self.running.as_mut().filter(|_| held < whole) else { return };
        let (since, read) = (running.logged.0.elapsed(), held - running.logged.1);
        if since >= PROGRESS_TIME || whole >= LONG_PROMPT_TOKENS && 4 * read >= whole {
            let (percent, rate) = (100 * held / whole, read as f64 / since.as_secs_f64());
            journal.line(format!("{}: prompt progress {percent}%, {held} of {whole} tokens at {rate:.0}/s", model.id));
            running.logged = (Instant::now(), held);
        }
    }

    fn send(&mut self, model: &Model, event: Event) {
        let Some(running) = &mut self.running else { return };
        let is_last = event.as_ref().map_or(true, |progress| progress.ending.is_some());
        model.metrics.failed.inc_by(event.is_err().into());
        // A slot is stepped only when there is room, so this fails only for a client that has left.
        let _ = running.job.events.try_send(event);
        running.last_sent = Instant::now();
        if is_last {
            self.release();
        }
    }

    /// Ends the request, and keeps its tokens for the next.
    pub fn release(&mut self) {
        self.running = None;
        self.last_fed = Some(Instant::now());
    }

    /// Ends the request after a failed step, which may have left anything in the cache.
    pub fn spoil(&mut self, model: &Model, failure: Failure) {
        self.sequence.truncate(0);
        self.send(model, Err(failure));
    }

    pub fn ledger(&self) -> SlotLedger {
        let layers = self.sequence.ledger();
        SlotLedger {
            busy: !self.is_free(),
            tokens: self.sequence.tokens().len(),
            used_bytes: layers.iter().map(|layer| layer.used_bytes).sum(),
            allocated_bytes: layers.iter().map(|layer| layer.allocated_bytes).sum(),
        }
    }
}
