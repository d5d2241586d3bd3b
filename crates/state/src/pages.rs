//! A sequence as a row of pages, and the parts that it has beside them. One with storage of its own has the same spans.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use tare_quant::pages::{PAGE_TOKENS, Spans};
use tare_quant::tiers::{BLOCK_TOKENS, FIRST_TOKENS};

use crate::layer::recurrent::RecurrentLayer;
use crate::layer::store::Store;
use crate::part::Part;
use crate::sequence::Sequence;

impl Sequence {
    pub(crate) fn spans(&self) -> Spans {
        Spans { is_tiered: self.growing().any(|store| store.tiers.is_some()) }
    }

    /// The stores that pages are made of.
    pub(crate) fn growing(&self) -> impl Iterator<Item = &Store> {
        let indexes = self.indexes.iter().map(|index| &index.store);
        self.layers()
            .iter()
            .filter(|layer| !layer.is_ring())
            .flat_map(|layer| [&layer.keys, &layer.values])
            .chain(indexes)
    }

    /// The pages that will not change, and so can be shared, if it is cut to `length`.
    pub(crate) fn full_pages_within(&self, length: usize) -> usize {
        let spans = self.spans();
        if !spans.is_tiered {
            return spans.page_of(length);
        }
        let retired = self.growing().map(Store::retired_tokens).max().unwrap_or(0);
        // The first page goes with the balance, which is chosen as the first block retires.
        Some(spans.page_of(length.min(FIRST_TOKENS + retired))).filter(|&pages| pages > 1).unwrap_or(0)
    }

    /// Its pages that will not change.
    #[doc(hidden)]
    pub fn full_pages(&self) -> usize {
        self.full_pages_within(self.tokens().len())
    }

    /// What it stores of the positions before `end` that are in one of its pages.
    pub(crate) fn page_parts(&self, page: usize, end: usize) -> Vec<Part<'_>> {
        let span = self.spans().positions(page);
        let mut parts = Vec::new();
        for store in self.growing() {
            match &store.tiers {
                None => parts.push(Part::rows(&store.rows, store.places(span.start..span.end.min(end)))),
                Some(_) if page == 0 => {}
                Some(tiers) => {
                    let rows = store.places(span.start - FIRST_TOKENS..span.end - FIRST_TOKENS);
                    let block = rows.start / BLOCK_TOKENS;
                    parts.extend([Part::rows(&store.rows, rows), Part::rows(&tiers.means, block..block + 1)]);
                }
            }
        }
        parts.retain(|part| part.bytes() > 0);
        parts
    }

    /// Copies a page's first rows to another page of the pool. There is no tiered type.
    pub(crate) fn copy_rows(&self, [from, to]: [u32; 2], count: usize) -> Result<()> {
        self.growing().filter(|store| count >= store.row_tokens).try_for_each(|store| {
            let first = |page: u32| page as usize * PAGE_TOKENS / store.row_tokens;
            let rows = |page: u32| Part::rows(&store.rows, first(page)..first(page) + count / store.row_tokens);
            rows(to).set(&rows(from).copied()?)
        })
    }

    /// Its *prefix header*: what a tiered type needs beside its full pages.
    pub(crate) fn header_parts(&self) -> Vec<Part<'_>> {
        let all = self.growing().filter_map(|store| store.tiers.as_ref()).flat_map(|tiers| {
            let first = Part::rows(&tiers.window, 0..FIRST_TOKENS.min(self.capacity()));
            [first, Part::whole(&tiers.balance)]
        });
        all.filter(|part| part.bytes() > 0).collect()
    }

    /// For one whose full pages, prefix header and fixed state have just been made those of `tokens`.
    pub(crate) fn assume(&mut self, tokens: &[u32]) {
        self.replace_tokens(tokens);
        for tiers in self.stores_mut().filter_map(|store| store.tiers.as_mut()) {
            tiers.blocks = tokens.len().saturating_sub(FIRST_TOKENS) / BLOCK_TOKENS;
        }
    }

    /// Back to the state before any token.
    pub(crate) fn clear(&mut self) -> Result<()> {
        self.assume(&[]);
        self.recurrent.iter_mut().try_for_each(RecurrentLayer::clear)
    }

    fn list(&mut self, table: Arc<[u32]>) {
        self.stores_mut().filter_map(|store| store.pages.as_mut()).for_each(|pages| pages.table = table.clone());
        self.table = table;
    }

    pub(crate) fn shorten_table(&mut self, pages: usize) {
        self.list(self.table[..pages].into());
    }

    /// Makes these of the pool's pages its own.
    pub(crate) fn set_table(&mut self, table: &[u32]) -> Result<()> {
        self.list(table.into());
        // Layers on a device have one copy between them.
        match self.growing().find_map(|store| store.pages.as_ref()?.on_device.as_ref()) {
            Some(copy) if !table.is_empty() => copy.slice_set(&Tensor::new(table, copy.device())?, 0, 0),
            _ => Ok(()),
        }
    }
}
