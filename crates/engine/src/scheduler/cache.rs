//! What slots do to the pool and the disk: start, record, and let go.

use std::sync::Arc;

use tare_state::{Pool, Prefix};

use super::slot::{Pages, Slot, may_reuse, wanted_prefix};
use super::task::Task;
use crate::disk::DiskCache;
use crate::error::{Error, Result};

pub(super) struct Cache {
    pub pool: Pool,
    pub disk: Option<DiskCache>,
    /// The most that one prompt takes.
    pub snapshots: usize,
}

impl Cache {
    /// Gives a slot's task pages for its script, of which `prefix` and whatever the disk adds need not be read.
    pub fn start<T: Task>(&mut self, slot: &mut Slot<T>, prefix: &Prefix) -> Result<()> {
        slot.pages = Pages::Held;
        self.pool.start(&mut slot.sequence, prefix, &slot.script, slot.salt.as_deref())?;
        slot.trail = self.disk.as_mut().and_then(|disk| disk.trail(&slot.sequence, slot.salt.as_deref()));
        let is_resumed = slot.script.len() > slot.prompt_tokens;
        if let Some((disk, trail)) = self.disk.as_mut().zip(slot.trail.as_mut()) {
            let length = slot.script.len();
            let most = wanted_prefix(&self.pool, length, length);
            if is_resumed || slot.task.as_ref().is_some_and(may_reuse) {
                disk.restore(trail, &mut slot.sequence, &slot.script[..most])?;
            }
            disk.keep_pages(trail, &slot.sequence);
            self.pool.record(&slot.sequence)?;
            if slot.held_tokens() > prefix.tokens {
                self.pool.snapshot(&slot.sequence)?;
            }
        }
        slot.choose_forks(&mut self.pool, prefix.shared_tokens, self.snapshots);
        Ok(())
    }

    /// After a pass: what the slot has read becomes everyone's.
    pub fn record<T: Task>(&mut self, slot: &mut Slot<T>) -> Result<()> {
        self.pool.record(&slot.sequence)?;
        let is_fork = slot.forks.contains(&slot.held_tokens());
        if is_fork {
            self.pool.snapshot(&slot.sequence)?;
        }
        if let Some((disk, trail)) = self.disk.as_mut().zip(slot.trail.as_mut()) {
            disk.keep_pages(trail, &slot.sequence);
            if is_fork {
                disk.keep_state(trail, &slot.sequence);
            }
        }
        Ok(())
    }

    pub fn release<T>(&mut self, slot: &mut Slot<T>) {
        if std::mem::replace(&mut slot.pages, Pages::Released) != Pages::Released {
            self.pool.release(&mut slot.sequence);
        }
    }

    /// Takes a slot's task. Its tokens stay, for the next task to reuse.
    pub fn end<T>(&mut self, slot: &mut Slot<T>) -> Option<T> {
        self.release(slot);
        slot.task.take()
    }

    /// Ends the task after a failure, which may have left anything in the slot's sequence.
    pub fn fail<T: Task>(&mut self, slot: &mut Slot<T>, error: Arc<Error>) -> Option<T> {
        if std::mem::replace(&mut slot.pages, Pages::Released) != Pages::Released {
            self.pool.discard(&mut slot.sequence);
        }
        let mut task = slot.task.take()?;
        task.fail(error);
        Some(task)
    }
}
