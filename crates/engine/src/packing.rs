//! When weights are packed. Where they can be used from the map, the first token does not wait for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tare_backends::{Model, Packer, Threads};
use tare_cpu::Isa;
use tare_formats::{Stored, Tensor, Weights};
use tare_models::WeightId;
use tare_plan::FreeMemory;

use crate::error::Result;
use crate::machine::held_bytes;

/// The longest that a pass waits for packing.
const LONGEST_TURN_SECONDS: f64 = 0.5;
/// Packing that has no more than this left takes as much time as the passes do. Longer work takes a smaller share, down to
/// the least, since a short reply would end before it had gained anything.
const QUICK_SECONDS: f64 = 1.0;
const LEAST_SHARE: f64 = 0.125;
/// Between two looks at free memory.
const TIME_BETWEEN_LOOKS: Duration = Duration::from_millis(10);
/// Free memory may fall so far short of the plan before packing stops.
const NOISE_BYTES: u64 = 64 << 20;

/// Whether the system has room for plans of `total_bytes`, of which this process may hold up to `begun_bytes` already. Packed
/// weights cannot be dropped and read again, so [`tare_plan::Pack::Auto`] asks this whatever bound was given.
#[doc(hidden)]
pub fn has_room_to_pack(total_bytes: u64, begun_bytes: u64) -> bool {
    FreeMemory::now().is_some_and(|free| free.bytes.saturating_add(held_bytes(begun_bytes)) >= total_bytes)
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

    /// The weights to build a model from. `held` says which tensors are to be in main memory.
    pub fn ready(self, weights: &Weights, held: impl Fn(&Tensor) -> bool) -> Result<Weights> {
        Ok(if self == Self::Read { weights.holding(held)? } else { weights.clone() })
    }
}

/// The packers of a model and of its guesser. Each pass that yields something earns them a share of the time that it took.
#[derive(Default)]
pub(crate) struct Packing {
    packers: Vec<Packer>,
    /// The plan's total, if packing is to stop once the system lacks room for that. Another process that maps the same file
    /// keeps its pages in memory, so there each packed byte is one more.
    needed_bytes: Option<u64>,
    /// When the latest pass began, until it has yielded.
    pass_start: Option<Instant>,
    /// Earned and not yet spent. A round can take longer than that, and is then paid off.
    credit_seconds: f64,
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
        if arrival.packs() {
            let mut packer = Packer::new(model.clone(), weights, isa, threads.clone())?;
            if !arrival.maps() {
                packer.work_until(None)?;
            }
            self.packers.push(packer);
        }
        Ok(())
    }

    /// Those of the model itself.
    pub fn packed_bytes(&self) -> u64 {
        self.packers.first().map_or(0, Packer::moved_bytes)
    }

    pub fn is_done(&self) -> bool {
        self.packers.iter().all(Packer::is_done)
    }

    /// Until it is done, if no time is given.
    pub fn work(&mut self, time: Option<Duration>) -> Result<()> {
        let deadline = time.map(|time| Instant::now() + time);
        while let Some(packer) = self.packers.iter_mut().find(|packer| !packer.is_done()) {
            if self.needed_bytes.is_some_and(|bytes| !has_room_to_pack(bytes.saturating_sub(NOISE_BYTES), bytes)) {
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

    /// Spends what earlier passes have earned. It may be called twice for one pass.
    pub fn before_pass(&mut self) -> Result<()> {
        if self.is_done() {
            return Ok(());
        }
        if self.credit_seconds > 0.0 {
            let started = Instant::now();
            self.work(Some(Duration::from_secs_f64(self.credit_seconds)))?;
            self.credit_seconds -= started.elapsed().as_secs_f64();
        }
        self.pass_start = Some(Instant::now());
        Ok(())
    }

    /// The latest pass has yielded logits or states.
    pub fn after_pass(&mut self) {
        if let Some(start) = self.pass_start.take() {
            let seconds_left: f64 = self.packers.iter().map(Packer::seconds_left).sum();
            let share = (QUICK_SECONDS / seconds_left).clamp(LEAST_SHARE, 1.0);
            let earned = share * start.elapsed().as_secs_f64();
            self.credit_seconds = (self.credit_seconds + earned).min(LONGEST_TURN_SECONDS);
        }
    }
}
