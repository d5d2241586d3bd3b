//! The part of a run that lives on a GPU.

use std::collections::{HashMap, HashSet};

use tare_formats::{Role, Spec};
use tare_models::{Heads, WeightId};

use crate::scratch::{Needs, Scratch};
use crate::settings::Offload;
use crate::steps::Steps;

/// The context, the kernels' code, cuBLAS's workspace and the recorded graphs.
pub const DRIVER_BYTES: u64 = 900_000_000;
/// What the driver and cuBLAS take of main memory.
pub(crate) const HOST_DRIVER_BYTES: u64 = 800_000_000;
/// The allocator's pool rounds and fragments; allow this fraction of what is in it.
const SLACK_DIVISOR: u64 = 64;
/// Candle's workspace for quantised products, and weights widened to f32 by the check at load.
const WORKSPACE_BYTES: u64 = 64_000_000;

/// The bytes of the matrices that leave main memory, and of those on the GPU, which has its own copy of a tied head.
///
/// A tensor's role and shape tell where it goes, unless the model has `steps` of its own that know better.
pub(crate) fn offloaded_bytes(offload: Offload, spec: &Spec, layers: usize, steps: Option<&Steps>) -> (u64, u64) {
    let known = steps.map(|steps| goes_as_a_matrix(steps, spec, offload)).unwrap_or_default();
    let resident = || spec.tensors.iter().filter(|tensor| tensor.role.is_resident());
    let of_role = |role| {
        resident().filter(|tensor| tensor.role == role && tensor.shape.len() > 1).map(|it| it.bytes).sum::<u64>()
    };
    let in_layers = resident().filter(|tensor| {
        let stays = tensor.shape.len() < 2 || offload.cpu_moe && matches!(tensor.role, Role::Experts | Role::Router);
        let goes = known.get(tensor.name.as_str()).copied().unwrap_or(!stays);
        goes && tensor.layer.is_some_and(|layer| layer >= offload.first_layer(layers))
    });
    let moved = in_layers.map(|tensor| tensor.bytes).sum::<u64>() + of_role(Role::Head);
    (moved, moved + if of_role(Role::Head) == 0 { of_role(Role::Embedding) } else { 0 })
}

/// For the tensor of each weight, or of its first expert.
fn goes_as_a_matrix<'a>(steps: &Steps, spec: &'a Spec, offload: Offload) -> HashMap<&'a str, bool> {
    let offloaded: HashSet<WeightId> = steps.offloaded_weights(offload).into_iter().collect();
    let weights = steps.model.weights.iter().enumerate().filter_map(|(index, weight)| {
        let goes = !weight.is_widened() && offloaded.contains(&WeightId(index));
        Some((spec.tensor_of(weight, 0)?.name.as_str(), goes))
    });
    weights.collect()
}

/// The tuned path's buffers, in 4-byte words, and a bound on what Candle's operations allocate as they go.
/// None grows with the context.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuScratch {
    /// The most tokens in one pass. The activations, the RoPE angles and the positions have this many rows.
    pub rows: usize,
    /// A feed-forward's inner activations.
    pub inner: usize,
    pub partials: usize,
    pub scores: usize,
    pub choices: usize,
    /// Each chosen expert's result, in prefill.
    pub results: usize,
    pub logits: usize,
    /// With the norms and biases. Computed.
    pub buffer_bytes: u64,
    /// Estimated.
    pub passing_bytes: u64,
}

impl GpuScratch {
    /// The most tokens in a pass that takes the decode kernels.
    pub const FEW_TOKENS: usize = 4;
    /// The parts that those kernels cut a cache into.
    pub const SPLITS: usize = 64;
    /// Tokens that prefill groups by expert at a time.
    pub const GROUPED_TOKENS: usize = 512;
    /// Keys that the portable path attends over at a time.
    pub const TILE_TOKENS: usize = 512;

    pub(crate) fn new(needs: &Needs, host: &Scratch) -> Self {
        let experts = needs.routings.iter().map(|&(experts, _)| experts).max().unwrap_or(0);
        let active = needs.routings.iter().map(|&(_, active)| active).max().unwrap_or(0);
        let few = Self::FEW_TOKENS;
        let grouped = host.rows.clamp(few, Self::GROUPED_TOKENS);
        let queries = needs.most(Heads::query_width);
        let mut scratch = Self {
            rows: host.rows,
            inner: (few * needs.dense_inner).max(grouped * needs.routed_inner),
            partials: few * Self::SPLITS * needs.most(|heads| heads.queries * (heads.key_dim + 2)),
            scores: grouped * experts,
            choices: grouped * 2 * active,
            results: grouped * active * needs.hidden,
            logits: few * needs.vocab,
            ..Self::default()
        };
        let bytes = |a_row: usize, once: usize| {
            (host.rows as u64).saturating_mul(a_row as u64).saturating_add(once as u64).saturating_mul(4)
        };
        let a_row = needs.activations_apart + needs.angles + 1;
        let routing = scratch.scores + scratch.choices + scratch.results;
        let once = scratch.inner + scratch.partials + routing + scratch.logits + host.vectors;
        scratch.buffer_bytes = bytes(a_row, once);
        // Each operation's result is a new tensor, and a few of the widest are alive at once.
        let widest = (5 * needs.most(|heads| heads.queries) * Self::TILE_TOKENS + 8 * queries)
            .max(5 * needs.widest.max(needs.routed_inner) + 4 * active * needs.hidden);
        let once = 4 * needs.most(Heads::key_width) * Self::TILE_TOKENS + 4 * needs.delta_matrices + 2 * host.logits;
        let passing = bytes(widest + 4 * needs.hidden, once);
        scratch.passing_bytes = passing.saturating_add(WORKSPACE_BYTES);
        scratch
    }
}

/// Weights + cache + scratch + driver, on the GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuPlan {
    pub offload: Offload,
    pub layers: usize,
    pub weights_bytes: u64,
    /// Its layers' part of every slot's cache.
    pub kv_bytes: u64,
    pub scratch: GpuScratch,
    /// Of `weights_bytes`, what main memory is spared.
    pub(crate) moved_bytes: u64,
}

impl GpuPlan {
    pub fn scratch_bytes(&self) -> u64 {
        self.scratch.buffer_bytes.saturating_add(self.scratch.passing_bytes)
    }

    fn allocated_bytes(&self) -> u64 {
        (self.weights_bytes + self.kv_bytes).saturating_add(self.scratch_bytes())
    }

    /// The driver's and cuBLAS's share. Always an estimate.
    pub fn driver_bytes(&self) -> u64 {
        DRIVER_BYTES + self.allocated_bytes() / SLACK_DIVISOR
    }

    pub fn total_bytes(&self) -> u64 {
        self.allocated_bytes().saturating_add(self.driver_bytes())
    }
}
