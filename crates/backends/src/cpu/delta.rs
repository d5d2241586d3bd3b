//! The convolutions, averages and delta rule of a pass, one feed after another, shared out among threads.

use tare_cpu::delta::{self, CONVOLVED_CHANNELS, Head, Taps, Token};
use tare_cpu::parts::{Bands, Grid};
use tare_cpu::thread_pool::Workers;
use tare_models::{Activation, Convolution, DeltaRule};
use tare_state::host;

use super::buffers::take;
use super::products::Normer;
use crate::backend::{Feed, Keep};
use crate::model::Model;

/// In place. With `silu`, the result is activated. A verification leaves the state as it is, as it does in [`rule`].
pub(super) fn convolve(
    workers: &mut Workers,
    model: &Model,
    convolution: Convolution,
    silu: bool,
    feeds: &mut [Feed],
    keep: Keep,
    mut rows: &mut [f32],
) {
    let isa = workers.isa;
    let weights = model.vector(convolution.weight);
    let width = weights.dims()[1];
    let weights = host::read(weights);
    let taps = Taps { weights: weights.slice(), dilation: convolution.dilation };
    for feed in feeds {
        let own = take(&mut rows, feed.tokens.len() * width);
        let mut past = host::write(&feed.sequence.recurrent_mut(convolution.state).past);
        let by_channels = |rows| Grid::new(rows, width, CONVOLVED_CHANNELS, Bands::Every(usize::MAX));
        workers.for_each((by_channels(own), by_channels(past.slice())), |(mut tokens, mut past), scratch| {
            delta::convolve(isa, taps, silu, &mut tokens, &mut past, keep != Keep::Verify, scratch);
        });
    }
}

/// Sets each row of `out` to the mean of its own in `rows` and the few before that. They are narrow, so one thread does it.
pub(super) fn average(state: usize, feeds: &mut [Feed], keep: Keep, mut rows: &mut [f32], mut out: &mut [f32]) {
    for feed in feeds {
        let past = &feed.sequence.recurrent_mut(state).past;
        let [past_tokens, width] = [past.dims()[0], past.dims()[1]];
        let mut past = host::write(past);
        let past: &mut [f32] = past.slice();
        let own = &*take(&mut rows, feed.tokens.len() * width);
        for (token, mean) in take(&mut out, own.len()).chunks_exact_mut(width).enumerate() {
            mean.fill(0.0);
            for row in past.chunks_exact(width).chain(own.chunks_exact(width)).skip(token).take(past_tokens + 1) {
                mean.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
            }
            mean.iter_mut().for_each(|sum| *sum /= (past_tokens + 1) as f32);
        }
        if keep != Keep::Verify {
            let newest = &own[own.len().saturating_sub(past.len())..];
            let kept = past.len() - newest.len();
            past.copy_within(newest.len().., 0);
            past[kept..].copy_from_slice(newest);
        }
    }
}

/// The rows of a [`DeltaRule`]'s inputs.
pub(super) struct Inputs<'a> {
    pub mixed: &'a [f32],
    pub strengths: &'a [f32],
    pub steps: &'a [f32],
    pub keep: Keep,
}

/// Sets `out` to the rule's results. With a norm, `out` holds gates, and becomes `norm(result) × activation(gate)`.
pub(super) fn rule(
    workers: &mut Workers,
    model: &Model,
    rule: &DeltaRule,
    norm: Option<(Normer, Activation)>,
    feeds: &mut [Feed],
    inputs: Inputs,
    mut out: &mut [f32],
) {
    let isa = workers.isa;
    let heads = rule.heads;
    let locks = [rule.step_bias, rule.decay].map(|weight| host::read(model.vector(weight)));
    let [step_biases, decays] = locks.each_ref().map(|lock| lock.slice::<f32>());
    let silu = matches!(norm, Some((_, Activation::Silu)));
    let norm = norm.map(|(norm, _)| (host::read(norm.weight), norm.eps));
    let norm = norm.as_ref().map(|(weight, eps)| (weight.slice(), *eps));
    let token = |row: usize, head: usize| {
        let mixed = &inputs.mixed[row * heads.mixed_width()..];
        let query = heads.key_head_of(head) * heads.key_dim;
        Token {
            query: &mixed[query..][..heads.key_dim],
            key: &mixed[heads.key_width() + query..][..heads.key_dim],
            value: &mixed[2 * heads.key_width() + head * heads.value_dim..][..heads.value_dim],
            strength: inputs.strengths[row * heads.values + head],
            step: inputs.steps[row * heads.values + head],
        }
    };
    let mut first_row = 0;
    for feed in feeds {
        let count = feed.tokens.len();
        let own = take(&mut out, count * heads.value_width());
        let results = Grid::new(own, heads.value_width(), heads.value_dim, Bands::Every(count));
        let mut matrices = host::write(&feed.sequence.recurrent_mut(rule.state).matrices);
        workers.for_each(
            (results, Grid::shares(matrices.slice(), heads.values)),
            |(mut results, mut matrix), scratch| {
                let index = results.column;
                let emit = |row: usize, result: &mut [f32]| match norm {
                    Some((weights, eps)) => delta::gate_normed(isa, result, weights, eps, silu, results.row(row)),
                    None => results.row(row).copy_from_slice(result),
                };
                let (copy, scratch) = scratch.split_at_mut(heads.key_dim * heads.value_dim);
                let mut state = matrix.row(0);
                if inputs.keep == Keep::Verify {
                    copy.copy_from_slice(state);
                    state = copy;
                }
                let mut head =
                    Head { state, key_dim: heads.key_dim, step_bias: step_biases[index], decay: decays[index] };
                head.advance(isa, count, |row| token(first_row + row, index), scratch, emit);
            },
        );
        first_row += count;
    }
}
