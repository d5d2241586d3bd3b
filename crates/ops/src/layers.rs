//! Weights grouped as the operations take them.

use crate::Weight;
use candle_core::Tensor;

pub struct Norm {
    /// In f32.
    pub weight: Tensor,
    pub eps: f32,
}

pub struct Linear {
    pub weight: Weight,
    /// In f32.
    pub bias: Option<Tensor>,
}

pub struct Attention {
    pub norm: Norm,
    /// Query, key and value.
    pub projections: [Linear; 3],
    /// For each head of the queries, and of the keys.
    pub head_norms: Option<[Norm; 2]>,
    pub output: Linear,
}

/// `down(silu(gate(x)) × up(x))`.
pub struct Gated {
    pub gate: Weight,
    pub up: Weight,
    pub down: Weight,
}

pub struct Routed {
    pub router: Weight,
    pub experts: Vec<Gated>,
    /// How many experts a token takes.
    pub active: usize,
    /// Their weights are scaled to sum to one.
    pub normalize: bool,
}
