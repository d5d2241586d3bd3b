//! How a model is shared between a GPU and the CPU.

/// The default puts everything on the GPU but the embedding, of which a step reads only its tokens' rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Split {
    /// Only this many of the last layers go on the GPU, with their caches and the head.
    pub gpu_layers: Option<usize>,
    pub cpu_experts: CpuExperts,
}

/// The experts that stay in main memory, with their router, and run on the CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CpuExperts {
    #[default]
    None,
    /// Those of so many first layers.
    FirstLayers(usize),
    All,
}

impl Split {
    /// Leaves the GPU out.
    pub const CPU_ONLY: Self = Self { gpu_layers: Some(0), cpu_experts: CpuExperts::None };

    /// The first of a model's `layers` that is on the GPU.
    pub fn first_layer(self, layers: usize) -> usize {
        layers.saturating_sub(self.gpu_layers.unwrap_or(layers))
    }
}
