//! A sequence that tasks use in turn, and what it is fed next.
//!
//! Attention's rounding depends on where a prompt is cut. So the cuts depend only on positions, never on the load, and a
//! prefix is kept in a way that repeats a fresh run's bits wherever that costs little.

use std::sync::Arc;

use tare_backends::{Feed, exact_prefix};
use tare_state::{Fork, Pool, Prefix, Sequence, Trail};

use super::task::{Output, Task};
use crate::reply::generation::Drawing;

pub(super) struct Slot<T> {
    pub sequence: Sequence,
    pub task: Option<T>,
    pub pages: Pages,
    /// The prompt, and then what the task has drawn. The sequence holds a start of it.
    pub script: Vec<u32>,
    /// The length of the latest prompt, and of the part that the conversation's next prompt will start with.
    pub prompt_tokens: usize,
    lasting_tokens: usize,
    /// What that prompt ended in; empty if it was not read to its end.
    pub prompt_logits: Vec<f32>,
    pub salt: Option<String>,
    /// Where the latest prompt has snapshots, or is to get them.
    pub forks: Vec<Fork>,
    pub trail: Option<Trail>,
    /// Tasks are numbered as they get slots.
    pub number: u64,
    /// The number of the pass that it was last in. 0, which sorts first, if its task has been in none.
    pub last_pass: u64,
}

/// How a slot stands with the pool.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pages {
    /// It has no task, or its task has had to give its pages up.
    Released,
    Held,
    /// Its reply needs one more than it holds.
    Short,
}

/// The most of what a prompt shares with another sequence that it can take over.
pub(super) fn wanted_prefix(pool: &Pool, shared: usize, length: usize) -> usize {
    if pool.has_own_cuts() { shared.min(length - 1) } else { exact_prefix(shared, length) }
}

pub(super) fn may_reuse(task: &impl Task) -> bool {
    !task.reuse().afresh && task.output() != Output::EveryToken
}

impl<T: Task> Slot<T> {
    pub fn new(sequence: Sequence) -> Self {
        Self {
            sequence,
            task: None,
            pages: Pages::Released,
            script: Vec::new(),
            prompt_tokens: 0,
            lasting_tokens: 0,
            prompt_logits: Vec::new(),
            salt: None,
            forks: Vec::new(),
            trail: None,
            number: 0,
            last_pass: 0,
        }
    }

    pub fn held_tokens(&self) -> usize {
        self.sequence.tokens().len()
    }

    /// Whether it is in its prompt, or is reading its reply again.
    pub fn is_reading(&self) -> bool {
        self.held_tokens() < self.prompt_tokens || self.held_tokens() + 1 < self.script.len()
    }

    /// Whether it needs the logits of every token that it is fed next.
    pub fn is_scoring(&self) -> bool {
        self.script.len() == self.prompt_tokens
            && self.task.as_ref().is_some_and(|it| it.output() == Output::EveryToken)
    }

    /// Whether it has read a part of an image, whose rows the engine must then keep.
    pub fn is_within_image(&self) -> bool {
        let spans = self.sequence.images();
        let next = spans.iter().find(|span| span.places().end > self.held_tokens());
        next.is_some_and(|span| span.view > 0 || span.places().start < self.held_tokens())
    }

    pub fn wants_state(&self) -> bool {
        self.task.as_ref().is_some_and(|task| task.output() == Output::State)
    }

    pub fn is_ready(&self) -> bool {
        self.task.as_ref().is_some_and(Task::is_ready)
    }

    pub fn can_advance(&self) -> bool {
        self.pages == Pages::Held && self.is_ready()
    }

    /// What its own sequence offers a new task.
    pub fn own_prefix(&self, pool: &Pool, task: &T) -> Prefix {
        let prompt = task.prompt();
        let shared = self.sequence.shared_with(prompt);
        let is_same_again = shared == prompt.len() && shared == self.prompt_tokens && !self.prompt_logits.is_empty();
        let wanted = if !may_reuse(task) || task.reuse().salt != self.salt.as_deref() {
            0
        } else if is_same_again && task.output() == Output::LastToken {
            shared
        } else if shared >= self.lasting_tokens && prompt.len() > self.prompt_tokens {
            // The same conversation, a turn later.
            shared.min(prompt.len() - 1)
        } else if pool.has_fixed_state() {
            shared.min(prompt.len() - 1)
        } else {
            exact_prefix(shared, prompt.len())
        };
        pool.own_prefix(&self.sequence, wanted)
    }

    /// Whether keeping so many tokens saves about as much as it throws away of the conversation that is here.
    pub fn is_worth_taking(&self, kept_tokens: usize) -> bool {
        kept_tokens > 0 && 2 * kept_tokens >= self.lasting_tokens
    }

    pub fn assign(&mut self, task: T, number: u64) {
        task.prompt().clone_into(&mut self.script);
        let mut images = task.images().to_vec();
        let salt = task.reuse().salt.map(Arc::from);
        for span in &mut images {
            span.salt = salt.clone();
        }
        self.sequence.set_images(&images);
        self.prompt_tokens = self.script.len();
        self.lasting_tokens = self.prompt_tokens.saturating_sub(task.reuse().passing_tokens);
        self.salt = task.reuse().salt.map(String::from);
        self.number = number;
        self.last_pass = 0;
        self.task = Some(task);
    }

    /// The first snapshot that is still to be taken.
    pub fn next_fork(&self) -> Option<usize> {
        self.forks.iter().map(|fork| fork.position).filter(|&position| position > self.held_tokens()).min()
    }

    /// What it lacks of the script, up to the next multiple of `chunk` or the next snapshot.
    pub fn feed(&mut self, chunk: usize) -> Feed<'_> {
        let held = self.held_tokens();
        let stop = self.next_fork().unwrap_or(usize::MAX).min(self.script.len());
        Feed { sequence: &mut self.sequence, tokens: &self.script[held..(held + 1).next_multiple_of(chunk).min(stop)] }
    }

    /// Its task's, if the row that it was just fed for is one to draw a later token of the reply from.
    pub fn drawing(&mut self) -> Option<Drawing<'_>> {
        let held = self.held_tokens();
        if held < self.script.len() || held == self.prompt_tokens {
            return None;
        }
        self.task.as_mut()?.drawing()
    }

    /// Takes the row that [`Self::feed`] led to. Returns whether the task goes on.
    pub fn fed(&mut self, row: &mut [f32]) -> bool {
        let held = self.held_tokens();
        let Some(task) = &mut self.task else { return false };
        if held < self.script.len() {
            if held < self.prompt_tokens {
                task.advance(held);
            }
            return true;
        } else if held == self.prompt_tokens && task.output() != Output::State {
            row.clone_into(&mut self.prompt_logits);
        }
        task.draw(row).inspect(|&token| self.script.push(token)).is_some()
    }
}
