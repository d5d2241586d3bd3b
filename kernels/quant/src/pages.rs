//! Where a cache's rows lie when sequences share one pool of *pages*.
//!
//! A page has [`PAGE_TOKENS`] rows of each head of each layer. With a tiered type, a sequence's first page stands for its
//! first tokens alone, so that every later page is one of the type's blocks.

use std::ops::Range;

use crate::tiers::{BLOCK_TOKENS, FIRST_TOKENS};

pub const PAGE_TOKENS: usize = BLOCK_TOKENS;

/// How a sequence's positions fall into pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spans {
    /// Whether any of its keys or values are of a tiered type.
    pub is_tiered: bool,
}

impl Spans {
    /// The rows of the first page that come before position 0.
    pub const fn lead_rows(self) -> usize {
        if self.is_tiered { PAGE_TOKENS - FIRST_TOKENS } else { 0 }
    }

    pub const fn page_of(self, position: usize) -> usize {
        (position + self.lead_rows()) / PAGE_TOKENS
    }

    /// The pages that so many tokens take.
    pub const fn pages(self, tokens: usize) -> usize {
        if tokens == 0 { 0 } else { self.page_of(tokens - 1) + 1 }
    }

    /// The tokens in so many full pages.
    pub const fn tokens(self, pages: usize) -> usize {
        (pages * PAGE_TOKENS).saturating_sub(self.lead_rows())
    }

    pub const fn positions(self, page: usize) -> Range<usize> {
        self.tokens(page)..self.tokens(page + 1)
    }
}

/// From the rows of one sequence to those of the storage. The default leaves them as they are.
#[derive(Clone, Copy, Debug, Default)]
pub struct Paging<'a> {
    /// The pool's page for each of the sequence's. `None` where the storage is the sequence's own.
    pub table: Option<&'a [u32]>,
    /// Added to a row first.
    pub skipped_rows: usize,
}

impl Paging<'_> {
    #[inline(always)]
    pub fn place(&self, row: usize) -> usize {
        let row = row + self.skipped_rows;
        self.table.map_or(row, |table| table[row / PAGE_TOKENS] as usize * PAGE_TOKENS + row % PAGE_TOKENS)
    }

    /// The same, counting from `row`.
    pub fn from_row(self, row: usize) -> Self {
        Self { skipped_rows: self.skipped_rows + row, ..self }
    }

    /// Where `rows` lie, in order, as runs that each lie together.
    pub fn runs(self, mut rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let first = self.place(rows.clone().next()?);
            let to_edge = PAGE_TOKENS - (rows.start + self.skipped_rows) % PAGE_TOKENS;
            let mut edges = (to_edge..rows.len()).step_by(PAGE_TOKENS);
            let count = edges.find(|&edge| self.place(rows.start + edge) != first + edge).unwrap_or(rows.len());
            rows.start += count;
            Some(first..first + count)
        })
    }
}
