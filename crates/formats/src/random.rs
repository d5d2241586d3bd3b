//! Random weights in a model's real shapes and types. Speed and memory depend on those, not on the values.

use std::collections::HashMap;

use rand::rngs::SmallRng;
use rand::{Rng, RngCore, SeedableRng};
use tare_files::{Role, Tensor};
use tare_models::names;
use tare_quant::BlockType;

/// Tensors are tiled with runs of this many values, which is whole blocks of every type.
const RUN_VALUES: usize = 256;

/// Fills tensors by copying runs, picked at random from a small pool for each type and spread.
pub(crate) struct Filler {
    hidden: usize,
    rng: SmallRng,
    pools: HashMap<(BlockType, [u32; 2]), Vec<u8>>,
}

impl Filler {
    pub fn new(hidden: usize) -> Self {
        Self { hidden, rng: SmallRng::seed_from_u64(0), pools: HashMap::new() }
    }

    pub fn fill(&mut self, tensor: &Tensor, kind: BlockType, bytes: &mut [u8]) {
        let unit = (self.hidden as f32).sqrt().recip();
        let feeds_residual =
            ["attn_output", "o_proj", "ssm_out", "out_proj", "down"].iter().any(|name| tensor.name.contains(name));
        let (mean, spread) = match tensor.role {
            Role::Embedding | Role::Lookup => (0.0, 0.3),
            // Negative, so that a recurrent state fades.
            _ if tensor.name.ends_with(names::DECAY.0) => (-0.1, 0.0),
            _ if tensor.name.contains("conv1d") => (0.0, 0.5),
            // Blocks add little to the residual stream, so that each token keeps its own direction and routes to
            // its own experts. At full strength all tokens drift together and share a few.
            _ if feeds_residual => (0.0, 0.05 * unit),
            _ if tensor.shape.len() == 1 && !tensor.name.ends_with("bias") => (1.0, 0.0),
            _ => (0.0, unit),
        };
        let rng = &mut self.rng;
        let pool =
            self.pools.entry((kind, [mean, spread].map(f32::to_bits))).or_insert_with(|| pool(kind, mean, spread, rng));
        let run_bytes = kind.bytes(RUN_VALUES);
        let runs = pool.len() / run_bytes;
        for run in bytes.chunks_mut(run_bytes) {
            run.copy_from_slice(&pool[rng.random_range(0..runs) * run_bytes..][..run.len()]);
        }
    }
}

fn pool(kind: BlockType, mean: f32, spread: f32, rng: &mut SmallRng) -> Vec<u8> {
    let Some(encode) = kind.encoder() else { return sifted_pool(kind, spread.max(mean), rng) };
    let uniform = |_| mean + spread * 3f32.sqrt() * rng.random_range(-1.0..1.0);
    let values: Vec<f32> = (0..512 * RUN_VALUES).map(uniform).collect();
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
