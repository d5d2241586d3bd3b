//! A cache that tasks use in turn, and how much of it the next one keeps.
//!
//! Attention's rounding depends on where a prompt is cut. So the cuts depend only on positions, never on the load, and a
//! prefix is kept in a way that repeats a fresh run's bits wherever that costs little.

use std::sync::Arc;

use tare_backends::{Feed, exact_prefix};
use tare_state::Sequence;

use super::task::Task;
use crate::error::Error;

pub(super) struct Slot<T> {
    pub sequence: Sequence,
    pub task: Option<T>,
    /// What the task has drawn and the sequence does not hold yet.
    drawn: Option<u32>,
    /// The length of the latest prompt, and of the part that the conversation's next prompt will start with.
    prompt_tokens: usize,
    lasting_tokens: usize,
    /// What that prompt ended in; empty if it was not read to its end.
    prompt_logits: Vec<f32>,
    salt: Option<String>,
    /// The number of the pass that it was last in. 0, which sorts first, if its task has been in none.
    pub last_pass: u64,
}

/// The free slot that holds most of the task's prompt, unless taking it would throw away much more than it saves. Then it
/// is the slot that has been unused longest.
pub(super) fn choose<T: Task>(slots: &[Slot<T>], task: &T) -> Option<usize> {
    let free = || (0..slots.len()).filter(|&index| slots[index].task.is_none());
    let kept = free().map(|index| (slots[index].reusable(task), index));
    let worthwhile = kept.filter(|&(kept, index)| kept > 0 && 2 * kept >= slots[index].lasting_tokens).max();
    worthwhile.map(|(_, index)| index).or_else(|| free().min_by_key(|&index| slots[index].last_pass))
}

impl<T: Task> Slot<T> {
    pub fn new(sequence: Sequence) -> Self {
        Self {
            sequence,
            task: None,
            drawn: None,
            prompt_tokens: 0,
            lasting_tokens: 0,
            prompt_logits: Vec::new(),
            salt: None,
            last_pass: 0,
        }
    }

    pub fn is_reading_prompt(&self) -> bool {
        self.sequence.tokens().len() < self.prompt_tokens
    }

    fn may_share(&self, task: &T) -> bool {
        let reuse = task.reuse();
        !reuse.afresh && reuse.salt == self.salt.as_deref()
    }

    /// The tokens that it would keep for a task.
    fn reusable(&self, task: &T) -> usize {
        self.sequence.reusable(self.wanted_prefix(task))
    }

    fn wanted_prefix(&self, task: &T) -> usize {
        let prompt = task.prompt();
        let shared = self.sequence.shared_with(prompt);
        if !self.may_share(task) {
            0
        } else if shared == prompt.len() && shared == self.prompt_tokens && !self.prompt_logits.is_empty() {
            // The same prompt again.
            shared
        } else if shared >= self.lasting_tokens && prompt.len() > self.prompt_tokens {
            // The same conversation, a turn later.
            shared.min(prompt.len() - 1)
        } else if !self.sequence.recurrent_layers().is_empty() {
            // It can go back only to a snapshot, where a fresh run is cut too.
            shared.min(prompt.len() - 1)
        } else {
            exact_prefix(shared, prompt.len())
        }
    }

    /// Starts a task whose prompt is not empty, after that many passes, and returns it if that also ends it.
    pub fn begin(&mut self, mut task: T, passes: u64) -> Option<T> {
        let cached_tokens = self.reusable(&task);
        if task.begin(cached_tokens).is_break() {
            return Some(task);
        }
        if !self.may_share(&task) {
            self.sequence.truncate(0);
        }
        self.sequence.start_prompt(task.prompt(), cached_tokens, task.reuse().forks);
        self.prompt_tokens = task.prompt().len();
        self.lasting_tokens = self.prompt_tokens.saturating_sub(task.reuse().passing_tokens);
        self.salt = task.reuse().salt.map(String::from);
        self.task = Some(task);
        if cached_tokens == self.prompt_tokens {
            self.last_pass = passes;
            return self.fed(&mut self.prompt_logits.clone());
        }
        self.prompt_logits.clear();
        self.last_pass = 0;
        None
    }

    /// The prompt up to the next multiple of `chunk` or the next snapshot, or else the token last drawn. `None` if it has no task.
    pub fn feed(&mut self, chunk: usize) -> Option<Feed<'_>> {
        let task = self.task.as_ref()?;
        let held = self.sequence.tokens().len();
        let stop = self.sequence.next_fork().unwrap_or(usize::MAX).min(self.prompt_tokens);
        let tokens = match self.is_reading_prompt() {
            true => &task.prompt()[held..(held + 1).next_multiple_of(chunk).min(stop)],
            false => self.drawn.as_slice(),
        };
        Some(Feed { sequence: &mut self.sequence, tokens })
    }

    /// Takes the logits that [`Self::feed`] led to, and returns the task if they end it.
    pub fn fed(&mut self, logits: &mut [f32]) -> Option<T> {
        let held = self.sequence.tokens().len();
        let task = self.task.as_mut()?;
        if held < self.prompt_tokens {
            task.advance(held);
            return None;
        } else if held == self.prompt_tokens {
            logits.clone_into(&mut self.prompt_logits);
        }
        self.drawn = task.draw(logits);
        self.task.take_if(|_| self.drawn.is_none())
    }

    /// Ends the task after a failed pass, which may have left anything in the cache.
    pub fn fail(&mut self, error: Arc<Error>) -> Option<T> {
        self.sequence.truncate(0);
        let mut task = self.task.take()?;
        task.fail(error);
        Some(task)
    }
}
