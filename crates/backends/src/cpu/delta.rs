//! The convolutions, averages and delta rule of a pass, one feed after another, shared out among threads.

use tare_cpu::delta::{self, CONVOLVED_CHANNELS, Head, Taps, Token, WIDEST_BAND};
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
    /// Each token's queries, keys and values.
    pub mixed: &'a mut [f32],
    pub strengths: &'a [f32],
    pub steps: &'a [f32],
    pub keep: Keep,
}

/// Replaces the values in `inputs.mixed` by the rule's results.
pub(super) fn rule(workers: &mut Workers, model: &Model, rule: &DeltaRule, feeds: &mut [Feed], inputs: Inputs) {
    let Inputs { mut mixed, strengths, steps, keep } = inputs;
    let isa = workers.isa;
    let heads = rule.heads;
    let locks = [rule.step_bias, rule.decay].map(|weight| host::read(model.vector(weight)));
    let [step_biases, decays] = locks.each_ref().map(|lock| lock.slice::<f32>());
    // A head's columns do not depend on each other, so heads are cut until each thread has a part.
    let mut cuts = 1;
    while cuts * heads.values < workers.thread_pool.members() && heads.value_dim.is_multiple_of(2 * cuts * WIDEST_BAND)
    {
        cuts *= 2;
    }
    let mut first_row = 0;
    for feed in feeds {
        let count = feed.tokens.len();
        let own = take(&mut mixed, count * heads.mixed_width());
        let values = Grid::new(own, heads.mixed_width(), heads.value_dim / cuts, Bands::Every(count))
            .within(2 * heads.key_width()..heads.mixed_width());
        let mut matrices = host::write(&feed.sequence.recurrent_mut(rule.state).matrices);
        let parts = (values, Grid::shares(matrices.slice(), cuts * heads.values));
        workers.for_each(parts, |(mut values, mut matrix), scratch| {
            let index = values.column / cuts;
            let query = heads.key_head_of(index) * heads.key_dim;
            let queries_and_keys = values.margin();
            let token = |row: usize| Token {
                query: &queries_and_keys(row)[query..][..heads.key_dim],
                key: &queries_and_keys(row)[heads.key_width() + query..][..heads.key_dim],
                strength: strengths[(first_row + row) * heads.values + index],
                step: steps[(first_row + row) * heads.values + index],
            };
            let mut state = matrix.row(0);
            let (copy, scratch) = scratch.split_at_mut(state.len());
            if keep == Keep::Verify {
                copy.copy_from_slice(state);
                state = copy;
            }
            let mut head = Head { state, key_dim: heads.key_dim, step_bias: step_biases[index], decay: decays[index] };
            head.advance(isa, &mut values, token, scratch);
        });
        first_row += count;
    }
}

/// Turns `gates` into `norm(result) × activation(gate)`, from the results that [`rule`] left in `mixed`.
pub(super) fn gate(
    workers: &mut Workers,
    rule: &DeltaRule,
    norm: Normer,
    activation: Activation,
    mixed: &mut [f32],
    gates: &mut [f32],
) {
    let isa = workers.isa;
    let heads = rule.heads;
    let silu = activation == Activation::Silu;
    let weights = host::read(norm.weight);
    let weights = weights.slice();
    let tokens = gates.len() / heads.value_width();
    let parts = (workers.by_tokens(mixed, heads.mixed_width()), workers.by_tokens(gates, heads.value_width()));
    workers.alone_if_few(tokens, parts, |(mut mixed, mut gates), _| {
        for row in 0..gates.rows().len() {
            let results = mixed.row(row)[2 * heads.key_width()..].chunks_exact_mut(heads.value_dim);
            for (result, gates) in results.zip(gates.row(row).chunks_exact_mut(heads.value_dim)) {
                delta::gate_normed(isa, result, weights, norm.eps, silu, gates);
            }
        }
    });
}

/// Swaps each row of `values` with the values in its row of `mixed`.
pub(super) fn swap_values(rule: &DeltaRule, mixed: &mut [f32], values: &mut [f32]) {
    let heads = rule.heads;
    for (mixed, values) in mixed.chunks_exact_mut(heads.mixed_width()).zip(values.chunks_exact_mut(heads.value_width()))
    {
        mixed[2 * heads.key_width()..].swap_with_slice(values);
    }
}
