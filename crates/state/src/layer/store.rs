//! One layer's keys, its values, or the keys of its index.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Error, Result, Tensor};
use tare_plan::{CacheType, Side};
use tare_quant::pages::{PAGE_TOKENS, Paging, Spans};
use tare_quant::tiers::{self, Shift};

use crate::host;

pub struct Store {
    pub kind: CacheType,
    pub heads: usize,
    pub head_dim: usize,
    /// The tokens that share a row, which is in the page of the last of them.
    pub(crate) row_tokens: usize,
    /// `(1, heads, tokens, head_dim)` in a float type; for a quantised type the last axis is a row's bytes.
    /// A tiered type keeps here only the tokens that have left its window.
    pub rows: Tensor,
    pub tiers: Option<Tiers>,
    /// Present where the rows and the means are a pool's.
    pub pages: Option<Pages>,
}

/// Which of a pool's pages are one sequence's.
pub struct Pages {
    pub table: Arc<[u32]>,
    /// A copy for the kernels of the store's device, with room for a whole context.
    pub on_device: Option<Tensor>,
    skipped_rows: usize,
}

/// How many rows a store has.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub capacity_tokens: usize,
    pub row_tokens: usize,
    /// The pages of a pool, and how a sequence's positions fall into them.
    pub pool: Option<(usize, Spans)>,
}

/// What a tiered type keeps beside its rows. [`tare_quant::tiers`] gives the scheme.
pub struct Tiers {
    /// `(1, heads, tokens, head_dim)` in f16: the first tokens, then the newest.
    pub window: Tensor,
    /// `(1, heads, blocks, bytes of a mean)`.
    pub means: Tensor,
    /// `(1, heads, 2, head_dim)` in f32 for keys: each channel's power in the queries, then its divisor.
    /// For values the third axis is empty.
    pub balance: Tensor,
    /// Blocks that have left the window.
    pub blocks: usize,
}

impl Store {
    /// In main memory, unless a device is given.
    pub(crate) fn new(
        kind: CacheType,
        side: Side,
        heads: usize,
        head_dim: usize,
        Extent { capacity_tokens: capacity, row_tokens, pool }: Extent,
        device: Option<&Device>,
    ) -> Result<Self> {
        let dtype = match kind {
            CacheType::F32 => DType::F32,
            CacheType::F16 => DType::F16,
            CacheType::BF16 => DType::BF16,
            _ => DType::U8,
        };
        kind.growth(head_dim).map_err(Error::msg)?;
        let device = device.unwrap_or(&Device::Cpu);
        let tensor = |rows: usize, width: usize, dtype| host::zeros((1, heads, rows, width), dtype, device);
        let blocks = pool.map_or(tiers::blocks(capacity), |(pages, _)| pages);
        let mut tiers = None;
        if kind.is_tiered() {
            tiers = Some(Tiers {
                window: tensor(capacity.min(tiers::WINDOW_TOKENS), head_dim, DType::F16)?,
                means: tensor(blocks, tiers::MEAN.bytes(head_dim), DType::U8)?,
                balance: tensor(if side == Side::Key { 2 } else { 0 }, head_dim, DType::F32)?,
                blocks: 0,
            });
        }
        let tokens = if pool.is_some() || kind.is_tiered() { blocks * PAGE_TOKENS } else { capacity };
        let rows = tensor(tokens / row_tokens, kind.row_format().bytes(head_dim) / dtype.size_in_bytes(), dtype)?;
        let pages = pool.map(|(_, spans)| Pages {
            table: Arc::default(),
            on_device: None,
            skipped_rows: if kind.is_tiered() { PAGE_TOKENS } else { spans.lead_rows() },
        });
        Ok(Self { kind, heads, head_dim, row_tokens, rows, tiers, pages })
    }

    /// An empty one for another sequence, in the same pool if this one is in one.
    pub(crate) fn sibling(&self) -> Result<Self> {
        let own = |tensor: &Tensor| host::zeros(tensor.shape(), tensor.dtype(), tensor.device());
        let shared = |tensor: &Tensor| if self.pages.is_some() { Ok(tensor.clone()) } else { own(tensor) };
        let tiers = self.tiers.as_ref().map(|Tiers { window, means, balance, .. }| {
            Result::Ok(Tiers { window: own(window)?, means: shared(means)?, balance: own(balance)?, blocks: 0 })
        });
        let pages = self.pages.as_ref().map(|pages| Pages { table: Arc::default(), on_device: None, ..*pages });
        Ok(Self { rows: shared(&self.rows)?, tiers: tiers.transpose()?, pages, ..*self })
    }

    /// Where its rows are in [`Self::rows`].
    pub fn paging(&self) -> Paging<'_> {
        let of = |pages: &Pages| pages.skipped_rows;
        Paging {
            table: self.pages.as_ref().map(|pages| &*pages.table),
            skipped_rows: self.pages.as_ref().map_or(0, of),
        }
    }

    /// Where a row lies, counting rows and not tokens.
    #[inline]
    pub fn place(&self, row: usize) -> usize {
        self.paging().place((row + 1) * self.row_tokens - 1) / self.row_tokens
    }

    /// Where the rows lie that are finished at some positions of one page.
    pub(crate) fn places(&self, positions: Range<usize>) -> Range<usize> {
        let rows = positions.start / self.row_tokens..positions.end / self.row_tokens;
        let first = if rows.is_empty() { 0 } else { self.place(rows.start) };
        first..first + rows.len()
    }

    /// What the window needs before `position`, if anything. The retired blocks are counted as they will be after it.
    pub(crate) fn count_shift(&mut self, position: usize) -> Option<Shift> {
        let blocks = &mut self.tiers.as_mut()?.blocks;
        let own_block = position.saturating_sub(tiers::FIRST_TOKENS) / tiers::BLOCK_TOKENS;
        if own_block < *blocks {
            *blocks = own_block;
            Some(Shift::Recall)
        } else if position == tiers::WINDOW_TOKENS + *blocks * tiers::BLOCK_TOKENS {
            *blocks += 1;
            Some(Shift::Retire)
        } else {
            None
        }
    }

    /// The tokens from `position` on that fit before the next shift.
    pub(crate) fn room_in_window(&self, position: usize) -> usize {
        if self.tiers.is_some() { tiers::WINDOW_TOKENS + self.retired_tokens() - position } else { usize::MAX }
    }

    /// The same, but none while the keys' balance is being learned or a block is to be recalled.
    pub(crate) fn room_to_verify(&self, position: usize) -> usize {
        let retired = self.retired_tokens();
        let is_settled = self.tiers.is_none() || retired > 0 && position >= tiers::FIRST_TOKENS + retired;
        if is_settled { self.room_in_window(position) } else { 0 }
    }

    /// Tokens that have left the window.
    pub fn retired_tokens(&self) -> usize {
        self.tiers.as_ref().map_or(0, |tiers| tiers.blocks * tiers::BLOCK_TOKENS)
    }
}
