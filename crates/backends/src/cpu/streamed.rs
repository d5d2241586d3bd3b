//! A step's experts where they stay on disk: the misses are read while those at hand are multiplied.
//!
//! A token's sum must take its experts in order, or its bits would depend on what the cache holds. So the second products
//! go in order, and whenever the next expert has yet to arrive, later ones have their first products.

use std::ops::Range;

use candle_core::{Error, Result};
use tare_cpu::Isa;
use tare_cpu::input::Inputs;
use tare_cpu::thread_pool::Workers;
use tare_plan::StreamPlan;

use super::experts::{Sorted, Stacks};
use super::readers::{Done, Part, Readers};
use super::slots::Slots;
use crate::reads::ExpertReads;

/// The most experts that are multiplied at once while others wait for a slot, or for their turn.
const BATCH_EXPERTS: usize = 4;
const MATRICES: usize = 3;

/// An expert that the step needs.
struct Needed {
    expert: usize,
    bands: Range<usize>,
    /// Its matrices that are not here.
    missing: usize,
    is_gated: bool,
}

pub(super) struct Streamed {
    slots: Slots,
    readers: Readers,
    needed: Vec<Needed>,
    /// The reads of those before this place have been asked for.
    asked: usize,
    /// The embedding is read by the row.
    pub reads_rows: bool,
}

/// What a step's experts multiply, and where their results go.
pub(super) struct Buffers<'a> {
    pub inputs: Inputs<'a>,
    pub inner: &'a mut [f32],
    /// For `inner` once it is prepared.
    pub inner_inputs: &'a mut [f32],
    pub out: &'a mut [f32],
}

impl Streamed {
    pub fn new(plan: &StreamPlan, isa: Isa, may_pack: bool) -> Result<Self> {
        let most = plan.layers.iter().map(|layer| layer.experts).max().unwrap_or(0);
        Ok(Self {
            slots: Slots::new(plan, may_pack)?,
            readers: Readers::start(MATRICES * most, isa)?,
            needed: Vec::with_capacity(most),
            asked: 0,
            reads_rows: plan.table_bytes.is_some(),
        })
    }

    pub fn cache_bytes(&self) -> u64 {
        self.slots.bytes()
    }

    pub fn take_reads(&mut self) -> ExpertReads {
        std::mem::take(&mut self.readers.tally)
    }

    /// Finds the hits, and starts to read the misses. [`Self::finish`] must follow.
    pub fn begin(&mut self, stacks: Stacks, sorted: &Sorted) {
        self.slots.begin_step(stacks.ids);
        self.needed.clear();
        self.asked = 0;
        for (expert, bands) in sorted.by_expert() {
            let is_hit = self.slots.keep(expert);
            *(if is_hit { &mut self.readers.tally.hits } else { &mut self.readers.tally.misses }) += 1;
            self.needed.push(Needed { expert, bands, missing: if is_hit { 0 } else { MATRICES }, is_gated: false });
        }
        self.ask(stacks);
    }

    /// Adds the experts' results to `out`. After an error the cache is still sound.
    pub fn finish(&mut self, workers: &mut Workers, stacks: Stacks, sorted: &Sorted, buffers: Buffers) -> Result<()> {
        self.multiply(workers, stacks, sorted, buffers).map_err(|error| {
            while let Some(done) = self.readers.wait() {
                // The first error is the one to report.
                let _ = self.receive(done);
            }
            for &Needed { expert, missing, .. } in &self.needed {
                if missing > 0 || self.slots.is_passing(expert) {
                    self.slots.forget(expert);
                }
            }
            Error::Msg(error.to_string())
        })
    }

    fn multiply(
        &mut self,
        workers: &mut Workers,
        stacks: Stacks,
        sorted: &Sorted,
        Buffers { inputs, inner, inner_inputs, out }: Buffers,
    ) -> tare_formats::Result<()> {
        let mut next = 0;
        while next < self.needed.len() {
            while let Some(done) = self.readers.finished() {
                self.receive(done)?;
            }
            let due = self.due(next);
            let among = if due.is_empty() { next..self.needed.len() } else { due.clone() };
            if let Some(run) = self.ungated(among, if due.is_empty() { BATCH_EXPERTS } else { usize::MAX }) {
                stacks.within(&self.slots).gate(workers, &inputs, &sorted.part(self.bands(&run)), inner);
                self.needed[run].iter_mut().for_each(|needed| needed.is_gated = true);
            } else if due.is_empty() {
                let done = self.readers.wait().expect("the next expert was asked for before any later one");
                self.receive(done)?;
            } else {
                stacks.within(&self.slots).add_down(workers, &sorted.part(self.bands(&due)), inner, inner_inputs, out);
                next = due.end;
                for &Needed { expert, .. } in &self.needed[due] {
                    if self.slots.is_passing(expert) {
                        self.slots.forget(expert);
                    }
                }
                self.ask(stacks);
            }
        }
        Ok(())
    }

    /// Asks for the misses in order, as far as there are slots.
    fn ask(&mut self, stacks: Stacks) {
        while let Some(&Needed { expert, missing, .. }) = self.needed.get(self.asked) {
            if missing > 0 {
                if !self.slots.admit(expert) {
                    return;
                }
                for matrix in 0..MATRICES {
                    let room = self.slots.room_mut(expert, matrix).take().expect("no read is using a free slot");
                    let part = Part { place: self.asked, matrix, is_to_be_packed: self.slots.is_packed(expert) };
                    self.readers.ask(part, stacks.stored(expert, matrix), room);
                }
            }
            self.asked += 1;
        }
    }

    fn receive(&mut self, Done { part, room, read, .. }: Done) -> tare_formats::Result<()> {
        let needed = &mut self.needed[part.place];
        *self.slots.room_mut(needed.expert, part.matrix) = Some(room);
        read.map(|_| needed.missing -= 1)
    }

    /// The experts from `next` on that are here. It stops at a few shared slots, so that the others are read into meanwhile.
    fn due(&self, next: usize) -> Range<usize> {
        let mut passing = 0;
        let here = self.needed[next..].iter().take_while(|needed| {
            passing += usize::from(self.slots.is_passing(needed.expert));
            needed.missing == 0 && passing <= BATCH_EXPERTS
        });
        next..next + here.count()
    }

    /// The first run of at most `most` experts that are here and have not had their first products.
    fn ungated(&self, mut among: Range<usize>, most: usize) -> Option<Range<usize>> {
        let is_waiting = |place: &usize| self.needed[*place].missing == 0 && !self.needed[*place].is_gated;
        let first = among.find(is_waiting)?;
        Some(first..first + 1 + among.take(most - 1).take_while(is_waiting).count())
    }

    fn bands(&self, places: &Range<usize>) -> Range<usize> {
        self.needed[places.start].bands.start..self.needed[places.end - 1].bands.end
    }
}
