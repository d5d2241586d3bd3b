//! Continuous batching. In each pass over the weights, every running reply advances by a token, and prompts are read in
//! the rows that are left. All share one pool of pages.

mod answer;
mod cache;
mod queue;
mod slot;
mod task;

use std::sync::Arc;
use std::time::Duration;

use tare_backends::Threads;
use tare_models::image_ids::is_image;
use tare_state::{PoolLedger, Sequence};

pub use self::answer::Answer;
use self::cache::{Cache, cut_cost};
use self::queue::Queue;
use self::slot::Slot;
pub use self::task::{Output, Reuse, Task};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::reply::verify::Drawn;

/// An engine with its pool and its slots, and the tasks that hold a slot or wait for one.
pub struct Scheduler<T> {
    /// First, so that its pool is freed by the time that the engine gives a GPU its memory back.
    queue: Queue<T>,
    engine: Engine,
    passes: u64,
}

/// What one pass fed, with the guesses that it kept. Both are 0 if no task was ready.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pass {
    pub prompt_tokens: usize,
    pub reply_tokens: usize,
}

impl<T: Task> Scheduler<T> {
    /// Allocates the pool in the engine's plan. A plan that has none gets one with a whole context for each slot.
    pub fn new(mut engine: Engine) -> Result<Self> {
        let (pool, sequences) = engine.pool()?;
        let cache = Cache { pool, disk: engine.disk.take(), cut_cost: cut_cost(engine.plan()) };
        Ok(Self { engine, queue: Queue::new(cache, sequences.into_iter().map(Slot::new).collect()), passes: 0 })
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// [`Engine::pack_for`], for when there is nothing else to do.
    pub fn pack_for(&mut self, time: Duration) -> Result<bool> {
        self.engine.pack_for(time)
    }

    /// Tasks get slots in the order that they were submitted, except that one waits while another reads their common start.
    pub fn submit(&mut self, task: T) {
        self.queue.waiting.push_back(task);
    }

    /// Gives pages to running tasks, and the free slots to waiting ones. [`Self::step`] starts with this.
    pub fn fill_slots(&mut self) {
        self.queue.fill(&self.engine, self.passes);
    }

    /// One pass over the weights. The plan has rows for a chunk of one prompt beside every other slot's token.
    pub fn step(&mut self) -> Pass {
        self.step_announced(|_| ())
    }

    /// As [`Self::step`]. `announce` hears of the pass before any task does, and so before any guess is kept.
    pub fn step_announced(&mut self, announce: impl FnOnce(Pass)) -> Pass {
        self.fill_slots();
        self.passes += 1;
        let chunk = self.engine.plan().pass_tokens();
        let mut rows_left = self.engine.plan().scratch.rows;
        let mut pass = Pass::default();
        let Queue { slots, cache, ended, .. } = &mut self.queue;
        let mut chosen: Vec<&mut Slot<T>> = slots.iter_mut().filter(|slot| slot.can_advance()).collect();
        // Of the prompts, whichever has waited longest goes first, so a short one does not wait for all of a long one.
        chosen.sort_by_key(|slot| (slot.is_reading(), slot.last_pass));
        // One prompt at a time reads images, so that none loses its rows halfway through one.
        let mut viewer = chosen.iter().filter(|slot| slot.is_within_image()).map(|slot| slot.number).min();
        chosen.retain_mut(|slot| {
            let tally = if slot.is_reading() { &mut pass.prompt_tokens } else { &mut pass.reply_tokens };
            let number = slot.number;
            let feed = slot.feed(chunk);
            let has_image = feed.tokens.iter().any(|&id| is_image(id));
            if feed.tokens.len() > rows_left || has_image && *viewer.get_or_insert(number) != number {
                return false;
            }
            let checked = self.engine.check_tokens(feed.sequence.tokens().len(), feed.tokens);
            if let Err(error) = checked.and_then(|()| self.engine.encode_ahead(&feed)) {
                ended.extend(cache.fail(slot, Arc::new(error)));
                return false;
            }
            *tally += feed.tokens.len();
            rows_left -= feed.tokens.len();
            true
        });

        announce(pass);
        if let [slot] = &mut chosen[..]
            && pass.reply_tokens == 1
            && self.engine.speculator.is_some()
            && !slot.wants_state()
        {
            slot.last_pass = self.passes;
            ended.extend(match reply_alone(&mut self.engine, slot, cache, &mut pass) {
                Ok(true) => None,
                Ok(false) => cache.end(slot),
                Err(error) => cache.fail(slot, Arc::new(error)),
            });
            return pass;
        }
        let mut finish = |slot: &mut Slot<T>, row: Result<&mut [f32], Arc<Error>>| {
            slot.last_pass = self.passes;
            let row = row.and_then(|row| cache.record(slot).map_err(Arc::new).and(Ok(row)));
            ended.extend(match row.map(|row| slot.fed(row)) {
                Ok(true) => None,
                Ok(false) => cache.end(slot),
                Err(error) => cache.fail(slot, error),
            });
        };
        let (scoring, mut chosen): (Vec<_>, Vec<_>) = chosen.into_iter().partition(|slot| slot.is_scoring());
        let wanted_states: Vec<bool> = chosen.iter().map(|slot| slot.wants_state()).collect();
        let mut feeds: Vec<_> = chosen.iter_mut().map(|slot| slot.feed(chunk)).collect();
        let threads = self.engine.threads.clone();
        let mut rows: Vec<_> = match self.engine.step_for(&mut feeds, &wanted_states) {
            Ok(rows) => rows.map(|row| row.map_err(Arc::new)).collect(),
            Err(error) => std::iter::repeat_n(Arc::new(error), feeds.len()).map(Err).collect(),
        };
        draw_ahead(&threads, &mut chosen, &mut rows);
        chosen.into_iter().zip(rows).for_each(|(slot, row)| finish(slot, row));
        for slot in scoring {
            match score(&mut self.engine, slot, chunk) {
                Ok(mut last) => finish(slot, Ok(&mut last)),
                Err(error) => finish(slot, Err(Arc::new(error))),
            }
        }
        pass
    }

    /// The next task that has ended, in the order that they did.
    pub fn take_ended(&mut self) -> Option<T> {
        self.queue.ended.pop_front()
    }

    /// Whether no task runs or waits.
    pub fn is_idle(&self) -> bool {
        self.queue.waiting.is_empty() && self.queue.slots.iter().all(|slot| slot.task.is_none())
    }

    /// Whether a task was kept back for want of pages when the slots were last filled.
    pub fn is_short_of_pages(&self) -> bool {
        self.queue.is_short_of_pages
    }

    /// Each slot's sequence, with the task that holds it.
    pub fn slots(&self) -> impl Iterator<Item = (&Sequence, Option<&T>)> {
        self.queue.slots.iter().map(|slot| (&slot.sequence, slot.task.as_ref()))
    }

    pub fn pool_ledger(&self) -> PoolLedger {
        self.queue.cache.pool.ledger()
    }

    pub fn running(&mut self) -> impl Iterator<Item = &mut T> {
        self.queue.slots.iter_mut().filter_map(|slot| slot.task.as_mut())
    }

    pub fn waiting(&self) -> impl ExactSizeIterator<Item = &T> {
        self.queue.waiting.iter()
    }

    /// Takes out the waiting tasks that `is_unwanted` picks.
    pub fn cancel_waiting(&mut self, mut is_unwanted: impl FnMut(&T) -> bool) -> Vec<T> {
        let (cancelled, kept): (Vec<T>, Vec<T>) = self.queue.waiting.drain(..).partition(|task| is_unwanted(task));
        self.queue.waiting = kept.into();
        cancelled
    }

    /// The same for running tasks. What they have read stays in the pool, for the next task to reuse.
    pub fn cancel_running(&mut self, mut is_unwanted: impl FnMut(&T) -> bool) -> Vec<T> {
        let Queue { slots, cache, .. } = &mut self.queue;
        let unwanted = slots.iter_mut().filter(|slot| slot.task.as_ref().is_some_and(&mut is_unwanted));
        unwanted.filter_map(|slot| cache.end(slot)).collect()
    }
}

/// Samples the replies' next tokens, each on a thread of its own. Their tasks then take them in turn.
fn draw_ahead<T: Task>(threads: &Threads, slots: &mut [&mut Slot<T>], rows: &mut [Result<&mut [f32], Arc<Error>>]) {
    let mut drawings = Vec::new();
    for (slot, row) in slots.iter_mut().zip(rows) {
        if let (Some(drawing), Ok(logits)) = (slot.drawing(), row) {
            drawings.push((drawing, logits));
        }
    }
    threads.for_each(&mut drawings, |(drawing, logits)| drawing.run(logits));
}

/// A reply that has the pass to itself fills it with guesses, as far as its pages go. Returns whether the task goes on.
fn reply_alone<T: Task>(engine: &mut Engine, slot: &mut Slot<T>, cache: &mut Cache, pass: &mut Pass) -> Result<bool> {
    let held = slot.held_tokens();
    let to_fork = slot.next_fork().map(|fork| fork - held - 1);
    let room = cache.pool.room_in_pages(&slot.sequence).saturating_sub(1).min(to_fork.unwrap_or(usize::MAX));
    let Slot { sequence, script, task: Some(task), .. } = slot else { return Ok(false) };
    let guesses = engine.reply_step(sequence, script[held], room, |logits, guesses| {
        task.count_guesses(guesses);
        let Some(token) = task.draw(logits) else { return Drawn::End };
        script.push(token);
        if task.is_ready() { Drawn::Token(token) } else { Drawn::TokenAndPause(token) }
    })?;
    pass.reply_tokens += guesses.accepted_tokens;
    cache.record(slot)?;
    Ok(slot.script.len() > slot.held_tokens())
}

/// Reads a chunk in a pass of its own, shows the task the logits before each next token of its prompt, and returns the last.
fn score<T: Task>(engine: &mut Engine, slot: &mut Slot<T>, chunk: usize) -> Result<Vec<f32>> {
    let mut task = slot.task.take().expect("a slot that scores has a task");
    let mut next = slot.held_tokens();
    let prompt_tokens = slot.prompt_tokens;
    let feed = slot.feed(chunk);
    let mut last = Vec::new();
    let fed = engine.feed_all(feed.sequence, feed.tokens, &mut |logits| {
        next += 1;
        if next < prompt_tokens {
            task.score(next, logits)
        } else {
            last = logits.into()
        }
        Ok(())
    });
    slot.task = Some(task);
    fed.and(Ok(last))
}
