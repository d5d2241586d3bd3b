//! A sequence's cache, as `cu/cache.cuh` takes it.

use std::ops::Range;

use candle_core::{Result, Tensor, bail};
use tare_quant::pages::{PAGE_TOKENS, Paging};
use tare_quant::tiers::{BLOCK_TOKENS, FIRST_TOKENS, MEAN, Shift, WINDOW_TOKENS};
use tare_quant::{BlockType, RowFormat};

use crate::queue::word;
use crate::{BATCH_TOKENS, Queue, arguments};

const _: () = assert!(FIRST_TOKENS == 12 && BLOCK_TOKENS == 64, "cu/cache.cuh has them too");

/// One layer's keys or values. Every tensor is `(1, KV heads, rows, width)`, and one with no rows is never touched.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub format: RowFormat,
    pub rows: &'a Tensor,
    pub tiers: Option<Tiers<'a>>,
    /// Where the rows are a pool's: which are this sequence's, and the same table on the device. Both sides have one table.
    pub pages: Option<(Paging<'a>, &'a Tensor)>,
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
    /// The run's rows in the activations.
    pub rows: Range<usize>,
    /// Where its first token is stored, and how many positions that token sees. In a full ring it sees them all.
    pub position: usize,
    pub seen: usize,
    /// What a tiered side has to do first, and the tokens that have then left its window.
    pub shift: Option<Shift>,
    pub retired: usize,
}

impl Run<'_> {
    /// The first position that it neither stores nor sees.
    pub(crate) fn end(&self) -> usize {
        self.seen.max(self.position + self.rows.len())
    }

    /// Whether its tokens take rows of a full ring that the ones before them still see.
    pub(crate) fn overwrites(&self) -> bool {
        self.seen > self.position + 1 && self.rows.len() > 1
    }

    pub(crate) fn can_be_tiled(&self) -> bool {
        Self::is_tiled(self.sides.map(|side| side.format), self.rows.len())
    }

    /// Whether so many tokens attend on the tensor cores. Only then may they be several in a full ring. Whoever keeps a cache
    /// in f32 does not want it rounded.
    pub fn is_tiled(formats: [RowFormat; 2], tokens: usize) -> bool {
        tokens > BATCH_TOKENS && !formats.contains(&RowFormat::Blocks(BlockType::F32))
    }
}

impl Queue {
    /// The table's entry for a run.
    pub(crate) fn run(&mut self, run: &Run, kv_heads: usize, head_dim: usize) -> Result<arguments::Run> {
        if run.rows.is_empty() || run.seen <= run.position {
            bail!("attention needs a token that sees its own position");
        } else if run.overwrites() && (!run.can_be_tiled() || run.end() > run.seen) {
            bail!("a full ring cannot take these {} tokens at once", run.rows.len());
        }
        Ok(arguments::Run {
            sides: [
                self.side(run.sides[0], run, kv_heads, head_dim)?,
                self.side(run.sides[1], run, kv_heads, head_dim)?,
            ],
            row: word(run.rows.start)?,
            position: word(run.position)?,
            seen: word(run.seen)?,
            tokens: word(run.rows.len())?,
            retired: word(run.retired)?,
            shift: match run.shift {
                None => 0,
                Some(Shift::Retire) => 1,
                Some(Shift::Recall) => 2,
            },
        })
    }

    fn side(&mut self, side: Side, run: &Run, kv_heads: usize, head_dim: usize) -> Result<arguments::Side> {
        use BlockType::{BF16, F16, F32, Q4_0, Q5_0, Q8_0};
        let (kind, rotated) = match (side.format, side.tiers) {
            (RowFormat::Blocks(kind @ (F32 | F16 | BF16)), None) => (kind.id(), 0),
            (RowFormat::Blocks(kind @ (Q8_0 | Q5_0 | Q4_0)), None) => (kind.id(), 1),
            (RowFormat::Levels(bits @ (2..=4 | 8)), Some(_)) => (100 + bits as u32, 1),
            (format, _) => bail!("no kernel reads a cache of {format:?}"),
        };
        let mut part = |tensor: &Tensor, row_bytes: usize| -> Result<(u64, u32)> {
            match tensor.dim(2)? {
                0 => Ok((0, 0)),
                count => Ok((self.bind(tensor, &[kv_heads, count, row_bytes])?, word(count)?)),
            }
        };
        let row_bytes = side.format.bytes(head_dim);
        let (rows, row_count) = part(side.rows, row_bytes)?;
        let mut bound =
            arguments::Side { rows, kind, row_bytes: row_bytes as u32, row_count, rotated, ..Default::default() };
        let mut has_room = run.end() <= row_count as usize;
        if let Some(tiers) = side.tiers {
            let balance_count;
            (bound.window, bound.window_count) = part(tiers.window, 2 * head_dim)?;
            (bound.means, bound.mean_count) = part(tiers.means, MEAN.bytes(head_dim))?;
            (bound.balance, balance_count) = part(tiers.balance, 4 * head_dim)?;
            has_room = matches!(balance_count, 0 | 2) && tiers_hold(&bound, run);
        }
        if let Some((Paging { table, skipped_rows }, on_device)) = side.pages {
            let table = table.unwrap_or_default();
            let rows = if side.tiers.is_some() {
                run.retired.max(run.position.saturating_sub(FIRST_TOKENS))
            } else {
                run.end()
            };
            let is_within = |&page: &u32| (page as usize + 1) * PAGE_TOKENS <= row_count as usize;
            has_room &= (rows == 0 || rows + skipped_rows <= table.len() * PAGE_TOKENS) && table.iter().all(is_within);
            bound.pages = self.bind(on_device, &[table.len(), 4])?;
            bound.skipped_rows = word(skipped_rows)?;
        }
        if !has_room {
            bail!("this cache cannot hold {} tokens, of which {} are retired", run.end(), run.retired);
        }
        Ok(bound)
    }
}

fn tiers_hold(side: &arguments::Side, run: &Run) -> bool {
    let window = side.window_count as usize;
    let stored = (side.row_count as usize).min(side.mean_count as usize * BLOCK_TOKENS);
    let can_shift = match run.shift {
        None => true,
        Some(Shift::Retire) => run.retired > 0 && window >= WINDOW_TOKENS,
        Some(Shift::Recall) => run.position <= FIRST_TOKENS + stored,
    };
    let is_past_retired = run.retired == 0 || run.position >= FIRST_TOKENS + run.retired;
    let is_whole = run.retired.is_multiple_of(BLOCK_TOKENS) && run.retired <= stored;
    can_shift && is_past_retired && is_whole && run.end() <= run.retired + window
}
