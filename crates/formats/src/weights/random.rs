//! Random weights in a model's real shapes and types. Speed and memory depend on those, not on the values.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use rand::rngs::SmallRng;
use rand::{Rng, RngCore, SeedableRng};
use tare_files::{Role, Tensor};
use tare_models::names;
use tare_quant::BlockType;

/// Tensors are tiled with runs of this many values, which is whole blocks of every type.
const RUN_VALUES: usize = 256;
/// A pool lasts as long as the weights do, and is in no plan.
const POOL_BYTES: usize = 64 << 10;

/// The bytes of some tensors, as if in one file. Each run is picked from a small pool for its type and spread.
pub(crate) struct RandomFile {
    /// In the file's order.
    tensors: Vec<RandomTensor>,
}

struct RandomTensor {
    bytes: Range<usize>,
    run_bytes: usize,
    pool: Arc<[u8]>,
}

/// What random weights are for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Timing,
    /// Every block and every vector weighs in the logits, so that a fault in any of them shows there.
    Comparing,
}

impl RandomFile {
    pub fn new(tensors: &[Tensor], hidden: usize, purpose: Purpose) -> Self {
        let mut rng = SmallRng::seed_from_u64(0);
        let mut pools: HashMap<_, Arc<[u8]>> = HashMap::new();
        let tensors = tensors.iter().filter_map(|tensor| {
            let kind = tensor.kind.block()?;
            let (mean, spread) = match purpose {
                Purpose::Timing => for_timing(tensor, hidden),
                Purpose::Comparing => for_comparing(tensor),
            };
            let key = (kind, [mean, spread].map(f32::to_bits));
            let pool = pools.entry(key).or_insert_with(|| pool(kind, mean, spread, &mut rng).into()).clone();
            let bytes = tensor.offset as usize..(tensor.offset + tensor.bytes) as usize;
            Some(RandomTensor { bytes, run_bytes: kind.bytes(RUN_VALUES), pool })
        });
        Self { tensors: tensors.collect() }
    }

    /// Fills `out`, which lies within one tensor. The bytes are the same however they are read.
    pub fn read(&self, mut offset: usize, mut out: &mut [u8]) {
        let holder = self.tensors.get(self.tensors.partition_point(|tensor| tensor.bytes.end <= offset));
        let Some(RandomTensor { bytes, run_bytes, pool }) = holder.filter(|it| it.bytes.start <= offset) else {
            return;
        };
        while !out.is_empty() {
            let skipped = (offset - bytes.start) % run_bytes;
            let picked = SmallRng::seed_from_u64((offset - skipped) as u64).random_range(0..pool.len() / run_bytes);
            let run;
            (run, out) = out.split_at_mut(out.len().min(run_bytes - skipped));
            run.copy_from_slice(&pool[picked * run_bytes + skipped..][..run.len()]);
            offset += run.len();
        }
    }
}

/// The mean and the spread of a tensor's values.
fn for_comparing(tensor: &Tensor) -> (f32, f32) {
    let columns = tensor.shape.last().copied().unwrap_or(1);
    match tensor.role {
        Role::Embedding | Role::Lookup => (0.0, 0.3),
        _ if tensor.name.ends_with(names::DECAY.0) => (-0.3, 0.1),
        _ if tensor.name.contains("conv1d") || tensor.name.ends_with("bias") => (0.0, 0.3),
        _ if tensor.shape.len() == 1 => (1.0, 0.3),
        _ => (0.0, (columns as f32).sqrt().recip()),
    }
}

/// The mean and the spread of a tensor's values.
fn for_timing(tensor: &Tensor, hidden: usize) -> (f32, f32) {
    let unit = (hidden as f32).sqrt().recip();
    let feeds_residual =
        ["attn_output", "o_proj", "ssm_out", "out_proj", "down"].iter().any(|name| tensor.name.contains(name));
    match tensor.role {
        Role::Embedding | Role::Lookup => (0.0, 0.3),
        // Negative, so that a recurrent state fades.
        _ if tensor.name.ends_with(names::DECAY.0) => (-0.1, 0.0),
        _ if tensor.name.contains("conv1d") => (0.0, 0.5),
        // Blocks add little to the residual stream, so that each token keeps its own direction and routes to
        // its own experts. At full strength all tokens drift together and share a few.
        _ if feeds_residual => (0.0, 0.05 * unit),
        _ if tensor.shape.len() == 1 && !tensor.name.ends_with("bias") => (1.0, 0.0),
        _ => (0.0, unit),
    }
}

fn pool(kind: BlockType, mean: f32, spread: f32, rng: &mut SmallRng) -> Vec<u8> {
    let Some(encode) = kind.encoder() else { return sifted_pool(kind, spread.max(mean), rng) };
    let runs = if spread == 0.0 { 1 } else { POOL_BYTES / kind.bytes(RUN_VALUES) };
    let uniform = |_| mean + spread * 3f32.sqrt() * rng.random_range(-1.0..1.0);
    let values: Vec<f32> = (0..runs * RUN_VALUES).map(uniform).collect();
    let mut pool = vec![0; kind.bytes(values.len())];
    encode(&values, &mut pool);
    pool
}

/// For a type with no encoder: random blocks, kept if they decode to values of about the right size.
/// This needs nothing of the layout, so it serves every type that can run.
fn sifted_pool(kind: BlockType, spread: f32, rng: &mut SmallRng) -> Vec<u8> {
    let mut pool = vec![0; kind.bytes(128 * RUN_VALUES)];
    let Some(decode) = kind.decoder() else { return pool };
    let mut values = vec![0.0; kind.block_values()];
    for block in pool.chunks_exact_mut(kind.block_bytes()) {
        // The band widens, so the search ends even for a spread below what the type's scale can express.
        for attempt in 0.. {
            rng.fill_bytes(block);
            decode(block, &mut values);
            let size = (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt();
            let slack = 1.5 + attempt as f32 / 2000.0;
            if (spread / slack..=spread * slack).contains(&size) {
                break;
            }
        }
    }
    pool
}
