//! Sharing models that are too large for a GPU between it and the host.

use crate::budget::{Budget, largest};
use crate::plan::Plan;
use crate::settings::{Extras, Offload, Settings};

/// A GPU's memory is taken to be this many times as fast as main memory.
const GPU_SPEED: u64 = 8;
/// A step's way to the host and back takes about as long as reading this much of main memory.
const CROSSING_BYTES: u64 = 2_000_000;

/// How a model is shared between a GPU and the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Split {
    /// `None` is the CPU alone.
    pub offload: Option<Offload>,
    /// As in [`Extras`].
    pub cpu_moe_layers: Option<usize>,
}

impl Plan {
    pub fn split(&self) -> Split {
        Split { offload: self.settings.gpu, cpu_moe_layers: self.extras().cpu_moe_layers }
    }

    /// The time of a decode step with the cache half full, as the bytes of main memory that take as long to read.
    fn decode_cost(&self) -> u64 {
        let cache_bytes = |all_slots: u64| all_slots / self.settings.slots as u64 / 2;
        let all_bytes = self.read_bytes_per_token() + self.sequence_bytes() / 2;
        let Some(gpu) = &self.gpu else { return all_bytes };
        let on_gpu = (gpu.shares.read_bytes + cache_bytes(gpu.kv_bytes)).min(all_bytes);
        all_bytes - on_gpu + on_gpu / GPU_SPEED + CROSSING_BYTES * gpu.shares.layers_without_experts
    }
}

impl Budget {
    fn with_split(&self, Split { offload, cpu_moe_layers }: Split) -> Option<Self> {
        let changed = |plan: &Plan| {
            let plan = plan.with(&Settings { gpu: offload, ..plan.settings.clone() }).ok()?;
            let extras = Extras { cpu_moe_layers, ..plan.extras() };
            plan.with_extras(extras).ok()
        };
        Some(Self { plans: self.plans.iter().map(changed).collect::<Option<_>>()?, ..*self })
    }

    /// Of the splits numbered from 1 to `most`, which put ever more on the GPU, the last that it has room for.
    fn fullest(&self, most: usize, split: impl Fn(usize) -> Split) -> Option<Self> {
        let has_room = |it: Self| it.gpu_bytes() <= self.gpu_memory_bytes;
        let number = largest(most, |number| self.with_split(split(number)).is_some_and(has_room));
        self.with_split(split(number)).filter(|_| number > 0)
    }

    /// The first model's split, where the GPU is too small.
    fn overfull(&self) -> Option<Split> {
        self.plans.first().filter(|_| self.gpu_bytes() > self.gpu_memory_bytes).map(Plan::split)
    }

    fn with_most_layers(&self, asked: Split) -> Option<Self> {
        let offload = asked.offload?;
        let most = self.plans.iter().filter_map(|plan| plan.gpu.as_ref()).map(|gpu| gpu.layers).max()?;
        self.fullest(most, |layers| Split { offload: Some(Offload { layers: Some(layers), ..offload }), ..asked })
    }

    /// Where the GPU is too small: the splits with main memory that fit, as budgets. All experts on the CPU comes
    /// first, then as few as is enough, then the most layers that the GPU can hold.
    pub fn splits(&self) -> Vec<Self> {
        let Some(asked) = self.overfull() else { return Vec::new() };
        let offload = asked.offload.map(|offload| Offload { cpu_moe: true, ..offload });
        let all_experts = self.with_split(Split { offload, cpu_moe_layers: None });
        let layers = self.plans.iter().map(|plan| plan.steps().model.shape.layers.len()).max().unwrap_or(0);
        let some_experts = self.fullest(layers, |on_gpu| Split { offload, cpu_moe_layers: Some(layers - on_gpu) });
        [all_experts, some_experts, self.with_most_layers(asked)].into_iter().flatten().filter(Self::fits).collect()
    }

    /// Where the GPU is too small: the split that fits and is estimated to decode fastest. It may be the CPU alone.
    pub fn fastest_split(&self) -> Option<Self> {
        let offload = self.overfull()?.offload.map(|offload| Offload { cpu_moe: true, ..offload });
        let without_experts = self.with_most_layers(Split { offload, cpu_moe_layers: None });
        let without_gpu = self.with_split(Split { offload: None, cpu_moe_layers: None });
        let others = [without_experts, without_gpu].into_iter().flatten().filter(Self::fits);
        self.splits().into_iter().chain(others).min_by_key(|it| it.plans.iter().map(Plan::decode_cost).sum::<u64>())
    }
}
