//! The operations with a recurrent state: a convolution and an average over tokens, and the gated delta rule.

use candle_core::{D, Result, Tensor};
use candle_nn::ops::sigmoid;
use tare_models::{Convolution, DeltaRule};

use crate::backend::Feed;
use crate::model::Model;

pub(super) fn convolve(model: &Model, x: &Tensor, convolution: Convolution, feeds: &mut [Feed]) -> Result<Tensor> {
    let taps = model.vector(convolution.weight);
    with_past(x, convolution.state, feeds, |inputs, count| {
        let term = |tap: usize| inputs.narrow(0, tap * convolution.dilation, count)?.broadcast_mul(&taps.get(tap)?);
        (1..taps.dim(0)?).try_fold(term(0)?, |sum, tap| sum + term(tap)?)
    })
}

pub(super) fn average(x: &Tensor, state: usize, feeds: &mut [Feed]) -> Result<Tensor> {
    with_past(x, state, feeds, |inputs, count| {
        let tokens = inputs.dim(0)? - count + 1;
        (1..tokens).try_fold(inputs.narrow(0, 0, count)?, |sum, first| sum + inputs.narrow(0, first, count)?)?
            / tokens as f64
    })
}

/// `work` is given a feed's rows after those that its state holds, and the count of its own.
fn with_past(
    x: &Tensor,
    state: usize,
    feeds: &mut [Feed],
    work: impl Fn(&Tensor, usize) -> Result<Tensor>,
) -> Result<Tensor> {
    let mut results = Vec::new();
    let mut row = 0;
    for feed in feeds {
        let count = feed.tokens.len();
        let past = &feed.sequence.recurrent_mut(state).past;
        let inputs = Tensor::cat(&[past, &x.narrow(0, row, count)?], 0)?;
        results.push(work(&inputs, count)?);
        past.slice_set(&inputs.narrow(0, count, past.dim(0)?)?.contiguous()?, 0, 0)?;
        row += count;
    }
    Tensor::cat(&results, 0)
}

/// A token at a time, for all heads at once.
pub(super) fn rule(model: &Model, rule: &DeltaRule, inputs: [&Tensor; 3], feeds: &mut [Feed]) -> Result<Tensor> {
    let [mixed, strengths, steps] = inputs;
    let heads = rule.heads;
    let rows = mixed.dim(0)?;
    let key_heads = Tensor::from_iter((0..heads.values).map(|head| heads.key_head_of(head) as u32), mixed.device())?;
    // Queries or keys, scaled to a length of one, for each value head.
    let of_unit_length = |first: usize| {
        let x = mixed.narrow(1, first, heads.key_width())?.reshape((rows, heads.keys, 1, heads.key_dim))?;
        x.broadcast_div(&(x.sqr()?.sum_keepdim(D::Minus1)? + 1e-6)?.sqrt()?)?.index_select(&key_heads, 1)
    };
    // These five are each `(rows, value heads, 1, width)`.
    let queries = (of_unit_length(0)? / (heads.key_dim as f64).sqrt())?;
    let keys = of_unit_length(heads.key_width())?;
    let by_head = |x: Tensor| x.reshape((rows, heads.values, 1, ()));
    let values = by_head(mixed.narrow(1, 2 * heads.key_width(), heads.value_width())?)?;
    let strengths = by_head(sigmoid(strengths)?)?;
    let steps = softplus(&steps.broadcast_add(model.vector(rule.step_bias))?)?;
    let fades = by_head(steps.broadcast_mul(model.vector(rule.decay))?.exp()?)?;

    let mut results = Vec::new();
    for feed in feeds {
        let kept = &feed.sequence.recurrent_mut(rule.state).matrices;
        let mut state = kept.clone();
        for row in results.len()..results.len() + feed.tokens.len() {
            let key = keys.get(row)?;
            state = state.broadcast_mul(&fades.get(row)?)?;
            let change = (values.get(row)? - key.matmul(&state)?)?.broadcast_mul(&strengths.get(row)?)?;
            state = (state + key.t()?.broadcast_mul(&change)?)?;
            results.push(queries.get(row)?.matmul(&state)?.flatten_all()?);
        }
        kept.slice_set(&state, 0, 0)?;
    }
    Tensor::stack(&results, 0)
}

/// ln(1 + eˣ), in a form that cannot overflow.
fn softplus(x: &Tensor) -> Result<Tensor> {
    x.relu()? + (x.abs()?.neg()?.exp()? + 1.0)?.log()?
}
