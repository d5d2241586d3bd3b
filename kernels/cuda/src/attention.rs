//! Launching the kernels of `cu/attention.cuh`.

use crate::queue::{COUNTERS, word};
use crate::{FEW_TOKENS, Kernel, Queue, arguments};
use candle_core::{Result, Tensor, bail};
use std::ops::Range;
use tare_quant::tiers::{BLOCK_TOKENS, FIRST_TOKENS, MEAN};
use tare_quant::{BlockType, RowFormat, levels};

/// A head is held eight values a lane, by an aligned run of a warp's lanes.
pub const HEAD_SIZES: [usize; 4] = [32, 64, 128, 256];
/// The parts that a long cache is cut into when there are few tokens to attend for.
pub const SPLITS: usize = 64;
/// Query heads that share one pass over a KV head.
const SHARED_HEADS: usize = 4;

/// One layer's keys or values. Every tensor is `(1, KV heads, rows, width)`, and one with no rows is never touched.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub format: RowFormat,
    pub rows: &'a Tensor,
    pub tiers: Option<Tiers<'a>>,
}

/// What [`tare_quant::tiers`] keeps beside the rows.
#[derive(Clone, Copy)]
pub struct Tiers<'a> {
    pub window: &'a Tensor,
    pub means: &'a Tensor,
    pub balance: &'a Tensor,
}

/// Consecutive tokens of one sequence, and its cache.
#[derive(Clone)]
pub struct Run<'a> {
    /// Keys, then values.
    pub sides: [Side<'a>; 2],
    /// Tokens that have left a tiered side's window.
    pub retired: usize,
    /// The run's rows in `queries`, `positions` and the other activations.
    pub rows: Range<usize>,
    pub queries: &'a Tensor,
    pub positions: &'a Tensor,
    pub heads: usize,
    pub head_dim: usize,
}

/// A step's keys and values as projected, and what turns them and the queries.
#[derive(Clone, Copy)]
pub struct Fresh<'a> {
    pub keys: &'a Tensor,
    pub values: &'a Tensor,
    /// For each head of the queries, and of the keys.
    pub norms: Option<[&'a Tensor; 2]>,
    pub eps: f32,
    /// A row a token: cosines, then sines.
    pub angles: &'a Tensor,
    pub interleaved: bool,
}

impl Queue {
    /// The address of the run's first row, in a tensor of `width` words a row.
    fn rows(&mut self, tensor: &Tensor, run: &Run, width: usize) -> Result<u64> {
        Ok(self.bind(tensor, &[run.rows.end, width, 4])? + (run.rows.start * width * 4) as u64)
    }

    /// Also returns the first position that the side has no row for.
    fn side(&mut self, side: Side, run: &Run, kv_heads: usize) -> Result<(arguments::Side, usize)> {
        use BlockType::{BF16, F16, F32, Q4_0, Q5_0, Q8_0};
        let (kind, rotated, levels) = match (side.format, side.tiers) {
            (RowFormat::Blocks(kind @ (F32 | F16 | BF16)), None) => (kind.id(), 0, [0.0; 16]),
            (RowFormat::Blocks(kind @ (Q8_0 | Q5_0 | Q4_0)), None) => (kind.id(), 1, [0.0; 16]),
            (RowFormat::Levels(bits @ (2..=4 | 8)), Some(_)) => (100 + bits as u32, 1, levels(bits)),
            (format, _) => bail!("no kernel reads a cache of {format:?}"),
        };
        let mut part = |tensor: &Tensor, row_bytes: usize| -> Result<(u64, u32)> {
            match tensor.dim(2)? {
                0 => Ok((0, 0)),
                count => Ok((self.bind(tensor, &[kv_heads, count, row_bytes])?, word(count)?)),
            }
        };
        let row_bytes = side.format.bytes(run.head_dim);
        let (rows, row_count) = part(side.rows, row_bytes)?;
        let row_bytes = row_bytes as u32;
        let plain = arguments::Side { rows, kind, row_bytes, row_count, rotated, levels, ..Default::default() };
        let Some(tiers) = side.tiers else { return Ok((plain, row_count as usize)) };
        let (window, window_count) = part(tiers.window, 2 * run.head_dim)?;
        let (means, mean_count) = part(tiers.means, MEAN.bytes(run.head_dim))?;
        let (balance, balance_count) = part(tiers.balance, 4 * run.head_dim)?;
        let least_window = if run.retired == 0 { 1 } else { FIRST_TOKENS };
        if run.retired > (row_count as usize).min(mean_count as usize * BLOCK_TOKENS)
            || (window_count as usize) < least_window
            || !matches!(balance_count, 0 | 2)
        {
            bail!("the tiers of this cache cannot hold {} retired tokens", run.retired);
        }
        let side = arguments::Side { window, means, balance, window_count, mean_count, ..plain };
        Ok((side, run.retired + window_count as usize))
    }

    fn run(&mut self, run: &Run) -> Result<arguments::Run> {
        let kv_heads = run.sides[0].rows.dim(1)?;
        if !HEAD_SIZES.contains(&run.head_dim) || run.heads == 0 || !run.heads.is_multiple_of(kv_heads) {
            bail!("no kernel attends with {} heads of {} over {kv_heads}", run.heads, run.head_dim);
        }
        let (keys, values) = (self.side(run.sides[0], run, kv_heads)?, self.side(run.sides[1], run, kv_heads)?);
        let limit = keys.1.min(values.1);
        if limit == 0 || run.rows.is_empty() {
            bail!("attention needs a token, and a cache with room for it");
        }
        Ok(arguments::Run {
            sides: [keys.0, values.0],
            queries: self.rows(run.queries, run, word(run.heads)? as usize * run.head_dim)?,
            positions: self.rows(run.positions, run, 1)?,
            tokens: word(run.rows.len())?,
            heads: run.heads as u32,
            kv_heads: kv_heads as u32,
            head_dim: run.head_dim as u32,
            retired: word(run.retired)?,
            first_tokens: FIRST_TOKENS as u32,
            block_tokens: BLOCK_TOKENS as u32,
            limit: word(limit)?,
        })
    }

    /// Applies head norms and RoPE, to the queries in place, and stores the keys and values. Then leaves in `out` the
    /// attention of each token over the cache up to its own position.
    ///
    /// `partials` has `head_dim + 2` words for each of [`FEW_TOKENS`] tokens, each head and each of [`SPLITS`].
    pub fn attend(&mut self, run: &Run, fresh: Fresh, partials: &Tensor, out: &Tensor) -> Result<()> {
        let (bound, tokens, head_dim) = (self.run(run)?, run.rows.len(), run.head_dim);
        let kv_heads = bound.kv_heads as usize;
        let store = arguments::Store {
            run: bound,
            fresh: [
                self.rows(fresh.keys, run, kv_heads * head_dim)?,
                self.rows(fresh.values, run, kv_heads * head_dim)?,
            ],
            norms: match fresh.norms {
                Some([queries, keys]) => [self.bind(queries, &[head_dim, 4])?, self.bind(keys, &[head_dim, 4])?],
                None => [0; 2],
            },
            angles: self.rows(fresh.angles, run, head_dim)?,
            eps: fresh.eps,
            interleaved: fresh.interleaved.into(),
        };
        // Many tokens fill the GPU without splitting the cache, and need neither partials nor counters.
        let passes = kv_heads * (run.heads / kv_heads).div_ceil(SHARED_HEADS);
        let splits = if tokens <= FEW_TOKENS && tokens * passes <= COUNTERS { SPLITS } else { 1 };
        let split_tokens = if splits == 1 { 0 } else { tokens };
        let attend = arguments::Attend {
            run: bound,
            out: self.rows(out, run, run.heads * head_dim)?,
            partials: self.bind(partials, &[split_tokens, run.heads, splits, head_dim + 2, 4])?,
            counters: self.counters(split_tokens * passes)?,
        };
        self.push(Kernel::Store, [tokens, (run.heads + 2 * kv_heads).div_ceil(4), 1], store)?;
        if bound.sides[0].balance != 0 && run.retired == 0 {
            self.push(Kernel::Observe, [kv_heads, 1, 1], bound)?;
        }
        self.push(Kernel::Attend, [tokens, passes, splits], attend)
    }
}
