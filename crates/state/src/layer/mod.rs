//! One layer's cache of keys and values.
//!
//! Under a sliding window it is a *ring*: position `p` has row `p % window`, so once it is full it holds just what the
//! newest token sees. Attention does not depend on the order of rows, so it then reads them all as they lie. Each token
//! overwrites a row that the one before it still needed. So a full ring takes one token at a time, unless the rows that several
//! overwrite are [set aside](Layer::set_aside).

pub(crate) mod aside;
pub(crate) mod index_keys;
pub(crate) mod kind;
pub(crate) mod portable;
pub(crate) mod read;
pub(crate) mod recurrent;
pub(crate) mod store;
pub(crate) mod write;

use candle_core::{Device, Result};
use tare_models::Heads;
use tare_plan::{Settings, Side};
use tare_quant::pages::Spans;
use tare_quant::tiers::Shift;

use crate::layer::store::{Extent, Store};

pub struct Layer {
    pub keys: Store,
    pub values: Store,
    /// Absent for a layer that the CPU's kernels work on.
    pub device: Option<Device>,
    ring: Option<Ring>,
}

#[derive(Clone, Copy)]
struct Ring {
    tokens: usize,
    /// The position after the last that was stored.
    end: usize,
}

/// Where some tokens are to go in a layer.
pub struct Destination {
    /// How many fit before any of them has to attend.
    pub tokens: usize,
    /// The first one's, counting the tokens that a tiered type has retired.
    pub row: usize,
    pub shift: Option<Shift>,
}

impl Layer {
    /// A ring is never in a pool.
    pub(crate) fn new(
        heads: Heads,
        device: Option<&Device>,
        settings: &Settings,
        pool: Option<(usize, Spans)>,
    ) -> Result<Self> {
        let ring = settings.ring_tokens(heads.window).map(|tokens| Ring { tokens, end: 0 });
        let capacity_tokens = ring.map_or(settings.context_tokens, |ring| ring.tokens);
        let extent = Extent { capacity_tokens, row_tokens: 1, pool: if ring.is_none() { pool } else { None } };
        let [key_type, value_type] = settings.types_within(heads.window);
        let keys = Store::new(key_type, Side::Key, heads.kv, heads.key_dim, extent, device)?;
        let values = Store::new(value_type, Side::Value, heads.kv, heads.value_dim, extent, device)?;
        Ok(Self { keys, values, device: device.cloned(), ring })
    }

    /// An empty one for another sequence of the same pool.
    pub(crate) fn sibling(&self) -> Result<Self> {
        let ring = self.ring.map(|ring| Ring { end: 0, ..ring });
        Ok(Self { keys: self.keys.sibling()?, values: self.values.sibling()?, device: self.device.clone(), ring })
    }

    pub fn is_ring(&self) -> bool {
        self.ring.is_some()
    }

    pub(crate) fn ring_tokens(&self) -> Option<usize> {
        self.ring.map(|ring| ring.tokens)
    }

    /// For a ring that has just been given the rows that it had at `position`.
    pub(crate) fn restored_to(&mut self, position: usize) {
        self.ring.iter_mut().for_each(|ring| ring.end = position);
    }

    /// The last row that the token at `position` attends to.
    pub fn last_row_seen(&self, position: usize) -> usize {
        self.ring.map_or(position, |ring| position.min(ring.tokens - 1))
    }

    pub fn retired_tokens(&self) -> usize {
        self.keys.retired_tokens().max(self.values.retired_tokens())
    }

    /// Makes room for up to `offered` tokens from `position` on. It touches no tensor: the caller does the shift.
    pub fn reserve(&mut self, position: usize, offered: usize) -> Destination {
        let shift = self.keys.count_shift(position).or(self.values.count_shift(position));
        let in_windows = self.keys.room_in_window(position).min(self.values.room_in_window(position));
        let tokens = offered.min(in_windows).min(self.room_in_ring(position));
        Destination { tokens, row: self.take_rows(position, tokens), shift }
    }

    /// The most tokens from `position` on that lie in consecutive rows, if this is a full ring there.
    pub fn rows_left_in_full_ring(&self, position: usize) -> Option<usize> {
        self.ring.filter(|ring| position >= ring.tokens).map(|_| self.rows_to_end_of_ring(position))
    }

    /// As [`Self::reserve`] for up to [so many](Self::rows_left_in_full_ring), where the caller keeps what they overwrite.
    pub fn reserve_in_full_ring(&mut self, position: usize, tokens: usize) -> Destination {
        Destination { tokens, row: self.take_rows(position, tokens), shift: None }
    }

    /// Whether it still holds all that a token at `position` sees.
    pub(crate) fn can_resume_at(&self, position: usize) -> bool {
        self.ring.is_none_or(|ring| position == 0 || ring.end <= ring.tokens || position + 1 >= ring.end)
    }

    /// How many tokens from `position` on can be stored before any of them attends.
    pub(crate) fn room_in_ring(&self, position: usize) -> usize {
        self.ring.map_or(usize::MAX, |ring| ring.tokens.saturating_sub(position).max(1))
    }

    /// How many tokens from `position` on lie in consecutive rows, if what they overwrite has been set aside.
    pub(crate) fn rows_to_end_of_ring(&self, position: usize) -> usize {
        self.ring.map_or(usize::MAX, |ring| ring.tokens - position % ring.tokens)
    }

    pub(crate) fn room_to_verify(&self, position: usize) -> usize {
        let in_ring = self.ring.map_or(usize::MAX, |ring| ring.tokens.saturating_sub(position));
        in_ring.min(self.keys.room_to_verify(position)).min(self.values.room_to_verify(position))
    }

    /// Gives `count` tokens from `position` on their rows, and returns the first.
    pub(crate) fn take_rows(&mut self, position: usize, count: usize) -> usize {
        let Some(ring) = &mut self.ring else { return position };
        ring.end = position + count;
        position % ring.tokens
    }
}
