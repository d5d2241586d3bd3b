//! Routed experts. Tokens are sorted by expert, so each expert's weights are read once a pass.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use candle_core::Tensor;
use tare_cpu::elementwise::{add_scaled, sigmoid};
use tare_cpu::input::Inputs;
use tare_cpu::matmul::{self, TILE_TOKENS, Tokens, carve};
use tare_cpu::parts::{Bands, Grid};
use tare_cpu::thread_pool::Workers;
use tare_formats::Stored;
use tare_models::{Experts, Linear, Router};
use tare_plan::steps::Shared;
use tare_quant::BlockType;
use tare_state::host;

use super::buffers::take;
use super::products::{Gate, GateAndUp, Product, Put, Source, gate, multiply, prepare, tiling};
use super::rowwise;
use super::slots::Slots;
use crate::matrix::Matrix;
use crate::model::Model;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Choice {
    /// A whole number, as in every back end's row of choices.
    expert: f32,
    weight: f32,
}

/// Picks the highest scores, the lower expert on a tie, and weighs them by a softmax. Spoils `scores`.
fn choose(scores: &mut [f32], normalize: bool, choices: &mut [Choice]) {
    let top = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let mut total = if normalize { 0.0 } else { scores.iter().map(|score| (score - top).exp()).sum() };
    for choice in &mut *choices {
        let mut best = 0;
        let mut highest = f32::NEG_INFINITY;
        for (expert, &score) in scores.iter().enumerate() {
            if score > highest {
                (best, highest) = (expert, score);
            }
        }
        *choice = Choice { expert: best as f32, weight: (scores[best] - top).exp() };
        scores[best] = f32::NEG_INFINITY;
        total += if normalize { choice.weight } else { 0.0 };
    }
    for choice in choices {
        choice.weight /= total;
    }
}

/// Every choice, in order of expert and then of token, cut into bands that each belong to one expert.
pub(super) struct Sorted<'a> {
    tokens: &'a [u32],
    weights: &'a [f32],
    edges: &'a [u32],
    experts: &'a [u32],
    /// A token's choices.
    active: usize,
}

impl<'a> Sorted<'a> {
    pub fn new(choices: &[Choice], count: usize, active: usize, words: &'a mut [f32]) -> Self {
        let mut words: &mut [u32] = cast_slice_mut(words);
        let most_bands = count + choices.len() / TILE_TOKENS + 1;
        let [tokens, weights, edges, experts, cursors] =
            [choices.len(), choices.len(), most_bands, most_bands, count].map(|length| take(&mut words, length));
        let weights: &mut [f32] = cast_slice_mut(weights);
        cursors.fill(0);
        for choice in choices {
            cursors[choice.expert as usize] += 1;
        }
        let mut start = 0;
        let mut bands = 0;
        for (expert, cursor) in cursors.iter_mut().enumerate() {
            let end = start + std::mem::replace(cursor, start);
            for edge in (start..end).step_by(TILE_TOKENS) {
                (edges[bands], experts[bands]) = (edge, expert as u32);
                bands += 1;
            }
            start = end;
        }
        edges[bands] = start;
        for (index, choice) in choices.iter().enumerate() {
            let cursor = &mut cursors[choice.expert as usize];
            (tokens[*cursor as usize], weights[*cursor as usize]) = ((index / active) as u32, choice.weight);
            *cursor += 1;
        }
        Self { tokens, weights, edges: &edges[..=bands], experts: &experts[..bands], active }
    }

    /// Each expert that has any choices, with its bands.
    pub fn by_expert(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.experts.chunk_by(u32::eq).scan(0, |end, own| {
            *end += own.len();
            Some((own[0] as usize, *end - own.len()..*end))
        })
    }

    /// Only some bands. Their choices keep their numbers.
    pub fn part(&self, bands: Range<usize>) -> Self {
        Self { edges: &self.edges[bands.start..=bands.end], experts: &self.experts[bands], ..*self }
    }

    fn choices(&self) -> Range<usize> {
        self.edges[0] as usize..self.edges[self.experts.len()] as usize
    }

    /// The expert of a band; past the last band, that of the first.
    fn expert(&self, band: usize) -> usize {
        self.experts[band % self.experts.len()] as usize
    }

    /// The choices in a band that come from these tokens.
    fn among(&self, band: usize, tokens: Range<usize>) -> Range<usize> {
        let start = self.edges[band] as usize;
        let all = &self.tokens[start..self.edges[band + 1] as usize];
        let before = |edge: usize| start + all.partition_point(|&token| (token as usize) < edge);
        before(tokens.start)..before(tokens.end)
    }
}

/// Scores the experts for each token, in `scores`, and fills in its choices.
pub(super) fn route(
    workers: &mut Workers,
    inputs: &Inputs,
    model: &Model,
    router: Router,
    scores: &mut [f32],
    choices: &mut [Choice],
) {
    let product = Product::of(model, Linear { weight: router.weight, bias: router.bias });
    let experts = product.matrix.rows();
    let scores = &mut scores[..choices.len() / router.active * experts];
    multiply(workers, inputs, [product], [scores], Put::Set);
    let parts = (workers.by_tokens(scores, experts), workers.by_tokens(choices, router.active));
    workers.for_each(parts, |(mut scores, mut choices), _| {
        for row in 0..scores.rows().len() {
            choose(scores.row(row), router.normalize, choices.row(row));
        }
    });
}

/// A layer's experts: a matrix of each stack for each.
#[derive(Clone, Copy)]
pub(super) struct Stacks<'a> {
    pub ids: Experts,
    /// The gate, up and down matrices.
    stacks: [&'a [Matrix]; 3],
    /// The types that each of those has.
    kinds: [&'a [BlockType]; 3],
    /// Each is `(experts, rows)`.
    biases: Option<[&'a Tensor; 3]>,
    /// Where their bytes are, if not in the map.
    slots: Option<&'a Slots>,
}

const GATE: usize = 0;
const UP: usize = 1;
const DOWN: usize = 2;

impl<'a> Stacks<'a> {
    pub fn of(model: &'a Model, ids: Experts) -> Self {
        let biases = ids.biases.map(|biases| biases.map(|id| model.vector(id)));
        let all = [ids.gate, ids.up, ids.down];
        Self { ids, stacks: all.map(|id| model.stack(id)), kinds: all.map(|id| model.kinds(id)), biases, slots: None }
    }

    pub fn within(self, slots: &'a Slots) -> Self {
        Self { slots: Some(slots), ..self }
    }

    pub fn count(self) -> usize {
        self.stacks[GATE].len()
    }

    pub fn stored(self, expert: usize, matrix: usize) -> &'a Stored {
        self.stacks[matrix][expert].stored()
    }

    #[inline]
    fn weights(self, expert: usize, matrix: usize) -> Source<'a> {
        let own = &self.stacks[matrix][expert];
        match self.slots {
            Some(slots) => Source::Streamed(own.within(slots.room(expert, matrix), slots.is_packed(expert))),
            None => Source::Own(own),
        }
    }

    /// The types of the matrices that multiply the input.
    pub fn first_kinds(self) -> impl Iterator<Item = BlockType> {
        self.kinds[GATE].iter().chain(self.kinds[UP]).copied()
    }

    /// Fills each choice's row of `inner` with its expert's inner activations.
    pub fn gate(self, workers: &mut Workers, inputs: &Inputs, sorted: &Sorted, inner: &mut [f32]) {
        let isa = workers.isa;
        let width = self.stacks[GATE][0].rows();
        let (tile_rows, _) = tiling(workers, width * sorted.active, sorted.tokens.len() / sorted.active);
        let biases = self.biases.map(|biases| [GATE, UP].map(|matrix| host::read(biases[matrix])));
        workers.for_each(Grid::new(inner, width, tile_rows, Bands::Between(sorted.edges)), |mut tile, scratch| {
            let tokens = Tokens::Listed(&sorted.tokens[tile.rows()]);
            let expert = sorted.expert(tile.band);
            let both = [GATE, UP].map(|matrix| self.weights(expert, matrix));
            let biases = biases.as_ref().map(|both| both.each_ref().map(|all| &all.slice()[expert * width..]));
            let following = self.weights(sorted.expert(tile.band + 1), GATE);
            Gate { both, biases, gating: self.ids.gating }.fill(isa, following, inputs, tokens, &mut tile, scratch);
        });
    }

    /// Adds each choice's weighted `down(inner)` to its token's row of `out`.
    ///
    /// A part owns some channels of `out` and goes through the experts in order, so no result is stored apart, and a
    /// token's sum does not depend on the threads or on the other tokens.
    pub fn add_down(self, workers: &mut Workers, sorted: &Sorted, inner: &[f32], buffer: &mut [f32], out: &mut [f32]) {
        let isa = workers.isa;
        let downs = self.stacks[DOWN];
        let width = downs[0].rows();
        let columns = downs[0].columns();
        let rows = out.len() / width;
        let own = sorted.choices();
        let inner = &inner[own.start * columns..own.end * columns];
        let inputs = prepare(workers, inner, columns, None, self.kinds[DOWN].iter().copied(), buffer);
        let (tile_rows, _) = tiling(workers, width, rows);
        let band = rows.div_ceil(workers.thread_pool.members().div_ceil(width.div_ceil(tile_rows)));
        let biases = self.biases.map(|biases| host::read(biases[DOWN]));
        workers.for_each(Grid::new(out, width, tile_rows, Bands::Every(band)), |mut tile, scratch| {
            tile.fetch_if_small();
            let channels = tile.columns();
            let tokens = tile.rows();
            let (workspace, [results, _]) = carve(scratch);
            let down = |band: usize| {
                let first = channels.start + band / sorted.experts.len() * tile_rows;
                self.weights(sorted.expert(band), DOWN).tile(first, channels.len())
            };
            for band in 0..sorted.experts.len() {
                let choices = sorted.among(band, tokens.clone());
                if !choices.is_empty() {
                    let run = Tokens::Run { first: choices.start - own.start, count: choices.len() };
                    matmul::multiply(isa, down(band), down(band + 1).bytes, &inputs, run, workspace, results);
                }
                for (choice, results) in choices.zip(&mut *results) {
                    if let Some(biases) = &biases {
                        add_scaled(isa, &biases.slice()[sorted.expert(band) * width..][channels.clone()], 1.0, results);
                    }
                    let row = sorted.tokens[choice] as usize - tokens.start;
                    add_scaled(isa, results, sorted.weights[choice], tile.row(row));
                }
            }
        });
    }
}

/// The expert that every token takes, with its part of the inner activations.
pub(super) struct SharedExpert<'a> {
    first: GateAndUp<'a>,
    down: &'a Matrix,
    scale: &'a Matrix,
    inner: &'a mut [f32],
    scales: &'a mut [f32],
}

impl<'a> SharedExpert<'a> {
    /// Cuts what `tokens` need off the front of `inner`.
    pub fn new(model: &'a Model, Shared { weights, scale }: Shared, tokens: usize, inner: &mut &'a mut [f32]) -> Self {
        let first = GateAndUp { gate: model.matrix(weights.gate), up: model.matrix(weights.up) };
        Self {
            first,
            down: model.matrix(weights.down),
            scale: model.matrix(scale),
            inner: take(inner, tokens * first.gate.rows()),
            scales: take(inner, tokens),
        }
    }

    /// The types of the matrices that multiply the input.
    pub fn first_kinds(&self) -> [BlockType; 3] {
        [self.first.gate, self.first.up, self.scale].map(Matrix::kind)
    }

    /// Returns the inner activations, already scaled, and the matrix that they are to go through.
    pub fn gate(self, workers: &mut Workers, inputs: &Inputs) -> (&'a [f32], &'a Matrix) {
        gate(workers, inputs, self.first, self.inner);
        multiply(workers, inputs, [self.scale.into()], [self.scales], Put::Set);
        // One at a time, so that a token's bits do not depend on its place in a vector.
        self.scales.chunks_mut(1).for_each(|scale| sigmoid(workers.isa, scale));
        rowwise::scale(workers, self.scales, self.inner);
        (self.inner, self.down)
    }
}
