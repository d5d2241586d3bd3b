//! The light work that takes each token's row by itself.

use std::f32::consts::FRAC_1_SQRT_2;
use std::sync::OnceLock;

use candle_core::cpu::erf::erf_f32;
use candle_core::{Error, Result};
use tare_cpu::Isa;
use tare_cpu::attention::query_scale;
use tare_cpu::elementwise::{Rotation, add_gated, add_scaled, rms_norm, rotate, sigmoid, silu, tanh_gelu};
use tare_cpu::thread_pool::Workers;
use tare_formats::Table;
use tare_models::image_ids::is_image;
use tare_models::{Activation, Channels, Hashing};
use tare_state::host;

use super::buffers::take;
use super::products::Normer;
use crate::backend::Feed;
use crate::matrix::Matrix;
use crate::rotary::Rotary;

/// Calls `work` with each row's index, the row, and a thread's scratch.
pub(super) fn each(
    workers: &mut Workers,
    rows: &mut [f32],
    width: usize,
    work: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
) {
    workers.for_each(workers.by_tokens(rows, width), |mut tile, scratch| {
        for (row, token) in tile.rows().enumerate() {
            work(token, tile.row(row), scratch);
        }
    });
}

pub(super) fn embed(workers: &mut Workers, table: &Matrix, feeds: &[Feed], mut out: &mut [f32]) {
    let width = table.columns();
    for &Feed { tokens, .. } in feeds {
        let own = take(&mut out, tokens.len() * width);
        each(workers, own, width, |index, row, _| table.embed(tokens[index], row));
    }
}

/// As [`embed`], from the table's file.
pub(super) fn embed_from_disk(workers: &mut Workers, table: &Matrix, feeds: &[Feed], out: &mut [f32]) -> Result<()> {
    let buffer = bytemuck::cast_slice_mut(workers.scratch);
    let rows = feeds.iter().flat_map(|feed| feed.tokens).zip(out.chunks_exact_mut(table.columns()));
    for (&token, row) in rows {
        if is_image(token) {
            table.embed(token, row);
        } else {
            table.stored().read_row(token as usize, buffer, row).map_err(|error| Error::Msg(error.to_string()))?;
        }
    }
    Ok(())
}

/// Each row is a read from disk, so the threads share out even one token's.
pub(super) fn lookup(
    workers: &mut Workers,
    table: &Table,
    hashing: &Hashing,
    feeds: &[Feed],
    mut out: &mut [f32],
) -> Result<()> {
    let heads = hashing.heads.len();
    let mut failure = OnceLock::new();
    for Feed { sequence, tokens } in feeds {
        let held = sequence.tokens();
        let own = take(&mut out, tokens.len() * heads * table.columns());
        each(workers, own, table.columns(), |index, row, scratch| {
            let number = hashing.row(index % heads, held, &tokens[..=index / heads]);
            if let Err(error) = table.read_row(number, bytemuck::cast_slice_mut(scratch), row) {
                failure.get_or_init(|| error);
            }
        });
    }
    failure.take().map_or(Ok(()), |error| Err(Error::msg(error)))
}

pub(super) fn angles(workers: &mut Workers, rotary: &Rotary, feeds: &[Feed], mut out: &mut [f32]) {
    let width = rotary.turned();
    for feed in feeds {
        let own = take(&mut out, feed.tokens.len() * width);
        workers.for_each(workers.by_tokens(own, width), |mut tile, _| {
            let positions = rotary.positions(feed, tile.rows().start).take(tile.rows().len());
            positions.enumerate().for_each(|(row, position)| rotary.angles(position, tile.row(row)));
        });
    }
}

/// Calls `work` with each row of `input` and of `out`, whose rows are `width` long.
pub(super) fn map(
    workers: &mut Workers,
    input: &[f32],
    out: &mut [f32],
    width: usize,
    work: impl Fn(&[f32], &mut [f32]) + Sync,
) {
    let input_width = input.len() / (out.len() / width);
    each(workers, out, width, |token, row, _| work(&input[token * input_width..][..input_width], row));
}

pub(super) fn normalize(workers: &mut Workers, input: &[f32], out: &mut [f32], width: usize, norm: Normer, run: usize) {
    let isa = workers.isa;
    let weight = host::read(norm.weight);
    let weight: &[f32] = weight.slice();
    map(workers, input, out, width, |input, row| {
        for ((values, out), weight) in input.chunks(run).zip(row.chunks_mut(run)).zip(weight.chunks(run).cycle()) {
            rms_norm(isa, values, weight, norm.eps, out);
        }
    });
}

pub(super) fn activate(isa: Isa, activation: Activation, row: &mut [f32]) {
    let signed_root = |value: f32| if value == 0.0 { 0.0 } else { value.abs().max(1e-6).sqrt() * value.signum() };
    match activation {
        Activation::Silu => silu(isa, row),
        Activation::Sigmoid => sigmoid(isa, row),
        Activation::TanhGelu => tanh_gelu(isa, row),
        Activation::ErfGelu => row.iter_mut().for_each(|value| *value *= 0.5 + 0.5 * erf_f32(*value * FRAC_1_SQRT_2)),
        Activation::Times(factor) => row.iter_mut().for_each(|value| *value *= factor),
        Activation::SignedRoot => row.iter_mut().for_each(|value| *value = signed_root(*value)),
    }
}

/// `out = factor × fold(sigmoid(gates) × streams)`.
pub(super) fn blend(workers: &mut Workers, gates: &[f32], streams: &[f32], factor: f32, out: &mut [f32], width: usize) {
    let isa = workers.isa;
    let all = streams.len() / (out.len() / width);
    each(workers, out, width, |token, row, _| {
        row.fill(0.0);
        for first in (token * all..(token + 1) * all).step_by(width) {
            add_gated(isa, &gates[first..], &streams[first..], factor, row);
        }
    });
}

/// `streams += repeat(change) × shares`, where a row of `change` is `width` long.
pub(super) fn spread(workers: &mut Workers, change: &[f32], shares: &[f32], streams: &mut [f32], width: usize) {
    let isa = workers.isa;
    let count = streams.len() / change.len();
    each(workers, streams, width, |index, stream, _| {
        add_scaled(isa, &change[index / count * width..][..width], shares[index], stream);
    });
}

/// `input` and `out` have as many rows, and those of `out` are `width` long.
pub(super) fn select(workers: &mut Workers, input: &[f32], channels: Channels, out: &mut [f32], width: usize) {
    let Channels { period, first, count } = channels;
    map(workers, input, out, width, |input, row| {
        let runs = input.chunks_exact(period);
        row.chunks_exact_mut(count).zip(runs).for_each(|(out, run)| out.copy_from_slice(&run[first..first + count]));
    });
}

pub(super) fn join(workers: &mut Workers, left: &[f32], right: &[f32], out: &mut [f32], width: usize) {
    let left_width = left.len() / (out.len() / width);
    each(workers, out, width, |token, row, _| {
        let (front, back) = row.split_at_mut(left_width);
        front.copy_from_slice(&left[token * left_width..][..left_width]);
        back.copy_from_slice(&right[token * back.len()..][..back.len()]);
    });
}

/// Multiplies each of as many equal runs as there are factors by its own.
pub(super) fn scale(workers: &mut Workers, factors: &[f32], rows: &mut [f32]) {
    let width = rows.len() / factors.len();
    each(workers, rows, width, |token, row, _| row.iter_mut().for_each(|value| *value *= factors[token]));
}

/// A rotary with its angles for each row of the pass.
#[derive(Clone, Copy)]
pub(super) struct Turning<'a> {
    pub rotary: &'a Rotary,
    pub angles: &'a [f32],
}

impl<'a> Turning<'a> {
    fn rows(self) -> usize {
        self.angles.len() / self.rotary.turned()
    }

    fn of_row(self, row: usize) -> Rotation<'a> {
        let Rotary { head_dim, interleaved, .. } = *self.rotary;
        let angles = &self.angles[row * self.rotary.turned()..][..self.rotary.turned()];
        Rotation { norm: None, head_dim, angles, interleaved, scale: 1.0 }
    }

    pub fn plainly(self, workers: &mut Workers, heads: &mut [f32]) {
        let isa = workers.isa;
        each(workers, heads, heads.len() / self.rows(), |index, row, _| rotate(isa, row, self.of_row(index)));
    }

    /// Norms and turns both at one barrier, and scales the queries as the attention kernels want them.
    pub fn queries_and_keys(
        self,
        workers: &mut Workers,
        queries: &mut [f32],
        keys: &mut [f32],
        norms: Option<[Normer; 2]>,
    ) {
        let isa = workers.isa;
        let eps = norms.map_or(0.0, |[of_queries, _]| of_queries.eps);
        let locks = norms.map(|norms| norms.map(|norm| host::read(norm.weight)));
        let weights: Option<[&[f32]; 2]> = locks.as_ref().map(|locks| locks.each_ref().map(|lock| lock.slice()));
        let scales = [query_scale(self.rotary.head_dim), 1.0];
        let parts = [queries, keys].map(|heads| workers.by_tokens(heads, heads.len() / self.rows()));
        workers.alone_if_few(self.rows(), parts, |(side, mut tile), _| {
            let norm = weights.map(|weights| (weights[side], eps));
            for (row, token) in tile.rows().enumerate() {
                rotate(isa, tile.row(row), Rotation { norm, scale: scales[side], ..self.of_row(token) });
            }
        });
    }
}
