//! Sharing models that are too large for a GPU between it and the host.

use crate::config::split::{CpuExperts, Split};
use crate::cost::plan::Plan;
use crate::fit::budget::{Budget, largest};

/// A GPU's memory is taken to be this many times as fast as main memory.
const GPU_SPEED: u64 = 8;
/// A step's way to the host and back takes about as long as reading this much of main memory.
const CROSSING_BYTES: u64 = 2_000_000;

impl Plan {
    /// How it is shared with a GPU, if at all.
    pub fn split(&self) -> Split {
        self.settings.gpu.unwrap_or(Split::CPU_ONLY)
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
    fn with_split(&self, split: Option<Split>) -> Option<Self> {
        self.with(|settings| settings.gpu = split).ok()
    }

    /// Of the splits numbered from 1 to `most`, which put ever more on the GPU, the last that it has room for.
    fn fullest(&self, most: usize, split: impl Fn(usize) -> Split) -> Option<Self> {
        let has_room = |number| self.with_split(Some(split(number))).is_some_and(|budget| !budget.overfills_gpu());
        match largest(most, has_room) {
            0 => None,
            number => self.with_split(Some(split(number))),
        }
    }

    /// The first model's split, where the GPU is too small.
    fn overfull(&self) -> Option<Split> {
        if self.overfills_gpu() { self.plans.first()?.settings.gpu } else { None }
    }

    fn with_most_layers(&self, cpu_experts: CpuExperts) -> Option<Self> {
        let most = self.plans.iter().filter_map(|plan| plan.gpu.as_ref()).map(|gpu| gpu.layers).max()?;
        self.fullest(most, |layers| Split { gpu_layers: Some(layers), cpu_experts })
    }

    /// Where the GPU is too small: the splits with main memory that fit. All experts on the CPU comes first, then as few as
    /// is enough, then the most layers that the GPU can hold.
    pub(crate) fn splits(&self) -> Vec<Self> {
        let Some(asked) = self.overfull() else { return Vec::new() };
        let all_experts = self.with_split(Some(Split { cpu_experts: CpuExperts::All, ..asked }));
        let layers = self.plans.iter().map(|plan| plan.steps().model.shape.layers.len()).max().unwrap_or(0);
        let some_experts =
            self.fullest(layers, |on_gpu| Split { cpu_experts: CpuExperts::FirstLayers(layers - on_gpu), ..asked });
        let some_layers = self.with_most_layers(asked.cpu_experts);
        [all_experts, some_experts, some_layers].into_iter().flatten().filter(Self::fits).collect()
    }

    /// Where the GPU is too small: the split that fits and is estimated to decode fastest. It may be the CPU alone.
    pub(crate) fn fastest_split(&self) -> Option<Self> {
        self.overfull()?;
        let others = [self.with_most_layers(CpuExperts::All), self.with_split(None)];
        let fitting = self.splits().into_iter().chain(others.into_iter().flatten().filter(Self::fits));
        fitting.min_by_key(|budget| budget.sum(Plan::decode_cost))
    }
}
