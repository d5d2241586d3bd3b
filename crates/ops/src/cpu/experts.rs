//! Routed experts. Tokens are sorted by expert, so each expert's weights are read once a step.

use super::products::{Put, gate_tile, multiply, prepare, tiling};
use super::{Buffers, take};
use crate::{Norm, Routed};
use bytemuck::{Pod, Zeroable, cast_slice_mut};
use std::ops::Range;
use tare_cpu::elementwise::add_scaled;
use tare_cpu::matmul::{self, TILE_TOKENS, Tokens, carve};
use tare_cpu::parts::{Bands, Grid};
use tare_cpu::team::{TOKENS_A_PART, Workers};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Choice {
    expert: u32,
    weight: f32,
}

/// Picks the highest scores, the lower expert on a tie, and weighs them by a softmax. Spoils `scores`.
fn choose(scores: &mut [f32], normalize: bool, choices: &mut [Choice]) {
    let top = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let mut total = if normalize { 0.0 } else { scores.iter().map(|score| (score - top).exp()).sum() };
    for choice in &mut *choices {
        let (mut best, mut highest) = (0, f32::NEG_INFINITY);
        for (expert, &score) in scores.iter().enumerate() {
            if score > highest {
                (best, highest) = (expert, score);
            }
        }
        *choice = Choice { expert: best as u32, weight: (scores[best] - top).exp() };
        scores[best] = f32::NEG_INFINITY;
        total += if normalize { choice.weight } else { 0.0 };
    }
    for choice in choices {
        choice.weight /= total;
    }
}

/// Every choice, in order of expert and then of token, cut into bands that each belong to one expert.
struct Sorted<'a> {
    tokens: &'a [u32],
    weights: &'a [f32],
    edges: &'a [u32],
    experts: &'a [u32],
}

impl<'a> Sorted<'a> {
    fn new(choices: &[Choice], routed: &Routed, mut words: &'a mut [u32]) -> Self {
        let most_bands = routed.experts.len() + choices.len() / TILE_TOKENS + 1;
        let [tokens, weights, edges, experts, cursors] =
            [choices.len(), choices.len(), most_bands, most_bands, routed.experts.len()]
                .map(|count| take(&mut words, count));
        let weights: &mut [f32] = cast_slice_mut(weights);
        cursors.fill(0);
        for choice in choices {
            cursors[choice.expert as usize] += 1;
        }
        let (mut start, mut bands) = (0, 0);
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
            (tokens[*cursor as usize], weights[*cursor as usize]) = ((index / routed.active) as u32, choice.weight);
            *cursor += 1;
        }
        Self { tokens, weights, edges: &edges[..=bands], experts: &experts[..bands] }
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

pub(super) fn add(workers: &mut Workers, norm: &Norm, routed: &Routed, buffers: Buffers, mut routing: &mut [f32]) {
    let Buffers { stream, inner, inputs } = buffers;
    let (isa, hidden, width) = (workers.isa, routed.router.columns(), routed.experts[0].gate.rows());
    let (rows, experts) = (stream.len() / hidden, &routed.experts);

    let kinds = experts.iter().flat_map(|expert| [expert.gate.kind(), expert.up.kind()]);
    let normed = prepare(workers, stream, hidden, Some(norm), kinds.chain([routed.router.kind()]), inputs);
    let scores = take(&mut routing, rows * experts.len());
    multiply(workers, &normed, [(&routed.router).into()], [scores], Put::Set);
    let choices = cast_slice_mut(take(&mut routing, 2 * rows * routed.active));
    let parts = (Grid::rows(scores, experts.len(), TOKENS_A_PART), Grid::rows(choices, routed.active, TOKENS_A_PART));
    workers.for_each(parts, |(mut scores, mut choices), _| {
        for row in 0..scores.rows().len() {
            choose(scores.row(row), routed.normalize, choices.row(row));
        }
    });
    let sorted = Sorted::new(choices, routed, cast_slice_mut(routing));

    let inner = &mut inner[..choices.len() * width];
    let (tile_rows, _) = tiling(workers, width * routed.active, rows);
    workers.for_each(Grid::new(inner, width, tile_rows, Bands::Between(sorted.edges)), |mut tile, scratch| {
        let [expert, following] = [0, 1].map(|later| &experts[sorted.expert(tile.band + later)]);
        gate_tile(isa, expert, following, &normed, Tokens::Listed(&sorted.tokens[tile.rows()]), &mut tile, scratch);
    });

    // A part owns some channels of the stream and goes through the experts in order, so no result is stored
    // apart and a token's sum does not depend on the threads or on the other tokens.
    let inputs = prepare(workers, inner, width, None, experts.iter().map(|expert| expert.down.kind()), inputs);
    let (tile_rows, _) = tiling(workers, hidden, rows);
    let band = rows.div_ceil(workers.team.members().div_ceil(hidden.div_ceil(tile_rows)));
    workers.for_each(Grid::new(stream, hidden, tile_rows, Bands::Every(band)), |mut tile, scratch| {
        let (channels, tokens) = (tile.columns(), tile.rows());
        let (panel, [results, _]) = carve(scratch);
        let down = |band: usize| {
            let first = channels.start + band / sorted.experts.len() * tile_rows;
            experts[sorted.expert(band)].down.matrix().rows(first, channels.len())
        };
        for band in 0..sorted.experts.len() {
            let choices = sorted.among(band, tokens.clone());
            if !choices.is_empty() {
                let run = Tokens::Run { first: choices.start, count: choices.len() };
                matmul::multiply(isa, down(band), down(band + 1).bytes, &inputs, run, panel, results);
            }
            for (choice, results) in choices.zip(&*results) {
                let row = sorted.tokens[choice] as usize - tokens.start;
                add_scaled(isa, results, sorted.weights[choice], tile.row(row));
            }
        }
    });
}
