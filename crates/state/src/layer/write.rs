//! Appending to a cache in main memory.

use std::ops::Range;

use tare_cpu::attention::{TieredHead, encode_row};
use tare_cpu::elementwise::hadamard;
use tare_cpu::parts::{Bands, Grid};
use tare_cpu::thread_pool::Workers;
use tare_quant::pages::Paging;
use tare_quant::tiers::{BLOCK_TOKENS, MEAN, Pairs, Shift};
use tare_quant::{BlockType, RowFormat};

use crate::host;
use crate::layer::Layer;
use crate::layer::store::Store;

/// Tokens of one head that a thread stores at a time.
const TOKENS_A_PART: usize = 32;

/// Consecutive tokens' projections, each `[token][head][channel]`.
#[derive(Clone, Copy)]
pub struct Projected<'a> {
    /// The first token's.
    pub position: usize,
    pub queries: &'a [f32],
    pub keys: &'a [f32],
    pub values: &'a [f32],
    pub pairs: Pairs,
}

impl Layer {
    /// Stores the first tokens and returns how many. A tiered type stops where its window fills, and a ring at its last row.
    /// Attending to those before storing more shows each token the same cache in prefill as in decode.
    pub fn append(&mut self, workers: &mut Workers, fresh: Projected) -> usize {
        let width = self.keys.heads * self.keys.head_dim;
        let offered = fresh.keys.len() / width;
        let room = self.keys.make_room(workers, &fresh).min(self.values.make_room(workers, &fresh));
        let tokens = offered.min(room).min(self.rows_to_end_of_ring(fresh.position));
        let row = self.take_rows(fresh.position, tokens);
        self.keys.store(workers, row, &fresh.keys[..tokens * width]);
        self.values.store(workers, row, &fresh.values[..tokens * width]);
        self.keys.observe(fresh.position, fresh.queries.chunks_exact(fresh.queries.len() / offered).take(tokens));
        tokens
    }
}

impl Store {
    /// Readies the window for the next position, after a cut or when it is full. Returns the tokens that then fit.
    pub(crate) fn make_room(&mut self, workers: &mut Workers, fresh: &Projected) -> usize {
        if let Some(shift) = self.count_shift(fresh.position) {
            let block = self.moving_block(shift);
            self.shift_block(workers, shift, block, fresh.position, fresh.pairs);
        }
        self.room_in_window(fresh.position)
    }

    /// The place in storage of the block that a shift moves, once it has been counted.
    pub(crate) fn moving_block(&self, shift: Shift) -> usize {
        let row = self.retired_tokens() - if shift == Shift::Retire { BLOCK_TOKENS } else { 0 };
        self.paging().place(row) / BLOCK_TOKENS
    }

    pub(crate) fn shift_block(&self, workers: &mut Workers, shift: Shift, block: usize, position: usize, pairs: Pairs) {
        let isa = workers.isa;
        let format = self.kind.row_format();
        let tiers = self.tiers.as_ref().expect("only tiered types have blocks");
        let [mut window, mut rows, mut means, mut balance] =
            [&tiers.window, &self.rows, &tiers.means, &tiers.balance].map(host::write);
        let parts = (
            (Grid::shares(window.slice(), self.heads), Grid::shares(rows.slice(), self.heads)),
            (Grid::shares(means.slice(), self.heads), Grid::shares(balance.slice(), self.heads)),
        );
        workers.for_each(parts, |((mut window, mut rows), (mut means, mut balance)), scratch| {
            let mut head = TieredHead {
                format,
                head_dim: self.head_dim,
                window: window.row(0),
                rows: &mut rows.row(0)[block * BLOCK_TOKENS * format.bytes(self.head_dim)..],
                means: &mut means.row(0)[block * MEAN.bytes(self.head_dim)..],
                balance: balance.row(0),
                pairs,
                is_shaped: self.kind.is_shaped(),
            };
            match shift {
                Shift::Retire => head.retire(isa, position, scratch),
                Shift::Recall => head.recall(isa, position, scratch),
            }
        });
    }

    /// `row` counts the tokens that a tiered type has retired too.
    fn store(&self, workers: &mut Workers, row: usize, mut fresh: &[f32]) {
        let width = self.heads * self.head_dim;
        for rows in self.live_rows(row..row + fresh.len() / width) {
            let run;
            (run, fresh) = fresh.split_at(rows.len() * width);
            self.store_run(workers, rows.start, run);
        }
    }

    /// Where positions that are not retired lie: in the window, or with none among the rows.
    pub(crate) fn live_rows(&self, positions: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let retired = self.retired_tokens();
        let paging = if self.tiers.is_some() { Paging::default() } else { self.paging() };
        paging.runs(positions.start - retired..positions.end - retired)
    }

    fn store_run(&self, workers: &mut Workers, first: usize, fresh: &[f32]) {
        let (tensor, format) = match &self.tiers {
            Some(tiers) => (&tiers.window, RowFormat::Blocks(BlockType::F16)),
            None => (&self.rows, self.kind.row_format()),
        };
        let rotated = self.tiers.is_none() && self.kind.is_quantized();
        let isa = workers.isa;
        let head_dim = self.head_dim;
        let width = self.heads * head_dim;
        let tokens = fresh.len() / width;
        let row_bytes = format.bytes(head_dim);

        let mut storage = host::write(tensor);
        let bytes: &mut [u8] = storage.slice();
        let heads = Grid::new(bytes, bytes.len() / self.heads, TOKENS_A_PART * row_bytes, Bands::Every(1));
        let parts = heads.within(first * row_bytes..(first + tokens) * row_bytes);
        workers.alone_if_few(tokens, parts, |mut tile, scratch| {
            let fresh = fresh[tile.column * TOKENS_A_PART * width + tile.band * head_dim..].chunks(width);
            let head = &mut scratch[..head_dim];
            for (row, values) in tile.row(0).chunks_exact_mut(row_bytes).zip(fresh) {
                head.copy_from_slice(&values[..head_dim]);
                if rotated {
                    hadamard(isa, head);
                }
                encode_row(isa, format, head, row);
            }
        });
    }

    /// Adds up each channel's power in the queries that come before the first block leaves the window. The very
    /// first token is left out, since it is unlike any other.
    fn observe<'a>(&self, position: usize, queries: impl Iterator<Item = &'a [f32]>) {
        let Some(tiers) = self.tiers.as_ref().filter(|tiers| tiers.blocks == 0) else { return };
        let mut storage = host::write(&tiers.balance);
        let balance: &mut [f32] = storage.slice();
        for (position, token) in (position..).zip(queries) {
            let groups = token.chunks_exact(token.len() / self.heads);
            for (balance, group) in balance.chunks_exact_mut(2 * self.head_dim).zip(groups) {
                for query in group.chunks_exact(self.head_dim) {
                    for (power, value) in balance.iter_mut().zip(query) {
                        *power = if position == 0 { 0.0 } else { *power + value * value };
                    }
                }
            }
        }
    }
}
