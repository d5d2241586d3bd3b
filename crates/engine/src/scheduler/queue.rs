//! Who gets pages and slots. Running replies come first, the oldest first; then tasks that had to give their pages up; then
//! those that wait, in the order that they came. So the oldest task always advances, and none starves.

use std::collections::VecDeque;
use std::sync::Arc;

use tare_state::{Fork, Prefix};

use super::cache::Cache;
use super::slot::{Pages, Slot, may_reuse, wanted_prefix};
use super::task::Task;
use crate::engine::Engine;

/// A prompt waits for another to read their common start if that saves it this much.
const WORTH_WAITING_TOKENS: usize = 64;

pub(super) struct Queue<T> {
    pub cache: Cache,
    pub slots: Vec<Slot<T>>,
    pub waiting: VecDeque<T>,
    pub ended: VecDeque<T>,
    /// A task that is ready could not get the pages that it needs.
    pub is_short_of_pages: bool,
    tasks_begun: u64,
}

impl<T: Task> Queue<T> {
    pub fn new(cache: Cache, slots: Vec<Slot<T>>) -> Self {
        let waiting = VecDeque::new();
        let ended = VecDeque::new();
        Self { cache, slots, waiting, ended, is_short_of_pages: false, tasks_begun: 0 }
    }

    /// `passes` is the number of the latest pass.
    pub fn fill(&mut self, engine: &Engine, passes: u64) {
        let is_served = self.grow_replies() && self.resume_replies() && self.admit(engine, passes);
        self.is_short_of_pages = !is_served;
    }

    /// The slots that have a task, the oldest task first.
    fn by_age(&self) -> Vec<usize> {
        let mut busy: Vec<usize> = (0..self.slots.len()).filter(|&index| self.slots[index].task.is_some()).collect();
        busy.sort_by_key(|&index| self.slots[index].number);
        busy
    }

    /// Call it once pages have been taken, which may have been those of an idle sequence.
    fn check_idle(&mut self) {
        let idle = self.slots.iter_mut().filter(|slot| slot.pages == Pages::Released);
        idle.for_each(|slot| self.cache.pool.check(&mut slot.sequence));
    }

    /// A new task leaves a page for each that is running, so that it is not pushed out again at once.
    fn has_room(&self, prefix: &Prefix, tokens: usize) -> bool {
        let running = self.slots.iter().filter(|slot| slot.pages != Pages::Released).count();
        self.cache.pool.has_room(prefix, tokens, running)
    }

    /// Gives each reply a page for its next token. One that finds none pauses while any other task can advance, since that
    /// may end. Once none can, tasks give their pages up. Returns whether every reply has its page.
    fn grow_replies(&mut self) -> bool {
        loop {
            let busy = self.by_age();
            for &index in &busy {
                let slot = &mut self.slots[index];
                if slot.pages == Pages::Released {
                    continue;
                }
                // A task that draws past the context fails when it is fed.
                let tokens = slot.script.len().min(slot.sequence.capacity());
                match self.cache.pool.grow(&mut slot.sequence, tokens) {
                    Ok(has_grown) => slot.pages = if has_grown { Pages::Held } else { Pages::Short },
                    Err(error) => self.ended.extend(self.cache.fail(slot, Arc::new(error.into()))),
                }
            }
            self.check_idle();
            let is_short = |index: &usize| self.slots[*index].pages == Pages::Short && self.slots[*index].is_ready();
            let Some(oldest) = busy.iter().copied().find(is_short) else { return true };
            let others =
                busy.into_iter().filter(|&index| index != oldest && self.slots[index].pages != Pages::Released);
            let victim = others.max_by_key(|&index| (!self.slots[index].is_ready(), self.slots[index].number));
            let Some(victim) = victim.filter(|_| !self.slots.iter().any(Slot::can_advance)) else { return false };
            self.cache.release(&mut self.slots[victim]);
            self.slots[victim].task.iter_mut().for_each(Task::lose_pages);
        }
    }

    /// Returns whether every task that is ready and has a slot has pages.
    fn resume_replies(&mut self) -> bool {
        for index in self.by_age() {
            let slot = &self.slots[index];
            let pool = &self.cache.pool;
            if slot.pages != Pages::Released || !slot.is_ready() {
                continue;
            }
            // One that scores its prompt hears of those tokens again.
            let most = if slot.is_scoring() { 0 } else { slot.script.len() - 1 };
            let own = pool.own_prefix(&slot.sequence, slot.held_tokens().min(most));
            let found = pool.find(&slot.script, slot.salt.as_deref(), |shared| shared.min(most));
            let prefix = if own.tokens >= found.tokens { own } else { found };
            if !self.has_room(&prefix, slot.script.len()) {
                return false;
            }
            let slot = &mut self.slots[index];
            if let Err(error) = self.cache.start(slot, &prefix) {
                self.ended.extend(self.cache.fail(slot, Arc::new(error)));
            }
            self.check_idle();
        }
        true
    }

    /// Gives the free slots to waiting tasks. Returns false if the next one has to wait for pages.
    fn admit(&mut self, engine: &Engine, passes: u64) -> bool {
        let mut place = 0;
        while place < self.waiting.len() && self.slots.iter().any(|slot| slot.task.is_none()) {
            let task = &self.waiting[place];
            if let Err(error) = engine.check_tokens(0, task.prompt()) {
                self.ended.extend(self.waiting.remove(place));
                self.ended.back_mut().expect("it was just added").fail(Arc::new(error));
                continue;
            }
            let (index, prefix) = self.choose(task);
            let tokens = task.prompt().len();
            if self.waits_for_another(place, prefix.tokens, engine.plan().pass_tokens()) {
                place += 1;
            } else if self.has_room(&prefix, tokens) {
                let task = self.waiting.remove(place).expect("it is within the queue");
                self.begin(index, task, &prefix, passes);
                self.check_idle();
            } else {
                return false;
            }
        }
        true
    }

    /// The free slot whose own sequence has most of the prompt, unless the pool offers any slot as much. Otherwise it is
    /// the slot that has been unused longest.
    fn choose(&self, task: &T) -> (usize, Prefix) {
        let pool = &self.cache.pool;
        let prompt = task.prompt();
        let found = match may_reuse(task) {
            true => pool.find(prompt, task.reuse().salt, |shared| wanted_prefix(pool, shared, prompt.len())),
            false => Prefix::default(),
        };
        let free = || self.slots.iter().enumerate().filter(|(_, slot)| slot.task.is_none());
        let own = free().map(|(index, slot)| (index, slot.own_prefix(pool, task)));
        let own =
            own.filter(|(index, own)| own.tokens > found.tokens && self.slots[*index].is_worth_taking(own.tokens));
        let (index, mut prefix) = own.max_by_key(|(_, own)| own.tokens).unwrap_or_else(|| {
            let (index, slot) = free().min_by_key(|(_, slot)| slot.last_pass).expect("a slot is free");
            let own = slot.own_prefix(pool, task);
            (index, if own.tokens > found.tokens { own } else { found.clone() })
        });
        prefix.shared_tokens = prefix.shared_tokens.max(found.shared_tokens);
        (index, prefix)
    }

    /// Whether a running task is about to read much more of a waiting one's prompt than the pool has now. If so, and the
    /// model has a recurrent state, that task is made to save it where the two part.
    fn waits_for_another(&mut self, place: usize, cached_tokens: usize, chunk: usize) -> bool {
        let task = &self.waiting[place];
        let pool = &self.cache.pool;
        let prompt = task.prompt();
        let is_reading = |slot: &&mut Slot<T>| slot.can_advance() && slot.held_tokens() < slot.prompt_tokens;
        let readers = self.slots.iter_mut().filter(is_reading);
        for slot in readers.filter(|slot| may_reuse(task) && slot.salt.as_deref() == task.reuse().salt) {
            let common = slot.script.iter().zip(prompt).take_while(|(one, other)| one == other).count();
            let shared = wanted_prefix(pool, common, prompt.len());
            let is_coming = pool.shareable_after(shared).is_some_and(|tokens| slot.held_tokens() < tokens);
            if !is_coming || shared < cached_tokens + WORTH_WAITING_TOKENS {
                continue;
            }
            // The prompt is cut there anyway, so the snapshot changes no rounding.
            let placed = |fork: usize| pool.place_fork(fork, Some(slot.prompt_tokens));
            let serves = |fork: usize, known: usize| (fork..=shared).contains(&known) && placed(known) == Some(known);
            if let Some(fork) = placed(shared / chunk * chunk) {
                let known = slot.forks.iter().map(|it| it.position).filter(|&known| serves(fork, known)).max();
                let position = known.unwrap_or(fork);
                slot.forks.retain(|it| it.position != position);
                slot.forks.push(Fork::awaited(position));
            }
            return true;
        }
        false
    }

    fn begin(&mut self, index: usize, task: T, prefix: &Prefix, passes: u64) {
        let slot = &mut self.slots[index];
        self.tasks_begun += 1;
        slot.assign(task, self.tasks_begun);
        let mut logits = std::mem::take(&mut slot.prompt_logits);
        if let Err(error) = self.cache.start(slot, prefix) {
            return self.ended.extend(self.cache.fail(slot, Arc::new(error)));
        }
        let cached_tokens = slot.held_tokens();
        let mut goes_on = slot.task.as_mut().is_some_and(|task| task.begin(cached_tokens).is_continue());
        if goes_on && cached_tokens == slot.prompt_tokens {
            slot.last_pass = passes;
            goes_on = slot.fed(&mut logits);
        }
        if !goes_on {
            self.ended.extend(self.cache.end(slot));
        }
    }
}
