//! The keys of a layer's index: a row of floats for each whole group of tokens.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use tare_cpu::Isa;
use tare_cpu::attention::{Rows, encode_row};
use tare_models::IndexHeads;
use tare_plan::{Settings, Side};
use tare_quant::pages::Spans;

use crate::host::{self, Reader};
use crate::layer::store::{Extent, Store};

pub struct IndexKeys {
    pub(crate) store: Store,
    pub(crate) is_on_device: bool,
}

/// A read lock on those in main memory.
pub struct IndexReader<'a> {
    store: &'a Store,
    rows: Reader<'a>,
}

impl IndexKeys {
    pub(crate) fn new(
        heads: IndexHeads,
        device: Option<&Device>,
        settings: &Settings,
        pool: Option<(usize, Spans)>,
    ) -> Result<Self> {
        let extent = Extent { capacity_tokens: settings.context_tokens, row_tokens: heads.group_tokens, pool };
        let store = Store::new(settings.index_type(), Side::Key, 1, heads.dim, extent, device)?;
        Ok(Self { store, is_on_device: device.is_some() })
    }

    /// An empty one for another sequence of the same pool.
    pub(crate) fn sibling(&self) -> Result<Self> {
        Ok(Self { store: self.store.sibling()?, ..*self })
    }

    /// Of `count` tokens from `position` on, each that ends a group: its number among them, and the group's.
    fn ending(&self, position: usize, count: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
        let tokens = self.store.row_tokens;
        (position / tokens..(position + count) / tokens).map(move |group| ((group + 1) * tokens - 1 - position, group))
    }

    /// In main memory: stores the keys that end a group, of tokens from `position` on.
    pub fn append(&mut self, isa: Isa, position: usize, keys: &[f32]) {
        let Store { kind, head_dim, .. } = self.store;
        let row_bytes = kind.row_format().bytes(head_dim);
        let mut rows = host::write(&self.store.rows);
        for (token, group) in self.ending(position, keys.len() / head_dim) {
            let row = &mut rows.slice()[self.store.place(group) * row_bytes..][..row_bytes];
            encode_row(isa, kind.row_format(), &keys[token * head_dim..][..head_dim], row);
        }
    }

    pub fn read(&self) -> IndexReader<'_> {
        IndexReader { store: &self.store, rows: host::read(&self.store.rows) }
    }

    /// As [`Self::append`], on any device. `keys` is `(tokens, channels)`.
    pub fn put(&mut self, position: usize, keys: &Tensor) -> Result<()> {
        let rows = &self.store.rows;
        let keys = keys.to_dtype(rows.dtype())?.reshape((1, 1, (), self.store.head_dim))?;
        let mut ending = self.ending(position, keys.dim(2)?);
        ending.try_for_each(|(token, group)| rows.slice_set(&keys.narrow(2, token, 1)?, 2, self.store.place(group)))
    }

    /// Some groups' keys as `(groups, channels)` in f32, on their device.
    pub fn held(&self, groups: Range<usize>) -> Result<Tensor> {
        let rows = self.store.rows.flatten_to(2)?;
        let places = Tensor::from_iter(groups.map(|group| self.store.place(group) as u32), rows.device())?;
        rows.index_select(&places, 0)?.to_dtype(DType::F32)
    }
}

impl IndexReader<'_> {
    pub fn rows(&self) -> Rows<'_> {
        Rows::plain(self.store.kind.row_format(), self.rows.slice())
    }

    /// A group's row among [`Self::rows`].
    #[inline]
    pub fn place(&self, group: usize) -> usize {
        self.store.place(group)
    }
}
