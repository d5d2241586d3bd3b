//! When weights are packed. Where they can be used from the map, the first token does not wait for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tare_backends::{Model, Packer, Threads};
use tare_cpu::Isa;
use tare_formats::{Stored, Tensor, Weights};
use tare_models::WeightId;
use tare_plan::steps::Steps;
use tare_system::FreeMemory;

use crate::error::Result;
use crate::system::held_bytes;

/// The longest that a pass waits for packing.
const LONGEST_TURN: Duration = Duration::from_millis(500);
/// Packing is done once passes have taken this many times as long as it does.
const SPREAD: f64 = 8.0;
/// Between two looks at free memory.
const TIME_BETWEEN_LOOKS: Duration = Duration::from_millis(10);
/// Free memory may fall so far short of the plan before packing stops.
const NOISE_BYTES: u64 = 64 << 20;

/// Whether the system still has room for a plan, of which this process holds some already.
fn has_room(plan_bytes: u64) -> bool {
    FreeMemory::now().is_some_and(|free| free.bytes.saturating_add(held_bytes(plan_bytes) + NOISE_BYTES) >= plan_bytes)
}

/// How a model's weights come into main memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arrival {
    Mapped,
    MappedThenPacked,
    /// Into memory of the process's own, with no page of a file mapped.
    Read,
    ReadAndPacked,
}

impl Arrival {
    pub fn of(must_be_read: bool, packs: bool) -> Self {
        match (must_be_read, packs) {
            (false, false) => Self::Mapped,
            (false, true) if Stored::CAN_RELEASE => Self::MappedThenPacked,
            (true, false) => Self::Read,
            (_, true) => Self::ReadAndPacked,
        }
    }

    pub fn maps(self) -> bool {
        matches!(self, Self::Mapped | Self::MappedThenPacked)
    }

    pub fn packs(self) -> bool {
        matches!(self, Self::MappedThenPacked | Self::ReadAndPacked)
    }

    /// Builds a model that is wholly in main memory. A mapped file is read in first.
    pub fn model(self, steps: &Arc<Steps>, weights: &Weights) -> Result<Model> {
        if self.maps() {
            weights.populate();
        }
        Ok(Model::new(steps.clone(), weights)?)
    }

    /// The weights to build a model from. `held` says which tensors are to be in main memory.
    pub fn ready(self, weights: &Weights, held: impl Fn(&Tensor) -> bool) -> Result<Weights> {
        Ok(if self == Self::Read { weights.holding(held)? } else { weights.clone() })
    }
}

/// The packers of a model and of its drafter. They work between passes, and whenever the caller says that it is idle.
#[derive(Default)]
pub(crate) struct Packing {
    packers: Vec<Packer>,
    /// The model's bytes, if they were all packed as it loaded.
    packed_at_load: Option<u64>,
    /// The plan's total, if packing is to stop once the system lacks room for that. Another process that maps the same file
    /// keeps its pages in memory, so there each packed byte is one more.
    needed_bytes: Option<u64>,
    /// When the latest pass began, until it has yielded.
    pass_start: Option<Instant>,
    passes: Passes,
}

impl Packing {
    pub fn new(needed_bytes: Option<u64>) -> Self {
        Self { needed_bytes, ..Self::default() }
    }

    pub fn add(
        &mut self,
        arrival: Arrival,
        model: &Arc<Model>,
        weights: &[WeightId],
        isa: Isa,
        threads: &Threads,
    ) -> Result<()> {
        if arrival == Arrival::MappedThenPacked {
            self.packers.push(Packer::new(model.clone(), weights, isa, threads.clone())?);
        } else if arrival == Arrival::ReadAndPacked {
            // On threads of its own, since another model may be using the given ones for its replies.
            let mut packer = Packer::new(model.clone(), weights, isa, Threads::start(threads.count())?)?;
            packer.work_until(None)?;
            if self.packers.is_empty() {
                self.packed_at_load.get_or_insert(packer.moved_bytes());
            }
        }
        Ok(())
    }

    /// The bytes packed so far of the model itself, without its drafter's.
    pub fn packed_bytes(&self) -> u64 {
        self.packed_at_load.or(self.packers.first().map(Packer::moved_bytes)).unwrap_or(0)
    }

    pub fn is_done(&self) -> bool {
        self.packers.iter().all(Packer::is_done)
    }

    /// Packs for about `time`, or with none until all is packed.
    pub fn work(&mut self, time: Option<Duration>) -> Result<()> {
        let deadline = time.map(|time| Instant::now() + time);
        while let Some(packer) = self.packers.iter_mut().find(|packer| !packer.is_done()) {
            if self.needed_bytes.is_some_and(|bytes| !has_room(bytes)) {
                packer.give_up();
                continue;
            }
            let next_look = Instant::now() + TIME_BETWEEN_LOOKS;
            packer.work_until(Some(deadline.map_or(next_look, |deadline| deadline.min(next_look))))?;
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                break;
            }
        }
        Ok(())
    }

    /// Does as much packing as earlier passes have earned. Calling this twice for one pass does no harm.
    pub fn before_pass(&mut self) -> Result<()> {
        if self.is_done() {
            return Ok(());
        }
        let spent = self.packers.iter().map(Packer::time_spent).sum();
        if let Some(time) = self.passes.time_to_pack(spent, self.share_done()) {
            self.work(Some(time))?;
        }
        self.pass_start = Some(Instant::now());
        Ok(())
    }

    /// The latest pass has yielded logits or states.
    pub fn after_pass(&mut self) {
        if let Some(start) = self.pass_start.take() {
            self.passes.add(start.elapsed());
        }
    }

    fn share_done(&self) -> f64 {
        let moved_bytes: u64 = self.packers.iter().map(Packer::moved_bytes).sum();
        let all_bytes: u64 = self.packers.iter().map(Packer::all_bytes).sum();
        moved_bytes as f64 / all_bytes as f64
    }
}

/// The passes so far, which set the pace of packing.
///
/// Packed weights save about a quarter of a decode step, so a short reply can end before packing has paid for itself. The
/// packed share therefore grows with the square of the time in passes. Wherever a reply ends, it has then taken at most 5%
/// longer than from the map alone.
#[derive(Default)]
struct Passes {
    count: u32,
    /// Each pass counts as this long, since packing saves no more of a prompt's pass than of a decode step.
    shortest: Duration,
}

impl Passes {
    fn add(&mut self, time: Duration) {
        self.shortest = if self.count == 0 { time } else { self.shortest.min(time) };
        self.count += 1;
    }

    /// How long to pack before the next pass, given that `share_done` of the work has taken `spent`.
    fn time_to_pack(&self, spent: Duration, share_done: f64) -> Option<Duration> {
        if self.count < 2 {
            // The first pass read a prompt, so nothing is known yet about a decode step.
            return None;
        } else if share_done == 0.0 {
            // The shortest turn shows how fast packing is.
            return Some(Duration::ZERO);
        }
        let whole_seconds = spent.as_secs_f64() / share_done;
        let passes_seconds = self.shortest.as_secs_f64() * f64::from(self.count);
        let share_due = (passes_seconds / (SPREAD * whole_seconds)).powi(2).min(1.0);
        if share_due <= share_done {
            return None;
        }
        Some(Duration::from_secs_f64((share_due - share_done) * whole_seconds).min(LONGEST_TURN))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A reply on a pretended clock, where a step from the map takes 8 ms and a packed one 6. Returns the most that it has
    /// taken over the map's time at any token, and the token by which all was packed.
    fn reply(bytes: f64, bytes_per_s: f64) -> (f64, u32) {
        let packing_seconds = bytes / bytes_per_s;
        let round_seconds = 8e6 / bytes_per_s;
        let mut passes = Passes::default();
        let mut clock = 1.0;
        let mut spent = 0.0;
        let mut worst: f64 = 0.0;
        passes.add(Duration::from_secs(1));
        while spent < packing_seconds {
            if let Some(time) = passes.time_to_pack(Duration::from_secs_f64(spent), spent / packing_seconds) {
                let turn = (time.as_secs_f64() / round_seconds).ceil().max(1.0) * round_seconds;
                spent += turn;
                clock += turn;
            }
            let step = 0.008 - 0.002 * spent / packing_seconds;
            clock += step;
            worst = worst.max(clock / (1.0 + 0.008 * f64::from(passes.count)));
            passes.add(Duration::from_secs_f64(step));
        }
        (worst, passes.count)
    }

    #[test]
    fn no_reply_loses_over_a_twentieth_to_packing_and_quick_packing_ends_soon() {
        for (bytes, bytes_per_s, most_tokens) in [(0.4e9, 12e9, 50), (0.4e9, 0.8e9, 700), (16e9, 0.8e9, 28_000)] {
            let (worst, tokens) = reply(bytes, bytes_per_s);
            assert!(worst < 1.05 && tokens < most_tokens, "{bytes} at {bytes_per_s}: {worst} times, {tokens} tokens");
        }
    }
}
