//! The part of a run that lives on a GPU.

use tare_formats::Spec;
use tare_models::{Heads, Op};
use tare_quant::BlockType;

use crate::config::settings::Settings;
use crate::cost::placement::{Placement, Shares};
use crate::cost::scratch::{Needs, Scratch, stored_types};
use crate::steps::{Steps, Work};

/// What a process's context, kernels and cuBLAS are taken to need, where there is no card to ask. On a card that others use too,
/// no more than this of the memory in use is put down to this process.
pub const DRIVER_BYTES: u64 = 836_000_000;
/// What the driver takes later: the recorded graphs, and the kernels of cuBLAS and Candle that it loads at their first use.
const LATE_DRIVER_BYTES: u64 = 64_000_000;
/// What the driver and cuBLAS take of main memory.
pub(crate) const HOST_DRIVER_BYTES: u64 = 800_000_000;
/// What of that a build with CUDA takes as it starts, even if it then uses no GPU.
pub(crate) const LINKED_BYTES: u64 = if cfg!(feature = "cuda") { 160_000_000 } else { 0 };
/// The allocator's pool rounds and fragments; allow this fraction of what is in it.
const SLACK_DIVISOR: u64 = 64;
/// The rows of a matrix that Candle's products have widened at a time.
const WIDENED_BYTES: u64 = 32_000_000;
/// Of a matrix that is unpacked for cuBLAS at a time.
const UNPACKED_VALUES: usize = 1 << 25;

/// What the steps need of a GPU's buffers, beyond [`Needs`]. Widths are a token's.
#[derive(Clone, Debug, Default)]
pub(crate) struct GpuNeeds {
    layers: usize,
    /// The widest input of a product.
    columns: usize,
    /// The values of the largest dense matrix that cuBLAS may not take as it is stored.
    packed: usize,
    /// With a shared one: the most experts, a token's choices, and the inner activations of those.
    experts: usize,
    choices: usize,
    chosen_inner: usize,
    /// A delta rule's inputs and results.
    recurring: usize,
    /// Whether some step has no kernel, and takes the portable path.
    has_portable_steps: bool,
}

impl GpuNeeds {
    pub fn of(steps: &Steps, spec: &Spec) -> Self {
        let model = &*steps.model;
        let mut needs = Self { layers: model.shape.layers.len(), columns: model.shape.hidden, ..Self::default() };
        needs.has_portable_steps = steps.gpu_kernel_for_head().is_err();
        for step in &steps.list {
            needs.has_portable_steps |= steps.gpu_kernel_for(step).is_err();
            let weights = || step.products(model).into_iter().flat_map(|product| product.weights);
            needs.columns = weights().map(|id| model.weight(id).columns()).fold(needs.columns, usize::max);
            match step.work {
                Work::Project { .. } | Work::Output { .. } | Work::Gated { .. } | Work::Single(Op::Linear(..)) => {
                    let are_all = |kind| weights().flat_map(|id| stored_types(id, model, spec)).all(|it| it == kind);
                    if !are_all(BlockType::BF16) && !are_all(BlockType::F16) {
                        needs.packed =
                            weights().map(|id| model.weight(id).values() as usize).fold(needs.packed, usize::max);
                    }
                }
                Work::Routed { .. } | Work::Single(Op::Route(..) | Op::Experts { .. }) => {
                    let Some((count, active)) = step.routing(model) else { continue };
                    let inner = step.products(model).into_iter().skip(1);
                    let width = inner.map(|down| model.weight(down.weights[0]).columns()).max().unwrap_or(0);
                    let choices = active + usize::from(matches!(step.work, Work::Routed { shared: Some(_), .. }));
                    needs.experts = needs.experts.max(count + 1);
                    needs.choices = needs.choices.max(choices);
                    needs.chosen_inner = needs.chosen_inner.max(choices * width);
                }
                Work::Delta { rule, .. } => {
                    needs.recurring = needs.recurring.max(2 * (rule.heads.key_width() + rule.heads.value_width()));
                }
                Work::Attend(..) | Work::Single(_) | Work::Blend { .. } | Work::Spread { .. } => {}
            }
        }
        needs
    }
}

/// The tuned path's buffers, in 4-byte words, and a bound on what is allocated as a pass goes.
/// None grows with the context.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuScratch {
    /// The most tokens in one pass. The activations and the RoPE angles have this many rows.
    pub rows: usize,
    /// A product's inputs, in 16 bits, and a divisor for each token.
    pub rounded: usize,
    /// A feed-forward's or a delta rule's inner activations.
    pub inner: usize,
    /// Some of a matrix or of a cache, in 16 bits.
    pub unpacked: usize,
    pub partials: usize,
    pub scores: usize,
    pub choices: usize,
    /// Each chosen expert's inner activations in f32 and then its result, in prefill.
    pub results: usize,
    pub logits: usize,
    /// What stands for a norm's weights where a product has none.
    pub ones: usize,
    /// With the norms and biases. Computed.
    pub buffer_bytes: u64,
    /// Beyond the buffers: the room for experts on loan from main memory, or Candle's tensors in the check at load or on the
    /// portable path, which has no buffers. Estimated.
    pub passing_bytes: u64,
}

impl GpuScratch {
    /// The most tokens in a pass that is all in f32, and in one that takes only the fused kernels.
    pub const FEW_TOKENS: usize = 4;
    pub const BATCH_TOKENS: usize = 16;
    /// The longest pass of the check at load.
    pub const CHECKED_TOKENS: usize = 24;
    /// The fewest tokens in a pass that may copy experts in main memory to the GPU, a layer at a time.
    pub const BORROWING_TOKENS: usize = 256;
    /// The parts that a few tokens' attention cuts a cache into.
    pub const SPLITS: usize = 64;
    /// The fewest tokens of a cache that are spread out for the tensor cores at a time.
    pub const SPREAD_TOKENS: usize = 2048;
    /// Keys that the portable path attends over at a time.
    pub const TILE_TOKENS: usize = 128;
    /// The queue's counters, and its table of sequences.
    pub const QUEUE_BYTES: usize = 528 << 10;
    /// The length of a row in a layer's table of experts.
    const EXPERT_ENTRY_BYTES: usize = 144;

    pub(crate) fn new(needs: &Needs, own: &GpuNeeds, host: &Scratch, settings: &Settings, borrowed_bytes: u64) -> Self {
        let rows = host.rows;
        let batch = rows.min(Self::BATCH_TOKENS);
        // The rows of a pass that is too long for the fused kernels, if there can be one.
        let long = if rows > batch { rows } else { 0 };
        let dense_inner = batch.max(2 * long).saturating_mul(needs.dense_inner);
        // Grouped by expert, they are in 16 bits, with a divisor for each choice.
        let grouped_inner = long.saturating_mul(own.chosen_inner.div_ceil(2) + own.choices);
        let chosen_inner = batch.saturating_mul(own.chosen_inner).max(grouped_inner);
        let unpacked = own.packed.min(UNPACKED_VALUES).max(own.columns).div_ceil(2);
        let split = Self::FEW_TOKENS * Self::SPLITS * needs.most(|heads| heads.queries * (heads.key_dim + 4));
        let mut scratch = Self {
            rows,
            rounded: rows.saturating_mul(own.columns.div_ceil(2) + 1),
            inner: dense_inner.max(chosen_inner).max(rows.saturating_mul(own.recurring)),
            unpacked: if long > 0 { unpacked.max(Self::SPREAD_TOKENS * needs.most(Heads::key_width)) } else { 0 },
            partials: split.max(long.saturating_mul(needs.most(|heads| heads.queries))),
            scores: (rows + 1).saturating_mul(own.experts),
            choices: rows.saturating_mul(2 * own.choices),
            results: long.saturating_mul(own.chosen_inner.max(own.choices * needs.hidden)),
            logits: host.logit_rows.min(Self::BATCH_TOKENS) * needs.vocab,
            ones: own.columns,
            ..Self::default()
        };
        let Self { rounded, inner, unpacked, partials, scores, choices, results, logits, ones, .. } = scratch;
        let activations = rows.saturating_mul(needs.activations_apart + needs.angles);
        let words = [activations, rounded, inner, unpacked, partials, scores, choices, results, logits, ones];
        let tables = Self::QUEUE_BYTES as u64 + (own.layers * Self::EXPERT_ENTRY_BYTES) as u64 * own.experts as u64;
        let tuned = words.iter().fold(tables, |bytes, &words| bytes.saturating_add((words as u64).saturating_mul(4)));
        scratch.buffer_bytes = tuned.saturating_add(4 * host.vectors as u64);

        let portable = portable_bytes(needs, rows, host.logits);
        let checking = portable_bytes(needs, rows.min(Self::CHECKED_TOKENS), needs.vocab);
        let borrowed = if rows >= Self::BORROWING_TOKENS { borrowed_bytes } else { 0 };
        let mut cache_types = settings.other_caches.iter().flatten().chain([&settings.key_type, &settings.value_type]);
        scratch.passing_bytes = if own.has_portable_steps || cache_types.any(|kind| kind.is_shaped()) {
            portable.saturating_add(borrowed)
        } else {
            portable.saturating_sub(tuned).max(checking).max(borrowed)
        };
        scratch
    }
}

/// A bound on Candle's tensors in a pass. Each operation's result is a new one, and a few of the widest are alive at once.
fn portable_bytes(needs: &Needs, rows: usize, logits: usize) -> u64 {
    let active = needs.routings.iter().map(|&(_, active)| active).max().unwrap_or(0);
    let attending = needs.most(|heads| 5 * heads.queries * GpuScratch::TILE_TOKENS + 8 * heads.query_width());
    let a_row = attending.max(5 * needs.widest.max(needs.routed_inner) + 4 * active * needs.hidden) + 4 * needs.hidden;
    let once = 4 * needs.most(Heads::key_width) * GpuScratch::TILE_TOKENS + 4 * needs.delta_matrices + 3 * logits;
    let words = (rows as u64).saturating_mul(a_row as u64).saturating_add(once as u64);
    words.saturating_mul(4).saturating_add(WIDENED_BYTES)
}

/// Weights + cache + snapshots + scratch + driver, on the GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuPlan {
    pub layers: usize,
    pub weights_bytes: u64,
    /// Its layers' part of every slot's cache.
    pub kv_bytes: u64,
    /// Its layers' part of every slot's snapshots.
    pub snapshot_bytes: u64,
    pub scratch: GpuScratch,
    #[doc(hidden)]
    pub placement: Placement,
    pub(crate) shares: Shares,
    /// As in [`Settings::driver_bytes`].
    pub(crate) measured_driver_bytes: Option<u64>,
}

impl GpuPlan {
    pub fn scratch_bytes(&self) -> u64 {
        self.scratch.buffer_bytes.saturating_add(self.scratch.passing_bytes)
    }

    fn allocated_bytes(&self) -> u64 {
        (self.weights_bytes + self.kv_bytes).saturating_add(self.snapshot_bytes).saturating_add(self.scratch_bytes())
    }

    /// What the driver takes for the process, however many models it has.
    pub(crate) fn context_bytes(&self) -> u64 {
        self.measured_driver_bytes.unwrap_or(DRIVER_BYTES)
    }

    /// The driver's and cuBLAS's share. What they take as a run goes on is an estimate.
    pub fn driver_bytes(&self) -> u64 {
        self.context_bytes() + LATE_DRIVER_BYTES + self.allocated_bytes() / SLACK_DIVISOR
    }

    pub fn total_bytes(&self) -> u64 {
        self.allocated_bytes().saturating_add(self.driver_bytes())
    }
}
