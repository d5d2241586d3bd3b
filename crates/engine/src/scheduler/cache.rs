//! What slots do to the pool and the disk: start, record, and let go.

use std::sync::Arc;

use tare_plan::Plan;
use tare_state::{CutCost, Fork, Outline, Pool, Prefix};

use super::slot::{Pages, Slot, may_reuse, wanted_prefix};
use super::task::Task;
use crate::disk::DiskCache;
use crate::error::{Error, Result};

pub(super) struct Cache {
    pub pool: Pool,
    pub disk: Option<DiskCache>,
    pub cut_cost: CutCost,
}

pub(super) fn cut_cost(plan: &Plan) -> CutCost {
    let chunk_tokens = plan.pass_tokens();
    // A pass of any length reads most of the experts that are streamed.
    let pass_tokens = if plan.stream().is_some() { chunk_tokens / 2 } else { CutCost::USUAL.pass_tokens };
    CutCost { chunk_tokens, pass_tokens }
}

impl Cache {
    /// Gives a slot's task pages for its script, of which `prefix` and whatever the disk adds need not be read.
    pub fn start<T: Task>(&mut self, slot: &mut Slot<T>, prefix: &Prefix) -> Result<()> {
        slot.pages = Pages::Held;
        self.pool.start(&mut slot.sequence, prefix, &slot.script, slot.salt.as_deref())?;
        self.restore(slot)?;
        let held = slot.held_tokens();
        if held > prefix.tokens {
            self.pool.snapshot(&slot.sequence, Fork::awaited(held))?;
        }
        let outline = Outline {
            prompt: &slot.script[..slot.prompt_tokens],
            forks: slot.task.as_ref().map_or(&[], |task| task.reuse().forks),
            shared_tokens: prefix.shared_tokens.max(held),
            cut_cost: self.cut_cost,
        };
        slot.forks = self.pool.plan_snapshots(&slot.sequence, outline, slot.salt.as_deref());
        if let Some((disk, trail)) = self.disk.as_mut().zip(slot.trail.as_ref()) {
            for fork in slot.forks.iter().filter(|fork| fork.is_named && fork.position <= held) {
                disk.keep_state(trail, &slot.sequence, fork.position);
            }
        }
        Ok(())
    }

    /// Takes a slot as far along its script as the disk goes, and sets its trail there.
    fn restore<T: Task>(&mut self, slot: &mut Slot<T>) -> Result<()> {
        slot.trail = None;
        let Some((disk, task)) = self.disk.as_mut().zip(slot.task.as_ref()) else { return Ok(()) };
        if task.reuse().afresh {
            return Ok(());
        }
        let Some(mut trail) = disk.trail(&slot.sequence, slot.salt.as_deref()) else { return Ok(()) };
        let length = slot.script.len();
        let is_resumed = length > slot.prompt_tokens;
        if is_resumed || may_reuse(task) {
            disk.restore(&trail, &mut slot.sequence, &slot.script[..wanted_prefix(&self.pool, length, length)])?;
        }
        disk.keep_pages(&mut trail, &slot.sequence);
        slot.trail = Some(trail);
        Ok(self.pool.record(&slot.sequence)?)
    }

    /// After a pass: what the slot has read becomes everyone's.
    pub fn record<T: Task>(&mut self, slot: &mut Slot<T>) -> Result<()> {
        self.pool.record(&slot.sequence)?;
        let held = slot.held_tokens();
        let fork = slot.forks.iter().copied().find(|fork| fork.position == held);
        if let Some(fork) = fork {
            self.pool.snapshot(&slot.sequence, fork)?;
        } else if held > slot.prompt_tokens {
            self.pool.snapshot_in_reply(&slot.sequence)?;
        }
        if let Some((disk, trail)) = self.disk.as_mut().zip(slot.trail.as_mut()) {
            disk.keep_pages(trail, &slot.sequence);
            if fork.is_some_and(|fork| fork.is_named) {
                disk.keep_state(trail, &slot.sequence, held);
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
        if slot.pages != Pages::Released
            && let Err(cause) = self.pool.snapshot_at_end(&slot.sequence)
        {
            log::warn!("a snapshot could not be taken: {cause}");
        }
        self.release(slot);
        slot.sequence.set_images(&[]);
        slot.task.take()
    }

    /// Ends the task after a failure, which may have left anything in the slot's sequence.
    pub fn fail<T: Task>(&mut self, slot: &mut Slot<T>, error: Arc<Error>) -> Option<T> {
        if std::mem::replace(&mut slot.pages, Pages::Released) != Pages::Released {
            self.pool.discard(&mut slot.sequence);
        }
        slot.sequence.set_images(&[]);
        let mut task = slot.task.take()?;
        task.fail(error);
        Some(task)
    }
}
