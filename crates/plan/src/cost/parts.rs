//! A plan as a list of named parts.

use std::fmt;

use crate::cost::basis::Basis;
use crate::cost::plan::Plan;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PartName {
    Weights,
    Cache,
    Scratch,
    Runtime,
    Snapshots,
    Draft,
    Experts,
    Vision,
    /// A GPU's driver, cuBLAS and allocator.
    Driver,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    pub name: PartName,
    pub bytes: u64,
    pub basis: Basis,
}

impl PartName {
    /// Whether most plans have none of it.
    pub fn is_rare(self) -> bool {
        matches!(self, Self::Snapshots | Self::Draft | Self::Experts | Self::Vision)
    }
}

impl fmt::Display for PartName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Weights => "weights",
            Self::Cache => "cache",
            Self::Scratch => "scratch",
            Self::Runtime => "runtime",
            Self::Snapshots => "snapshots",
            Self::Draft => "draft",
            Self::Experts => "experts",
            Self::Vision => "vision",
            Self::Driver => "driver",
        })
    }
}

impl Plan {
    /// What is in main memory. They add up to [`Self::total_bytes`].
    pub fn host_parts(&self) -> Vec<Part> {
        // A drafting model has a runtime of its own.
        let draft_basis = if self.draft().drafter().is_some() { Basis::Estimated } else { Basis::Computed };
        vec![
            Part { name: PartName::Weights, bytes: self.weights_bytes(), basis: self.weights_basis },
            Part { name: PartName::Cache, bytes: self.kv_bytes(), basis: self.kv_basis },
            Part { name: PartName::Scratch, bytes: self.scratch_bytes(), basis: self.scratch_basis },
            Part { name: PartName::Runtime, bytes: self.runtime_bytes(), basis: Basis::Estimated },
            Part { name: PartName::Snapshots, bytes: self.snapshot_bytes(), basis: self.kv_basis },
            Part { name: PartName::Draft, bytes: self.draft_bytes(), basis: draft_basis },
            Part { name: PartName::Experts, bytes: self.expert_cache_bytes(), basis: Basis::Computed },
            Part { name: PartName::Vision, bytes: self.vision_bytes(), basis: Basis::Estimated },
        ]
    }

    /// What is on the GPU, if one is used. They add up to [`Self::gpu_bytes`].
    pub fn gpu_parts(&self) -> Vec<Part> {
        let Some(gpu) = &self.gpu else { return Vec::new() };
        vec![
            Part { name: PartName::Weights, bytes: gpu.weights_bytes, basis: self.weights_basis },
            Part { name: PartName::Cache, bytes: gpu.kv_bytes, basis: self.kv_basis },
            Part { name: PartName::Scratch, bytes: gpu.scratch_bytes(), basis: Basis::Estimated },
            Part { name: PartName::Driver, bytes: gpu.driver_bytes(), basis: Basis::Estimated },
            Part { name: PartName::Snapshots, bytes: gpu.snapshot_bytes, basis: self.kv_basis },
        ]
    }

    /// In main memory.
    pub fn total_bytes(&self) -> u64 {
        self.host_parts().iter().fold(0, |total, part| total.saturating_add(part.bytes))
    }
}
