//! Lending a cache in main memory to the attention kernels.

use tare_cpu::attention::{Rows, Segment};
use tare_quant::tiers::FIRST_TOKENS;
use tare_quant::{BlockType, RowFormat};

use crate::host::{self, Reader};
use crate::layer::Layer;
use crate::layer::store::Store;

/// Read locks on all of a layer's tensors.
pub struct LayerReader<'a>([StoreReader<'a>; 2]);

struct StoreReader<'a> {
    store: &'a Store,
    rows: Reader<'a>,
    /// The window, the means and the balance.
    tiers: Option<[Reader<'a>; 3]>,
}

impl Layer {
    pub fn read(&self) -> LayerReader<'_> {
        LayerReader([&self.keys, &self.values].map(|store| StoreReader {
            store,
            rows: host::read(&store.rows),
            tiers: store.tiers.as_ref().map(|tiers| [&tiers.window, &tiers.means, &tiers.balance].map(host::read)),
        }))
    }
}

impl LayerReader<'_> {
    /// One head's keys and values from a row on, in a layer that has neither pages nor tiers.
    pub(crate) fn rows_from(&self, head: usize, row: usize) -> [Rows<'_>; 2] {
        self.0.each_ref().map(|side| {
            let all = side.rows(head, 0, false);
            Rows { bytes: &all.bytes[row * all.format.bytes(side.store.head_dim)..], ..all }
        })
    }

    /// One head's first `length` tokens. The parts are the first tokens, the retired ones and the newest; with
    /// none retired, all are in the last.
    pub fn segments(&self, head: usize, length: usize) -> [Segment<'_>; 3] {
        let [keys, values] = &self.0;
        let retired = keys.store.retired_tokens().max(values.store.retired_tokens());
        // Beside a tiered side, a plain one in a pool has the first tokens in a page of their own.
        let is_apart =
            [keys, values].iter().any(|side| side.store.tiers.is_none() && side.store.paging().skipped_rows > 0);
        let first = if retired > 0 || is_apart { FIRST_TOKENS.min(length) } else { 0 };
        [(0..first, false), (first..first + retired, true), (first + retired..length, false)].map(
            |(positions, retired)| {
                let [keys, values] = [keys, values].map(|side| side.rows(head, positions.start, retired));
                Segment { keys, values, positions }
            },
        )
    }
}

impl StoreReader<'_> {
    /// A head's rows from `position` on.
    fn rows(&self, head: usize, position: usize, retired: bool) -> Rows<'_> {
        fn share<T>(all: &[T], head: usize, heads: usize) -> &[T] {
            &all[head * (all.len() / heads)..][..all.len() / heads]
        }
        let Store { kind, heads, head_dim, .. } = *self.store;
        let format = kind.row_format();
        let bytes = share(self.rows.slice(), head, heads);
        let paging = self.store.paging();
        match &self.tiers {
            None => {
                Rows { rotated: kind.is_quantized(), paging: paging.from_row(position), ..Rows::plain(format, bytes) }
            }
            Some([_, means, balance]) if retired => {
                let means = share(means.slice(), head, heads);
                let balance = share(balance.slice(), head, heads);
                let divisors = &balance[balance.len() / 2..];
                Rows { format, bytes, paging, rotated: true, divisors, is_flipped: self.store.kind.is_shaped(), means }
            }
            Some([window, ..]) => {
                let row = position.saturating_sub(self.store.retired_tokens());
                Rows::plain(
                    RowFormat::Blocks(BlockType::F16),
                    &share(window.slice(), head, heads)[row * 2 * head_dim..],
                )
            }
        }
    }
}
