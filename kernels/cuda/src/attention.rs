//! Launching attention: `cu/tiers.cuh` and `cu/cache.cuh`, then `cu/attention.cuh` for short runs and
//! `cu/attention_tiles.cuh` for long ones.

use candle_core::{Result, Tensor, bail};
use tare_quant::tiers::Pairs;
use tare_quant::{BlockType, levels};

use crate::queue::{COUNTERS, THREADS, WARPS, word};
use crate::{BATCH_TOKENS, FEW_TOKENS, Kernel, Launch, Queue, Run, UNIT, arguments};

/// A head is held eight values a lane, by an aligned run of a warp's lanes.
pub const HEAD_SIZES: [usize; 4] = [32, 64, 128, 256];
/// The parts that a long cache is cut into for each of up to [`FEW_TOKENS`]. More tokens share as many parts.
pub const SPLITS: usize = 64;
/// Query heads that share one pass over a KV head.
const SHARED_HEADS: usize = 4;
/// Short runs that go in one launch.
const MOST_RUNS: usize = 256;
/// With this many blocks, a large GPU is full even if each takes twice the queries.
const BLOCKS_THAT_FILL: usize = 512;

/// A step's projections, each with a row for every token of the pass, and what turns the queries and the keys.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    /// They are turned where they lie.
    pub queries: &'a Tensor,
    pub keys: &'a Tensor,
    pub values: &'a Tensor,
    pub out: &'a Tensor,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// For each head of the queries, and of the keys.
    pub norms: Option<[&'a Tensor; 2]>,
    pub eps: f32,
    /// A row a token: a cosine for each pair, then a sine for each.
    pub angles: &'a Tensor,
    pub pairs: Pairs,
}

impl Queue {
    /// Applies head norms and RoPE, and stores the keys and values. Then leaves in `out` the attention of each token
    /// over its cache. The runs are of different sequences.
    pub fn attend(&mut self, attention: &Attention, runs: &[Run]) -> Result<()> {
        let &Attention { heads, kv_heads, head_dim, pairs, .. } = attention;
        let has_pairs = pairs.channels <= head_dim && pairs.channels.is_multiple_of(2);
        if !HEAD_SIZES.contains(&head_dim) || heads == 0 || !heads.is_multiple_of(kv_heads) || !has_pairs {
            bail!("no kernel attends with {heads} heads of {head_dim} over {kv_heads}, turning {}", pairs.channels);
        }
        let (short, long): (Vec<&Run>, Vec<&Run>) = runs.iter().partition(|run| run.rows.len() <= BATCH_TOKENS);
        for runs in short.chunks(MOST_RUNS) {
            let (stored, _) = self.store(attention, runs)?;
            self.attend_in_place(attention, runs, stored)?;
        }
        for run in long {
            let (stored, entries) = self.store(attention, &[run])?;
            // Whoever keeps a cache in f32 does not want it rounded.
            if entries[0].sides.iter().any(|side| side.kind == BlockType::F32.id()) {
                self.attend_in_place(attention, &[run], stored)?;
            } else {
                self.attend_by_tiles(attention, entries[0], stored)?;
            }
        }
        Ok(())
    }

    /// Returns the runs as the kernels find them, and their entries in the table.
    fn store(&mut self, attention: &Attention, runs: &[&Run]) -> Result<(arguments::Runs, Vec<arguments::Run>)> {
        let &Attention { heads, kv_heads, head_dim, pairs, .. } = attention;
        let entries = runs.iter().map(|run| self.run(run, kv_heads, head_dim)).collect::<Result<Vec<_>>>()?;
        let rows = end_of(runs);
        let longest = runs.iter().map(|run| run.rows.len()).max().unwrap_or(0);
        let mut all_levels = (2..=4).flat_map(|bits| levels(bits).into_iter().take(1 << bits));
        let bound = arguments::Runs {
            table: self.enter(&entries)?,
            queries: self.bind(attention.queries, &[rows, heads, head_dim, 4])?,
            longest: longest as u32,
            heads: word(heads)?,
            kv_heads: kv_heads as u32,
            head_dim: head_dim as u32,
            levels: std::array::from_fn(|_| all_levels.next().unwrap_or(0.0)),
        };
        let mut fresh = |tensor| self.bind(tensor, &[rows, kv_heads, head_dim, 4]);
        let store = arguments::Store {
            runs: bound,
            fresh: [fresh(attention.keys)?, fresh(attention.values)?],
            norms: match attention.norms {
                Some([queries, keys]) => [self.bind(queries, &[head_dim, 4])?, self.bind(keys, &[head_dim, 4])?],
                None => [0; 2],
            },
            angles: self.bind(attention.angles, &[rows, pairs.channels, 4])?,
            pairs: arguments::Pairs { channels: pairs.channels as u32, interleaved: pairs.interleaved.into() },
            eps: attention.eps,
            unused: 0,
        };

        // A tiered cache has its two further launches at every position, so that one graph serves.
        if entries.iter().flat_map(|entry| &entry.sides).any(|side| side.window != 0) {
            let arguments = arguments::ShiftBlocks { runs: bound, pairs: store.pairs };
            self.push(Kernel::ShiftBlocks, [runs.len(), kv_heads, 2], arguments)?;
        }
        let slots = THREADS * UNIT / head_dim;
        let of_heads = heads.div_ceil(slots) + 2 * kv_heads.div_ceil(slots);
        self.push(Kernel::Store, [runs.len() * longest, of_heads, 1], store)?;
        if entries.iter().any(|entry| entry.sides[0].balance != 0) {
            self.push(Kernel::Observe, [runs.len(), kv_heads, 1], bound)?;
        }
        Ok((bound, entries))
    }

    fn attend_in_place(&mut self, attention: &Attention, runs: &[&Run], stored: arguments::Runs) -> Result<()> {
        let &Attention { heads, kv_heads, head_dim, .. } = attention;
        let tokens = runs.len() * stored.longest as usize;
        let passes = kv_heads * (heads / kv_heads).div_ceil(SHARED_HEADS);
        let splits = if tokens * passes <= COUNTERS { (FEW_TOKENS * SPLITS / tokens).clamp(1, SPLITS) } else { 1 };
        // Without splits there are neither partials nor counters.
        let split_tokens = if splits == 1 { 0 } else { tokens };
        let arguments = arguments::Attend {
            runs: stored,
            out: self.bind(attention.out, &[end_of(runs), heads, head_dim, 4])?,
            partials: self.bind_own(|own| &own.partials, &[split_tokens, heads, splits, head_dim + 4, 4])?,
            counters: self.counters(split_tokens * passes)?,
        };
        self.push(Kernel::Attend, [tokens, passes, splits], arguments)
    }

    /// A cache of f16 or bf16 is read where it lies. Any other is spread out as one of those, a stretch at a time.
    fn attend_by_tiles(&mut self, attention: &Attention, run: arguments::Run, stored: arguments::Runs) -> Result<()> {
        let &Attention { heads, kv_heads, head_dim, .. } = attention;
        let (row, tokens) = (run.row as usize, run.tokens as usize);
        let length = run.seen as usize + tokens - 1;
        let [keys, values] = run.sides;
        let is_alike = keys.kind == values.kind && keys.skipped_rows == 0;
        let is_ready = is_alike && [BlockType::F16.id(), BlockType::BF16.id()].contains(&keys.kind);
        let stretch =
            if is_ready { length } else { (self.workspace.unpacked.elem_count() / (kv_heads * head_dim)).max(1) };

        let blocks = |tiles: usize| kv_heads * (tokens * heads / kv_heads).div_ceil(WARPS * 16 * tiles);
        let tiles = if head_dim == 128 && blocks(1) >= BLOCKS_THAT_FILL { 2 } else { 1 };
        let tile_keys = if head_dim > 128 { 32 } else { 64 };
        let shared_bytes = (2 * (WARPS * 16 * tiles + 2 * tile_keys) * (head_dim + UNIT)) as u32;
        let skipped_bytes = (4 * row * heads * head_dim) as u64;
        let mut arguments = arguments::AttendTiles {
            queries: stored.queries + skipped_bytes,
            out: self.bind(attention.out, &[row + tokens, heads, head_dim, 4])? + skipped_bytes,
            logs: self.bind_own(|own| &own.partials, &[tokens, heads, 4])?,
            sides: [keys.rows, values.rows],
            pages: if is_ready { keys.pages } else { 0 },
            head_rows: [keys.row_count, values.row_count],
            tokens: run.tokens,
            heads: stored.heads,
            kv_heads: stored.kv_heads,
            head_dim: stored.head_dim,
            // f16 is the more exact, where its range is enough.
            is_bf16: (!run.sides.iter().all(has_range_of_f16)).into(),
            tiles: tiles as u32,
            ..Default::default()
        };
        word(tokens * heads)?;
        for first in (0..length).step_by(stretch) {
            let count = stretch.min(length - first);
            arguments.count = count as u32;
            arguments.seen = run.seen as i32 - first as i32;
            arguments.resumes = (first > 0).into();
            if !is_ready {
                let out = self.bind_own(|own| &own.unpacked, &[2, kv_heads, count, head_dim, 2])?;
                let spread = arguments::Spread {
                    runs: stored,
                    out,
                    first: first as u32,
                    count: count as u32,
                    to_bf16: arguments.is_bf16,
                    unused: 0,
                };
                self.push(Kernel::Spread, [(count * head_dim).div_ceil(THREADS * UNIT), kv_heads, 2], spread)?;
                arguments.sides = [out, out + (2 * kv_heads * count * head_dim) as u64];
                arguments.head_rows = [count as u32; 2];
            }
            let launch = Launch::new(Kernel::AttendTiles, [blocks(tiles), 1, 1], THREADS, arguments)?;
            self.push_launch(Launch { shared_bytes, ..launch });
        }
        Ok(())
    }
}

/// A tiered type's rows have all been in its window, which is in f16. A block type's values can be many times its
/// scale, so they reach further.
fn has_range_of_f16(side: &arguments::Side) -> bool {
    side.kind == BlockType::F16.id() || side.window != 0
}

/// The first row of the activations that none of the runs has.
fn end_of(runs: &[&Run]) -> usize {
    runs.iter().map(|run| run.rows.end).max().unwrap_or(0)
}
