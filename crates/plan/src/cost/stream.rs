//! Experts that stay on disk, and the cache of fixed size that they are read into.
//!
//! A *slot* holds one expert. Each layer has slots of its own, in which experts stay from pass to pass, so a pass over all
//! layers cannot push out what the next one needs. Experts that find no place there go through slots that all layers share.

use std::collections::HashMap;

use tare_formats::{Role, Spec, Tensor, TensorType, room_bytes};
use tare_models::{Experts, WeightId};
use tare_quant::BlockType;

use crate::cost::pack::scales_count;
use crate::cost::placement::Placement;
use crate::cost::scratch::stored_types;
use crate::steps::Steps;

/// Enough that some are read while others are multiplied.
const SHARED_SLOTS: usize = 16;
/// The reads that are under way at once, each on a thread of its own.
pub const READERS: usize = 8;

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ExpertLayer {
    pub stacks: Experts,
    pub experts: usize,
    /// For one expert's gate, up and down matrices.
    pub room_bytes: [u64; 3],
    pub slots: usize,
    step: usize,
    active: usize,
    /// Of all its experts, in the files.
    stored_bytes: u64,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StreamPlan {
    pub layers: Vec<ExpertLayer>,
    pub shared_slots: usize,
    pub shared_room_bytes: [u64; 3],
    /// The bytes of an embedding that is read by the row, if it is.
    pub table_bytes: Option<u64>,
    numbers: Vec<Option<usize>>,
}

impl ExpertLayer {
    /// Each of a model's, with no slots.
    pub(crate) fn all(steps: &Steps, spec: &Spec) -> Vec<Self> {
        let model = &*steps.model;
        let mut stored_bytes = HashMap::new();
        for tensor in spec.tensors.iter().filter(|tensor| is_streamed(tensor)) {
            *stored_bytes.entry(tensor.layer).or_insert(0) += tensor.bytes;
        }
        let room = |id: WeightId| {
            let weight = model.weight(id);
            let scales = |kind| match scales_count(kind, weight) {
                0 => 0,
                count => room_bytes(4 * count as u64),
            };
            let room = |kind: BlockType| room_bytes(kind.bytes(weight.rows() * weight.columns()) as u64) + scales(kind);
            stored_types(id, model, spec).map(room).max().unwrap_or(0)
        };
        let layers = steps.list.iter().enumerate().filter_map(|(index, step)| {
            let stacks = step.experts()?;
            let (experts, active) = step.routing(model)?;
            let room_bytes = [stacks.gate, stacks.up, stacks.down].map(room);
            let stored_bytes = stored_bytes.get(&step.layer).copied().unwrap_or(0);
            Some(Self { stacks, experts, room_bytes, slots: 0, step: index, active, stored_bytes })
        });
        layers.collect()
    }

    fn slot_bytes(&self) -> u64 {
        self.room_bytes.iter().sum()
    }
}

impl StreamPlan {
    /// `None` where no experts are in main memory. `table_bytes` are those of an embedding that only has rows looked up.
    pub(crate) fn new(
        cache_bytes: u64,
        all: &[ExpertLayer],
        steps: &Steps,
        placement: Option<Placement>,
        table_bytes: Option<u64>,
    ) -> Option<Self> {
        let is_on_host =
            |it: &&ExpertLayer| !placement.is_some_and(|gpu| steps.is_offloaded(&steps.list[it.step], gpu));
        let layers = Vec::from_iter(all.iter().filter(is_on_host).copied());
        let mut plan = Self {
            shared_slots: layers.iter().map(|layer| layer.experts).max()?.min(SHARED_SLOTS),
            shared_room_bytes: [0, 1, 2].map(|part| layers.iter().map(|it| it.room_bytes[part]).fold(0, u64::max)),
            table_bytes,
            numbers: layers.iter().map(|layer| steps.list[layer.step].layer).collect(),
            layers,
        };
        plan.share_out(cache_bytes);
        Some(plan)
    }

    /// Every layer keeps the same share of its experts, to within one.
    fn share_out(&mut self, cache_bytes: u64) {
        let whole_bytes = self.whole_cache_bytes();
        if cache_bytes.max(self.cache_bytes()) >= whole_bytes {
            self.shared_slots = 0;
            return self.layers.iter_mut().for_each(|layer| layer.slots = layer.experts);
        }
        let spare_bytes = u128::from(cache_bytes.saturating_sub(self.cache_bytes()));
        for layer in &mut self.layers {
            layer.slots = (layer.experts as u128 * spare_bytes / u128::from(whole_bytes)) as usize;
        }
        let mut left_bytes = cache_bytes.saturating_sub(self.cache_bytes());
        for layer in &mut self.layers {
            if let Some(left) = left_bytes.checked_sub(layer.slot_bytes()) {
                layer.slots += 1;
                left_bytes = left;
            }
        }
    }

    pub fn cache_bytes(&self) -> u64 {
        let own: u64 = self.layers.iter().map(|layer| layer.slots as u64 * layer.slot_bytes()).sum();
        own + self.shared_slots as u64 * self.shared_room_bytes.iter().sum::<u64>()
    }

    /// What a cache of every expert takes.
    pub(crate) fn whole_cache_bytes(&self) -> u64 {
        self.layers.iter().map(|layer| layer.experts as u64 * layer.slot_bytes()).sum()
    }

    /// The experts that the cache keeps, and all that there are.
    pub fn counts(&self) -> [usize; 2] {
        [self.layers.iter().map(|layer| layer.slots).sum(), self.layers.iter().map(|layer| layer.experts).sum()]
    }

    /// What a token reads when none of its experts is in the cache.
    pub fn disk_bytes_per_token(&self) -> u64 {
        self.layers.iter().map(|layer| layer.stored_bytes / layer.experts as u64 * layer.active as u64).sum()
    }

    /// Those of the tensors that stay on disk.
    pub(crate) fn stored_bytes(&self) -> u64 {
        self.layers.iter().map(|layer| layer.stored_bytes).sum::<u64>() + self.table_bytes.unwrap_or(0)
    }

    pub(crate) fn leaves_on_disk(&self, tensor: &Tensor) -> bool {
        match tensor.role {
            Role::Experts => is_streamed(tensor) && self.numbers.contains(&tensor.layer),
            role => role == Role::Embedding && self.table_bytes.is_some(),
        }
    }
}

/// Experts' biases are small, and stay in memory.
fn is_streamed(tensor: &Tensor) -> bool {
    tensor.role == Role::Experts && !tensor.name.ends_with("bias")
}

/// The bytes of an embedding that is not also the head, and whose rows need nothing else to be decoded.
pub(crate) fn table_bytes(spec: &Spec) -> Option<u64> {
    let of_role = |role| spec.tensors.iter().filter(move |tensor| tensor.role == role);
    let is_scaled_apart = |kind| matches!(kind, TensorType::Block(BlockType::F8_E4M3 | BlockType::NVFP4));
    let has_scales = of_role(Role::Embedding).any(|tensor| is_scaled_apart(tensor.kind));
    (of_role(Role::Head).next().is_some() && !has_scales).then(|| of_role(Role::Embedding).map(|it| it.bytes).sum())
}
