//! Matrix products, shared out among threads.

use candle_core::Tensor;
use tare_cpu::Isa;
use tare_cpu::elementwise::{add_scaled, gated, gated_within, rms_norm};
use tare_cpu::input::{Inputs, Layout};
use tare_cpu::matmul::{self, TILE_ROWS, TILE_TOKENS, Tokens, carve};
use tare_cpu::parts::{Bands, Grid, Tile};
use tare_cpu::thread_pool::{FEW_TOKENS, Order, Workers};
use tare_models::{Gating, Linear, Norm};
use tare_quant::BlockType;
use tare_state::host;

use crate::matrix::Matrix;
use crate::model::Model;

#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    pub matrix: &'a Matrix,
    bias: Option<&'a Tensor>,
}

impl<'a> Product<'a> {
    pub fn of(model: &'a Model, linear: Linear) -> Self {
        Self { matrix: model.matrix(linear.weight), bias: linear.bias.map(|bias| model.vector(bias)) }
    }
}

impl<'a> From<&'a Matrix> for Product<'a> {
    fn from(matrix: &'a Matrix) -> Self {
        Self { matrix, bias: None }
    }
}

/// A norm with its weight at hand.
#[derive(Clone, Copy)]
pub(super) struct Normer<'a> {
    pub weight: &'a Tensor,
    pub eps: f32,
}

impl<'a> Normer<'a> {
    pub fn of(model: &'a Model, norm: Norm) -> Self {
        Self { weight: model.vector(norm.weight), eps: norm.eps }
    }
}

/// The first half of a gated feed-forward.
#[derive(Clone, Copy)]
pub(super) struct GateAndUp<'a> {
    pub gate: &'a Matrix,
    pub up: &'a Matrix,
}

#[derive(Clone, Copy)]
pub(super) enum Put {
    Set,
    Add,
}

/// Rows of a matrix and tokens in each part. Parts shrink until each thread has a few: by rows for a few tokens,
/// and otherwise by tokens, since a panel of fewer rows wastes lanes.
pub(super) fn tiling(workers: &Workers, matrix_rows: usize, tokens: usize) -> (usize, usize) {
    const LEAST_BAND_TOKENS: usize = 24;
    let members = workers.thread_pool.members();
    let cuts = if members == 1 { 1 } else { (3 * members).div_ceil(matrix_rows.div_ceil(TILE_ROWS)) };
    if tokens <= LEAST_BAND_TOKENS {
        return (TILE_ROWS / cuts.next_power_of_two().min(4), tokens);
    }
    let bands = cuts.min(tokens.div_ceil(LEAST_BAND_TOKENS)).max(tokens.div_ceil(TILE_TOKENS));
    (TILE_ROWS, tokens.div_ceil(bands))
}

/// Turns rows of `columns` values into inputs for matrices of the given types, after a norm if there is one.
pub(super) fn prepare<'b>(
    workers: &mut Workers,
    values: &[f32],
    columns: usize,
    norm: Option<Normer>,
    kinds: impl IntoIterator<Item = BlockType>,
    buffer: &'b mut [f32],
) -> Inputs<'b> {
    let isa = workers.isa;
    let layout = Layout::new(columns, kinds, isa.has_bf16());
    let rows = &mut buffer[..values.len() / columns * layout.row_words()];
    let norm = norm.map(|norm| (host::read(norm.weight), norm.eps));
    let norm = norm.as_ref().map(|(weight, eps)| (weight.slice(), *eps));
    workers.for_each(workers.by_tokens(rows, layout.row_words()), |mut tile, scratch| {
        for (row, token) in tile.rows().enumerate() {
            let mut values = &values[token * columns..][..columns];
            if let Some((weight, eps)) = norm {
                rms_norm(isa, values, weight, eps, scratch);
                values = &scratch[..columns];
            }
            layout.prepare(isa, values, tile.row(row));
        }
    });
    Inputs { layout, rows }
}

/// Lets idle threads fetch the start of their parts of the next product, if so few tokens leave that bound by memory.
pub(super) fn announce<const N: usize>(workers: &Workers, tokens: usize, matrices: [&Matrix; N], order: Order) {
    if tokens <= FEW_TOKENS {
        workers.thread_pool.announce(matrices.into_iter().map(|matrix| matrix.tile(0, matrix.rows()).bytes), order);
    }
}

/// One product of rows that are not yet prepared. `buffer` is for their prepared form.
pub(super) fn linear(
    workers: &mut Workers,
    values: &[f32],
    product: Product,
    buffer: &mut [f32],
    out: &mut [f32],
    put: Put,
) {
    announce(workers, values.len() / product.matrix.columns(), [product.matrix], Order::OneAfterAnother);
    let inputs = prepare(workers, values, product.matrix.columns(), None, [product.matrix.kind()], buffer);
    multiply(workers, &inputs, [product], [out], put);
}

/// Multiplies the same inputs by several matrices, with one barrier.
pub(super) fn multiply<const N: usize>(
    workers: &mut Workers,
    inputs: &Inputs,
    products: [Product; N],
    outs: [&mut [f32]; N],
    put: Put,
) {
    let isa = workers.isa;
    let tokens = outs[0].len() / products[0].matrix.rows();
    let (tile_rows, band) = tiling(workers, products.iter().map(|product| product.matrix.rows()).sum(), tokens);
    let biases = products.map(|product| product.bias.map(host::read));
    let biases = biases.each_ref().map(|bias| bias.as_ref().map(|bias| bias.slice::<f32>()));
    let grids = outs.map(|out| Grid::new(out, out.len() / tokens, tile_rows, Bands::Every(band)));
    workers.for_each(grids, |(which, mut tile), scratch| {
        tile.fetch_if_small();
        let matrix = products[which].matrix;
        let rows = tile.columns();
        let mut next = matrix.tile(rows.end, tile_rows);
        if next.bytes.is_empty() && which + 1 < N {
            next = products[which + 1].matrix.tile(0, tile_rows);
        }
        let (workspace, [results, _]) = carve(scratch);
        let own = matrix.tile(rows.start, rows.len());
        matmul::multiply(isa, own, next.bytes, inputs, tokens_of(&tile), workspace, results);
        for (row, results) in results[..tile.rows().len()].iter().enumerate() {
            let out = tile.row(row);
            match put {
                Put::Set => out.copy_from_slice(&results[..rows.len()]),
                Put::Add => add_scaled(isa, results, 1.0, out),
            }
            if let Some(bias) = biases[which] {
                add_scaled(isa, &bias[rows.clone()], 1.0, out);
            }
        }
    });
}

/// `out = silu(gate(inputs)) × up(inputs)`.
pub(super) fn gate(workers: &mut Workers, inputs: &Inputs, weights: GateAndUp, out: &mut [f32]) {
    let isa = workers.isa;
    let width = weights.gate.rows();
    let (tile_rows, band) = tiling(workers, width, out.len() / width);
    workers.for_each(Grid::new(out, width, tile_rows, Bands::Every(band)), |mut tile, scratch| {
        let both = [weights.gate, weights.up].map(Source::Own);
        let gating = Gate { both, biases: None, gating: Gating::Silu };
        gating.fill(isa, both[0], inputs, tokens_of(&tile), &mut tile, scratch);
    });
}

fn tokens_of(tile: &Tile<f32>) -> Tokens<'static> {
    Tokens::Run { first: tile.rows().start, count: tile.rows().len() }
}

/// Where a matrix's tiles come from.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Own(&'a Matrix),
    Streamed(matmul::Matrix<'a>),
}

impl<'a> Source<'a> {
    #[inline]
    pub fn tile(self, first: usize, count: usize) -> matmul::Matrix<'a> {
        match self {
            Self::Own(matrix) => matrix.tile(first, count),
            Self::Streamed(matrix) => matrix.rows(first, count),
        }
    }
}

/// What makes a gated feed-forward's inner activations.
#[derive(Clone, Copy)]
pub(super) struct Gate<'a> {
    /// The gate and up matrices, and their biases.
    pub both: [Source<'a>; 2],
    pub biases: Option<[&'a [f32]; 2]>,
    pub gating: Gating,
}

impl Gate<'_> {
    /// Fills one tile. `following` is read after the last.
    pub fn fill(
        self,
        isa: Isa,
        following: Source,
        inputs: &Inputs,
        tokens: Tokens,
        tile: &mut Tile<f32>,
        scratch: &mut [f32],
    ) {
        tile.fetch_if_small();
        let rows = tile.columns();
        let [gate, up] = self.both.map(|matrix| matrix.tile(rows.start, rows.len()));
        let rest = self.both[0].tile(rows.end, rows.len());
        let next = if rest.bytes.is_empty() { following.tile(0, rows.len()) } else { rest };
        let (workspace, [gates, ups]) = carve(scratch);
        matmul::multiply(isa, gate, up.bytes, inputs, tokens, workspace, gates);
        matmul::multiply(isa, up, next.bytes, inputs, tokens, workspace, ups);
        for (row, (gates, ups)) in gates.iter_mut().zip(ups).take(tile.rows().len()).enumerate() {
            if let Some([of_gate, of_up]) = self.biases {
                add_scaled(isa, &of_gate[rows.clone()], 1.0, gates);
                add_scaled(isa, &of_up[rows.clone()], 1.0, ups);
            }
            match self.gating {
                Gating::Silu => gated(isa, gates, ups, tile.row(row)),
                Gating::Clamped { slope, limit } => gated_within(isa, slope, limit, gates, ups, tile.row(row)),
            }
        }
    }
}
