//! Appending to a cache in main memory.

use tare_cpu::attention::{TieredHead, encode_row};
use tare_cpu::elementwise::hadamard;
use tare_cpu::parts::{Bands, Grid};
use tare_cpu::team::Workers;
use tare_quant::tiers::{BLOCK_TOKENS, FIRST_TOKENS, Pairs, Shift};
use tare_quant::{BlockType, RowFormat};

use crate::host;
use crate::layer::Layer;
use crate::store::Store;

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
    /// Stores the first tokens and returns how many. A tiered type stops where its window fills, and a ring before it
    /// overwrites what they see. Attending to those before storing more shows each token the same cache in prefill as in
    /// decode.
    pub fn append(&mut self, workers: &mut Workers, fresh: Projected) -> usize {
        let width = self.keys.heads * self.keys.head_dim;
        let offered = fresh.keys.len() / width;
        let room = self.keys.make_room(workers, &fresh).min(self.values.make_room(workers, &fresh));
        let tokens = offered.min(room).min(self.room_in_ring(fresh.position));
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
        let isa = workers.isa;
        let position = fresh.position;
        let shift = self.count_shift(position);
        let blocks = self.retired_tokens() / BLOCK_TOKENS;
        let recalled = position.saturating_sub(FIRST_TOKENS) % BLOCK_TOKENS;
        match shift {
            Some(Shift::Recall) => {
                self.each_head(workers, fresh, |head, scratch| head.recall(isa, blocks, recalled, scratch))
            }
            Some(Shift::Retire) => {
                self.each_head(workers, fresh, |head, scratch| head.retire(isa, blocks - 1, scratch))
            }
            None => {}
        }
        self.room_in_window(position)
    }

    fn each_head(&self, workers: &mut Workers, fresh: &Projected, work: impl Fn(&mut TieredHead, &mut [f32]) + Sync) {
        let tiers = self.tiers.as_ref().expect("only tiered types have blocks");
        let [mut window, mut rows, mut means, mut balance] =
            [&tiers.window, &self.rows, &tiers.means, &tiers.balance].map(host::write);
        let parts = (
            (Grid::shares(window.slice(), self.heads), Grid::shares(rows.slice(), self.heads)),
            (Grid::shares(means.slice(), self.heads), Grid::shares(balance.slice(), self.heads)),
        );
        workers.for_each(parts, |((mut window, mut rows), (mut means, mut balance)), scratch| {
            let mut head = TieredHead {
                format: self.kind.row_format(),
                head_dim: self.head_dim,
                window: window.row(0),
                rows: rows.row(0),
                means: means.row(0),
                balance: balance.row(0),
                pairs: fresh.pairs,
            };
            work(&mut head, scratch);
        });
    }

    /// `row` counts the tokens that a tiered type has retired too.
    fn store(&self, workers: &mut Workers, row: usize, fresh: &[f32]) {
        let (tensor, format) = match &self.tiers {
            Some(tiers) => (&tiers.window, RowFormat::Blocks(BlockType::F16)),
            None => (&self.rows, self.kind.row_format()),
        };
        let rotated = self.tiers.is_none() && self.kind.is_quantized();
        let isa = workers.isa;
        let head_dim = self.head_dim;
        let width = self.heads * head_dim;
        let first = row - self.retired_tokens();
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
