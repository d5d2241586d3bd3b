//! The thread that touches the engines. Models take turns, and in its turn a model makes one pass.

mod reply;
mod running;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use tare_engine::Engine;

use self::running::Running;
use crate::job::Job;
use crate::journal::Journal;
use crate::limits;
use crate::model::{Ledger, ServedModel, SlotLedger};

/// How often a paused reply is looked at.
const POLL_TIME: Duration = Duration::from_millis(2);
/// How long an idle server packs weights before it looks for a request again.
const PACKING_TIME: Duration = Duration::from_millis(5);
/// How stale the ledger may be while only token counts change.
const LEDGER_TIME: Duration = Duration::from_millis(100);

/// What other threads ask of the scheduler.
pub enum Order {
    Run(Box<Job>),
    Add(Box<Lane>),
    Remove { model: Arc<ServedModel>, back: Sender<Lane> },
    Stop,
}

pub struct Scheduler {
    lanes: Vec<Lane>,
    inbox: Receiver<Order>,
}

impl Scheduler {
    pub fn new(inbox: Receiver<Order>) -> Self {
        Self { lanes: Vec::new(), inbox }
    }

    /// Returns at [`Order::Stop`].
    pub fn run(mut self) {
        let mut wait = Duration::ZERO;
        loop {
            let first = match self.inbox.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            for order in first.into_iter().chain(self.inbox.try_iter()) {
                let place_of = |model| self.lanes.iter().position(|lane| Arc::ptr_eq(&lane.model, model));
                match order {
                    Order::Run(job) => {
                        let place = place_of(&job.model).expect("a job's model is held until the job is sent");
                        self.lanes[place].submit(*job);
                    }
                    Order::Add(lane) => self.lanes.push(*lane),
                    Order::Remove { model, back } => {
                        let place = place_of(&model).expect("a model is removed once");
                        let _ = back.send(self.lanes.remove(place));
                    }
                    Order::Stop => return,
                }
            }
            wait = self.lanes.iter_mut().map(Lane::turn).min().unwrap_or(Duration::MAX);
            if wait == Duration::MAX && self.lanes.iter_mut().any(Lane::pack) {
                wait = Duration::ZERO;
            }
        }
    }
}

/// One model's scheduler.
pub struct Lane {
    model: Arc<ServedModel>,
    tasks: tare_engine::Scheduler<Running>,
    /// When the ledger was published, and the requests then running and waiting.
    published: Option<(Instant, [usize; 2])>,
    journal: Journal,
}

impl Lane {
    pub fn new(model: Arc<ServedModel>, engine: Engine, journal: Journal) -> tare_engine::Result<Self> {
        let mut lane = Self { model, tasks: tare_engine::Scheduler::new(engine)?, published: None, journal };
        lane.publish();
        Ok(lane)
    }

    fn submit(&mut self, job: Job) {
        self.tasks.submit(Running::new(job, self.journal.clone()));
    }

    /// Returns how long the next turn can wait.
    fn turn(&mut self) -> Duration {
        if self.tasks.is_idle() {
            return Duration::MAX;
        }
        self.sweep();
        self.tasks.fill_slots();
        self.publish();
        // Counted first, so that a client who has a reply finds all its steps in the metrics.
        let steps = &self.model.metrics.decode_steps;
        let pass = self.tasks.step_announced(|pass| _ = steps.inc_by((pass.reply_tokens > 0).into()));
        // Each has sent its last event.
        while self.tasks.take_ended().is_some() {}
        if self.tasks.is_idle() {
            self.published = None;
        }
        self.publish();
        if pass.prompt_tokens + pass.reply_tokens > 0 { Duration::ZERO } else { POLL_TIME }
    }

    /// Returns whether weights are left to pack. A file that cannot be read fails the next request, which says so.
    fn pack(&mut self) -> bool {
        let are_left = self.tasks.pack_for(PACKING_TIME).unwrap_or(false);
        if !are_left {
            self.published = None;
        }
        self.publish();
        are_left
    }

    /// Drops the work of clients that have left, and of those that hold a wanted slot or wanted pages without reading.
    fn sweep(&mut self) {
        let mut abandoned = self.tasks.cancel_waiting(Running::is_abandoned).len();
        let free = self.tasks.slots().filter(|(_, task)| task.is_none()).count();
        let mut wanted = self.tasks.waiting().len().saturating_sub(free).max(self.tasks.is_short_of_pages().into());
        let cancelled = self.tasks.cancel_running(|task| {
            let goes = task.is_abandoned() || wanted > 0 && task.paused_for() > limits::PAUSE_TIME;
            wanted = wanted.saturating_sub(goes.into());
            goes
        });
        abandoned += cancelled.len();
        self.model.metrics.abandoned.inc_by(abandoned as u64);
    }

    fn publish(&mut self) {
        let waiting = self.tasks.waiting().len();
        let load = [self.tasks.running().count(), waiting];
        if self.published.is_none_or(|(when, before)| before != load || when.elapsed() > LEDGER_TIME) {
            let slots = self.tasks.slots().map(|(sequence, task)| SlotLedger::of(sequence, task.is_some())).collect();
            let engine = self.tasks.engine();
            let expert_cache_bytes = engine.expert_cache_bytes();
            let expert_reads = engine.expert_reads();
            self.model.publish(Ledger {
                slots,
                waiting,
                pool: self.tasks.pool_ledger(),
                packed_bytes: engine.packed_bytes(),
                expert_cache_bytes,
                expert_reads,
            });
            self.published = Some((Instant::now(), load));
        }
    }
}
