//! Continuous batching. Models take turns; in its turn, a model advances every running reply in one pass over the
//! weights, and then reads one chunk's worth of prompts.

mod reply;
mod slot;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tare_engine::Engine;

use self::slot::{Phase, Slot};
use crate::job::{Failure, Job};
use crate::journal::Journal;
use crate::limits;
use crate::model::{Ledger, Model};

/// How often a paused reply is looked at.
const POLL_TIME: Duration = Duration::from_millis(2);
/// How stale the ledger may be while only token counts change.
const LEDGER_TIME: Duration = Duration::from_millis(100);

pub struct Scheduler {
    pub lanes: Vec<Lane>,
    pub inbox: Receiver<Job>,
}

impl Scheduler {
    /// Returns once nothing can send it jobs.
    pub fn run(mut self) {
        let mut wait = Duration::MAX;
        loop {
            let first = match self.inbox.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            for job in first.into_iter().chain(self.inbox.try_iter()) {
                self.lanes[job.model].waiting.push_back(job);
            }
            wait = self.lanes.iter_mut().map(Lane::turn).min().unwrap_or(Duration::MAX);
        }
    }
}

/// One model's engine, slots and queue.
pub struct Lane {
    model: Arc<Model>,
    engine: Engine,
    slots: Vec<Slot>,
    waiting: VecDeque<Job>,
    /// When the ledger was published, and the requests then running and waiting.
    published: Option<(Instant, [usize; 2])>,
    journal: Journal,
}

impl Lane {
    pub fn new(model: Arc<Model>, engine: Engine, journal: Journal) -> tare_engine::Result<Self> {
        let slots = (0..engine.plan().settings.slots).map(|_| engine.sequence().map(Slot::new));
        let slots = slots.collect::<Result<_, _>>()?;
        let mut lane = Self { model, engine, slots, waiting: VecDeque::new(), published: None, journal };
        lane.publish();
        Ok(lane)
    }

    /// Returns how long the next turn can wait.
    fn turn(&mut self) -> Duration {
        if self.is_idle() {
            return Duration::MAX;
        }
        self.sweep();
        self.admit();
        self.publish();
        let decoded = self.step(Phase::Decode);
        let prefilled = self.step(Phase::Prefill);
        if self.is_idle() {
            self.published = None;
        }
        self.publish();
        if decoded || prefilled { Duration::ZERO } else { POLL_TIME }
    }

    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.slots.iter().all(Slot::is_free)
    }

    /// Drops the work of clients that have left, and of those that hold a wanted slot without reading.
    fn sweep(&mut self) {
        let (abandoned, before) = (&self.model.metrics.abandoned, self.waiting.len());
        self.waiting.retain(|job| !job.events.is_closed());
        abandoned.inc_by((before - self.waiting.len()) as u64);
        let mut wanted = self.waiting.len().saturating_sub(self.slots.iter().filter(|slot| slot.is_free()).count());
        for slot in &mut self.slots {
            if slot.is_abandoned() || wanted > 0 && slot.paused_for() > limits::PAUSE_TIME {
                slot.release();
                abandoned.inc();
                wanted = wanted.saturating_sub(1);
            }
        }
    }

    fn admit(&mut self) {
        while let Some(index) = self.waiting.front().and_then(|job| slot::choose(&self.slots, job))
            && let Some(job) = self.waiting.pop_front()
        {
            self.slots[index].begin(&self.model, job);
        }
    }

    /// One pass over the weights for the slots in `phase`, as many as the plan's scratch holds. False if none is.
    fn step(&mut self, phase: Phase) -> bool {
        let plan = self.engine.plan();
        let (chunk, mut rows, most_feeds) = (plan.settings.chunk_tokens, plan.scratch.rows, plan.scratch.logit_rows);
        let mut chosen: Vec<&mut Slot> = self.slots.iter_mut().filter(|slot| slot.phase() == Some(phase)).collect();
        // Whoever has waited longest goes first, so a short prompt does not wait for the whole of a long one.
        chosen.sort_by_key(|slot| slot.last_fed);
        chosen.truncate(most_feeds);
        chosen.retain_mut(|slot| {
            let left = slot.feed(chunk).and_then(|feed| rows.checked_sub(feed.tokens.len()));
            left.inspect(|&left| rows = left).is_some()
        });
        let mut feeds: Vec<_> = chosen.iter_mut().filter_map(|slot| slot.feed(chunk)).collect();
        if feeds.is_empty() {
            return false;
        }
        self.model.metrics.decode_steps.inc_by((phase == Phase::Decode).into());
        let rows: Vec<_> = match self.engine.step_apart(&mut feeds) {
            Ok(rows) => rows.map(|row| row.map_err(Failure::from)).collect(),
            Err(cause) => std::iter::repeat_n(Failure::from(cause), feeds.len()).map(Err).collect(),
        };
        for (slot, row) in chosen.into_iter().zip(rows) {
            match row {
                Ok(logits) => slot.fed(&self.model, logits),
                Err(failure) => slot.spoil(&self.model, failure),
            }
            slot.log_progress(&self.model, &self.journal);
        }
        true
    }

    fn publish(&mut self) {
        let load = [self.slots.iter().filter(|slot| !slot.is_free()).count(), self.waiting.len()];
        if self.published.is_none_or(|(when, before)| before != load || when.elapsed() > LEDGER_TIME) {
            self.model.publish(Ledger { slots: self.slots.iter().map(Slot::ledger).collect(), waiting: load[1] });
            self.published = Some((Instant::now(), load));
        }
    }
}
