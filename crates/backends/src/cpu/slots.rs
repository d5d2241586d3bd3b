//! The cache of streamed experts: which slot holds which, and which is given up for a miss.

use std::ops::Range;

use candle_core::Result;
use tare_formats::{Arena, Room};
use tare_models::Experts;
use tare_plan::StreamPlan;

struct ExpertSlot {
    /// For the gate, up and down matrices. One is away while it is read into.
    rooms: [Option<Room>; 3],
    expert: Option<usize>,
    /// The last step that needed it.
    needed_at: u64,
}

struct Layer {
    stacks: Experts,
    own: Range<usize>,
    /// By expert.
    slots: Vec<Option<usize>>,
}

/// Its methods are about the layer of the current step.
pub(super) struct Slots {
    may_pack: bool,
    all: Vec<ExpertSlot>,
    layers: Vec<Layer>,
    /// The first of those that the layers share.
    first_shared: usize,
    free_shared: Vec<usize>,
    layer: usize,
    step: u64,
}

impl Slots {
    pub fn new(plan: &StreamPlan, may_pack: bool) -> Result<Self> {
        let mut arena = Arena::new(plan.cache_bytes() as usize)?;
        let mut slot = |room_bytes: [u64; 3]| ExpertSlot {
            rooms: room_bytes.map(|bytes| Some(arena.take(bytes as usize))),
            expert: None,
            needed_at: 0,
        };
        let mut all = Vec::with_capacity(plan.counts()[0] + plan.shared_slots);
        let mut layers = Vec::new();
        for layer in &plan.layers {
            let own = all.len()..all.len() + layer.slots;
            all.extend(own.clone().map(|_| slot(layer.room_bytes)));
            layers.push(Layer { stacks: layer.stacks, own, slots: vec![None; layer.experts] });
        }
        let first_shared = all.len();
        all.extend((0..plan.shared_slots).map(|_| slot(plan.shared_room_bytes)));
        Ok(Self {
            may_pack,
            free_shared: (first_shared..all.len()).collect(),
            all,
            layers,
            first_shared,
            layer: 0,
            step: 0,
        })
    }

    /// Read from the rooms themselves.
    pub fn bytes(&self) -> u64 {
        self.all.iter().flat_map(|slot| slot.rooms.iter().flatten()).map(|room| room.len() as u64).sum()
    }

    pub fn begin_step(&mut self, stacks: Experts) {
        self.layer = self.layers.iter().position(|it| it.stacks == stacks).expect("the plan has every streamed layer");
        self.step += 1;
    }

    /// Whether an expert is here. If so, it stays for this step.
    pub fn keep(&mut self, expert: usize) -> bool {
        self.layers[self.layer].slots[expert].inspect(|&slot| self.all[slot].needed_at = self.step).is_some()
    }

    /// Gives an expert the layer's slot that was needed longest ago, or if this step needs them all, a shared one. Returns
    /// whether there was any.
    pub fn admit(&mut self, expert: usize) -> bool {
        let layer = &mut self.layers[self.layer];
        let oldest = layer.own.clone().min_by_key(|&slot| self.all[slot].needed_at);
        let own = oldest.filter(|&slot| self.all[slot].needed_at < self.step);
        let Some(index) = own.or_else(|| self.free_shared.pop()) else { return false };
        let slot = &mut self.all[index];
        if let Some(earlier) = slot.expert.replace(expert) {
            layer.slots[earlier] = None;
        }
        slot.needed_at = self.step;
        layer.slots[expert] = Some(index);
        true
    }

    /// Whether an expert is in a slot that another may be waiting for.
    pub fn is_passing(&self, expert: usize) -> bool {
        self.layers[self.layer].slots[expert].is_some_and(|slot| slot >= self.first_shared)
    }

    /// Whether an expert is packed as it arrives in its slot. That takes about ten uses to pay, so it is left out where the
    /// expert is only passing, or the layer has room for less than half of its experts.
    pub fn is_packed(&self, expert: usize) -> bool {
        let layer = &self.layers[self.layer];
        self.may_pack && 2 * layer.own.len() >= layer.slots.len() && !self.is_passing(expert)
    }

    /// Empties an expert's slot, if it has one.
    pub fn forget(&mut self, expert: usize) {
        let Some(slot) = self.layers[self.layer].slots[expert].take() else { return };
        self.all[slot].expert = None;
        self.all[slot].needed_at = 0;
        self.free_shared.extend((slot >= self.first_shared).then_some(slot));
    }

    fn slot_of(&self, expert: usize) -> usize {
        self.layers[self.layer].slots[expert].expect("the expert has a slot")
    }

    pub fn room(&self, expert: usize, matrix: usize) -> &[u8] {
        self.all[self.slot_of(expert)].rooms[matrix].as_deref().expect("the matrix has been read")
    }

    /// Where a room is taken from to be read into, and put back.
    pub fn room_mut(&mut self, expert: usize, matrix: usize) -> &mut Option<Room> {
        let slot = self.slot_of(expert);
        &mut self.all[slot].rooms[matrix]
    }
}
