//! Launching attention: `cu/tiers.cuh` and `cu/cache.cuh`, then `cu/attention.cuh` for short runs.

use candle_core::{Result, Tensor, bail};
use tare_quant::levels;
use tare_quant::tiers::Pairs;

use crate::queue::{COUNTERS, THREADS, word};
use crate::{BATCH_TOKENS, FEW_TOKENS, Kernel, Queue, Rows, Run, UNIT, arguments};

/// A head is held eight values a lane, by an aligned run of a warp's lanes.
pub const HEAD_SIZES: [usize; 4] = [32, 64, 128, 256];
/// The parts that a long cache is cut into for each of up to [`FEW_TOKENS`]. More tokens share as many parts.
pub const SPLITS: usize = 64;
/// Query heads that share one pass over a KV head.
const SHARED_HEADS: usize = 4;
/// Short runs that go in one launch.
const MOST_RUNS: usize = 256;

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
    /// A score for each query head, which joins the softmax and has no value.
    pub sinks: Option<&'a Tensor>,
    pub chosen: Option<Chosen<'a>>,
}

/// The groups of positions that an index chose for each token, as floats in rising order. A token that has more whole groups
/// than that sees only those, and the unfinished one.
#[derive(Clone, Copy)]
pub struct Chosen<'a> {
    pub groups: Rows<'a>,
    pub group_tokens: usize,
}

impl Chosen<'_> {
    fn leaves_out_any_of(self, length: usize) -> bool {
        length / self.group_tokens > self.groups.width
    }
}

/// Runs as the kernels find them.
pub(crate) struct BoundRuns {
    pub runs: arguments::Runs,
    /// Theirs in the table.
    pub entries: Vec<arguments::Run>,
    /// The first row of the activations that none of them has.
    pub rows: usize,
    pub sinks: u64,
    pub out: u64,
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
        if attention.chosen.is_some_and(|chosen| chosen.group_tokens == 0 || runs.iter().any(Run::overwrites)) {
            bail!("no kernel attends to these groups");
        }
        let (short, long): (Vec<&Run>, Vec<&Run>) = runs.iter().partition(|run| run.rows.len() <= BATCH_TOKENS);
        for runs in short.chunks(MOST_RUNS) {
            let bound = self.bind_runs(attention, runs)?;
            self.store(attention, &bound)?;
            self.attend_in_place(attention, &bound)?;
        }
        for run in long {
            let bound = self.bind_runs(attention, &[run])?;
            if run.can_be_tiled() && !attention.chosen.is_some_and(|chosen| chosen.leaves_out_any_of(run.end())) {
                self.store_and_attend_by_tiles(attention, run, &bound)?;
            } else {
                self.store(attention, &bound)?;
                self.attend_in_place(attention, &bound)?;
            }
        }
        Ok(())
    }

    fn bind_runs(&mut self, attention: &Attention, runs: &[&Run]) -> Result<BoundRuns> {
        let &Attention { heads, kv_heads, head_dim, .. } = attention;
        let entries = runs.iter().map(|run| self.run(run, kv_heads, head_dim)).collect::<Result<Vec<_>>>()?;
        let rows = runs.iter().map(|run| run.rows.end).max().unwrap_or(0);
        let longest = runs.iter().map(|run| run.rows.len()).max().unwrap_or(0);
        let mut all_levels = (2..=4).flat_map(|bits| levels(bits).into_iter().take(1 << bits));
        let runs = arguments::Runs {
            table: self.enter(&entries)?,
            queries: self.bind(attention.queries, &[rows, heads, head_dim, 4])?,
            longest: longest as u32,
            heads: word(heads)?,
            kv_heads: kv_heads as u32,
            head_dim: head_dim as u32,
            levels: std::array::from_fn(|_| all_levels.next().unwrap_or(0.0)),
        };
        let sinks = attention.sinks.map_or(Ok(0), |sinks| self.bind(sinks, &[heads, 4]))?;
        Ok(BoundRuns { runs, entries, rows, sinks, out: self.bind(attention.out, &[rows, heads, head_dim, 4])? })
    }

    pub(crate) fn store(&mut self, attention: &Attention, bound: &BoundRuns) -> Result<()> {
        let &Attention { heads, kv_heads, head_dim, pairs, .. } = attention;
        let &BoundRuns { runs, ref entries, rows, .. } = bound;
        let mut fresh = |tensor| self.bind(tensor, &[rows, kv_heads, head_dim, 4]);
        let store = arguments::Store {
            runs,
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
            let arguments = arguments::ShiftBlocks { runs, pairs: store.pairs };
            self.push(Kernel::ShiftBlocks, [entries.len(), kv_heads, 2], arguments)?;
        }
        let slots = THREADS * UNIT / head_dim;
        let of_heads = heads.div_ceil(slots) + 2 * kv_heads.div_ceil(slots);
        self.push(Kernel::Store, [entries.len() * runs.longest as usize, of_heads, 1], store)?;
        if entries.iter().any(|entry| entry.sides[0].balance != 0) {
            self.push(Kernel::Observe, [entries.len(), kv_heads, 1], runs)?;
        }
        Ok(())
    }

    fn attend_in_place(&mut self, attention: &Attention, bound: &BoundRuns) -> Result<()> {
        let &Attention { heads, kv_heads, head_dim, .. } = attention;
        let tokens = bound.entries.len() * bound.runs.longest as usize;
        let passes = kv_heads * (heads / kv_heads).div_ceil(SHARED_HEADS);
        let splits = if tokens * passes <= COUNTERS { (FEW_TOKENS * SPLITS / tokens).clamp(1, SPLITS) } else { 1 };
        // Without splits there are neither partials nor counters.
        let split_tokens = if splits == 1 { 0 } else { tokens };
        let mut arguments = arguments::Attend {
            runs: bound.runs,
            out: bound.out,
            partials: self.bind_own(|own| &own.partials, &[split_tokens, heads, splits, head_dim + 4, 4])?,
            counters: self.counters(split_tokens * passes)?,
            sinks: bound.sinks,
            ..Default::default()
        };
        let mut kernel = Kernel::Attend;
        if let Some(Chosen { groups, group_tokens }) = attention.chosen {
            kernel = Kernel::AttendChosen;
            arguments.groups = self.bind(groups.tensor, &[bound.rows, groups.width, 4])?;
            arguments.group_count = word(groups.width)?;
            arguments.group_tokens = word(group_tokens)?;
        }
        self.push(kernel, [tokens, passes, splits], arguments)
    }
}
