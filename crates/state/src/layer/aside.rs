//! The rows of a full ring that a run of tokens overwrites, kept while those tokens attend.

use std::ops::Range;

use tare_cpu::attention::{PANEL_TOKENS, Rows, Segment};

use crate::layer::Layer;
use crate::layer::read::LayerReader;

/// A copy of one panel of a ring, for every head.
pub struct Aside<'a> {
    ring_tokens: usize,
    heads: usize,
    /// The position that the ring's first row is given in this turn.
    turn_start: usize,
    rows: Range<usize>,
    /// Of the keys and of the values: `[head][row]`.
    bytes: [&'a [u8]; 2],
}

impl Layer {
    /// If this is a full ring at `position`, the most tokens from there on that one [`Aside`] serves.
    pub fn run_in_full_ring(&self, position: usize) -> Option<usize> {
        let ring_tokens = self.ring_tokens().filter(|&tokens| position >= tokens)?;
        let row = position % ring_tokens;
        Some(panel_around(row, ring_tokens).end - row)
    }

    /// Copies into `room` what the run from `position` on will overwrite in a full ring.
    pub fn set_aside<'a>(&self, position: usize, mut room: &'a mut [u8]) -> Aside<'a> {
        let ring_tokens = self.ring_tokens().expect("only a ring overwrites");
        let rows = panel_around(position % ring_tokens, ring_tokens);
        let reader = self.read();
        let bytes = [0, 1].map(|side| {
            let store = [&self.keys, &self.values][side];
            let head_bytes = rows.len() * store.kind.row_format().bytes(store.head_dim);
            let copy = room.split_off_mut(..store.heads * head_bytes).expect("the plan has room for a panel");
            for (head, copy) in copy.chunks_exact_mut(head_bytes).enumerate() {
                copy.copy_from_slice(&reader.rows_from(head, rows.start)[side].bytes[..head_bytes]);
            }
            &*copy
        });
        Aside { ring_tokens, heads: self.keys.heads, turn_start: position - position % ring_tokens, rows, bytes }
    }
}

/// Whole panels are set aside, so that a token meets the same ones wherever its prompt was cut.
fn panel_around(row: usize, ring_tokens: usize) -> Range<usize> {
    let start = row / PANEL_TOKENS * PANEL_TOKENS;
    start..ring_tokens.min(start + PANEL_TOKENS)
}

impl Aside<'_> {
    pub fn window(&self) -> usize {
        self.ring_tokens
    }

    /// One head's tokens before `end`, oldest first. A row that was overwritten before the copy was made stands for a
    /// position that is outside every token's window.
    pub fn segments<'a>(&'a self, cache: &'a LayerReader, head: usize, end: usize) -> [Segment<'a>; 3] {
        let newest = cache.rows_from(head, 0);
        let copied = [0, 1].map(|side| {
            let head_bytes = self.bytes[side].len() / self.heads;
            Rows { bytes: &self.bytes[side][head * head_bytes..], ..newest[side] }
        });
        let last_turn = self.turn_start - self.ring_tokens;
        let parts = [
            (copied, last_turn + self.rows.start..last_turn + self.rows.end),
            (cache.rows_from(head, self.rows.end), last_turn + self.rows.end..self.turn_start),
            (newest, self.turn_start..end),
        ];
        parts.map(|([keys, values], positions)| Segment { keys, values, positions })
    }
}
