//! Continuous batching. In each pass over the weights, every running reply advances by a token, and prompts are read in
//! the rows that are left.

mod answer;
mod slot;
mod task;

use std::collections::VecDeque;
use std::sync::Arc;

use tare_state::Sequence;

pub use self::answer::Answer;
use self::slot::Slot;
pub use self::task::{Reuse, Task};
use crate::engine::Engine;
use crate::error::Result;

/// An engine with all its slots, and the tasks that hold one or wait for one.
pub struct Scheduler<T> {
    engine: Engine,
    slots: Vec<Slot<T>>,
    waiting: VecDeque<T>,
    ended: VecDeque<T>,
    passes: u64,
}

/// What one pass fed. Both are 0 if no task was ready.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pass {
    pub prompt_tokens: usize,
    pub reply_tokens: usize,
}

impl<T: Task> Scheduler<T> {
    /// Allocates the cache of each slot in the engine's plan.
    pub fn new(engine: Engine) -> Result<Self> {
        let slots =
            (0..engine.plan().settings.slots).map(|_| engine.sequence().map(Slot::new)).collect::<Result<_>>()?;
        Ok(Self { engine, slots, waiting: VecDeque::new(), ended: VecDeque::new(), passes: 0 })
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Tasks get slots in the order that they were submitted.
    pub fn submit(&mut self, task: T) {
        self.waiting.push_back(task);
    }

    /// Gives the free slots to waiting tasks. [`Self::step`] starts with this.
    pub fn fill_slots(&mut self) {
        while let Some(index) = self.waiting.front().and_then(|task| slot::choose(&self.slots, task))
            && let Some(mut task) = self.waiting.pop_front()
        {
            match self.engine.check_tokens(0, task.prompt()) {
                Ok(()) => self.ended.extend(self.slots[index].begin(task, self.passes)),
                Err(error) => {
                    task.fail(Arc::new(error));
                    self.ended.push_back(task);
                }
            }
        }
    }

    /// One pass over the weights. The plan has rows for a chunk of one prompt beside every other slot's token.
    pub fn step(&mut self) -> Pass {
        self.step_announced(|_| ())
    }

    /// As [`Self::step`]. `announce` hears of the pass before any task does.
    pub fn step_announced(&mut self, announce: impl FnOnce(Pass)) -> Pass {
        self.fill_slots();
        self.passes += 1;
        let chunk = self.engine.plan().settings.chunk_tokens;
        let mut rows_left = self.engine.plan().scratch.rows;
        let mut pass = Pass::default();
        let mut chosen: Vec<&mut Slot<T>> = self.slots.iter_mut().collect();
        // Of the prompts, whichever has waited longest goes first, so a short one does not wait for all of a long one.
        chosen.sort_by_key(|slot| (slot.is_reading_prompt(), slot.last_pass));
        chosen.retain_mut(|slot| {
            let tally = if slot.is_reading_prompt() { &mut pass.prompt_tokens } else { &mut pass.reply_tokens };
            let is_ready = slot.task.as_ref().is_some_and(Task::is_ready);
            let Some(feed) = slot.feed(chunk).filter(|feed| is_ready && feed.tokens.len() <= rows_left) else {
                return false;
            };
            if let Err(error) = self.engine.check_tokens(feed.sequence.tokens().len(), feed.tokens) {
                self.ended.extend(slot.fail(Arc::new(error)));
                return false;
            }
            *tally += feed.tokens.len();
            rows_left -= feed.tokens.len();
            true
        });

        announce(pass);
        let mut feeds: Vec<_> = chosen.iter_mut().filter_map(|slot| slot.feed(chunk)).collect();
        let rows: Vec<_> = match self.engine.step_apart(&mut feeds) {
            Ok(rows) => rows.map(|row| row.map_err(Arc::new)).collect(),
            Err(error) => std::iter::repeat_n(Arc::new(error), feeds.len()).map(Err).collect(),
        };
        for (slot, row) in chosen.into_iter().zip(rows) {
            slot.last_pass = self.passes;
            self.ended.extend(match row {
                Ok(logits) => slot.fed(logits),
                Err(error) => slot.fail(error),
            });
        }
        pass
    }

    /// The next task that has ended, in the order that they did.
    pub fn take_ended(&mut self) -> Option<T> {
        self.ended.pop_front()
    }

    /// Whether no task runs or waits.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.slots.iter().all(|slot| slot.task.is_none())
    }

    /// Each slot's cache, with the task that holds it.
    pub fn slots(&self) -> impl Iterator<Item = (&Sequence, Option<&T>)> {
        self.slots.iter().map(|slot| (&slot.sequence, slot.task.as_ref()))
    }

    pub fn running(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().filter_map(|slot| slot.task.as_mut())
    }

    pub fn waiting(&self) -> impl ExactSizeIterator<Item = &T> {
        self.waiting.iter()
    }

    /// Takes out the waiting tasks that `is_unwanted` picks.
    pub fn cancel_waiting(&mut self, mut is_unwanted: impl FnMut(&T) -> bool) -> Vec<T> {
        let (cancelled, kept): (Vec<T>, Vec<T>) = self.waiting.drain(..).partition(|task| is_unwanted(task));
        self.waiting = kept.into();
        cancelled
    }

    /// The same for running tasks. Their slots keep their tokens, for the next task to reuse.
    pub fn cancel_running(&mut self, mut is_unwanted: impl FnMut(&T) -> bool) -> Vec<T> {
        self.slots.iter_mut().filter_map(|slot| slot.task.take_if(|task| is_unwanted(task))).collect()
    }
}
