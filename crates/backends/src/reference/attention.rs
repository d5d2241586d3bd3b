//! Causal attention, a tile of the cache at a time.

use candle_core::{D, DType, Result, Tensor};
use tare_models::Attention;
use tare_plan::GpuScratch;
use tare_state::Layer;

use crate::backend::Feed;
use crate::model::Model;

/// `(rows, heads × head_dim)` as `(1, heads, rows, head_dim)`.
pub(super) fn by_head(x: &Tensor, head_dim: usize) -> Result<Tensor> {
    x.reshape((1, x.dim(0)?, (), head_dim))?.transpose(1, 2)
}

/// Stores each feed's keys and values, as many at a time as its cache has room for, and attends over the cache.
pub(super) fn attend(
    model: &Model,
    op: &Attention,
    inputs: [&Tensor; 3],
    chosen: Option<&Tensor>,
    feeds: &mut [Feed],
) -> Result<Tensor> {
    let pairs = model.pairs(op);
    let sinks = op.focus.sinks.map(|sinks| model.vector(sinks));
    let chosen = chosen.map(Tensor::to_vec2::<f32>).transpose()?.unwrap_or_default();
    let mut results = Vec::new();
    let mut row = 0;
    for feed in feeds {
        let mut position = feed.sequence.tokens().len();
        let end = position + feed.tokens.len();
        let cache = feed.sequence.layer_mut(op.cache);
        while position < end {
            let count = cache.ready(position, pairs)?.min(end - position);
            let own = |input: &Tensor| by_head(input, op.heads.key_dim)?.narrow(2, row, count)?.contiguous();
            let fresh = [own(inputs[0])?, own(inputs[1])?, own(inputs[2])?];
            cache.put(position, &fresh)?;
            let is_chosen = op.focus.chosen.map(|(_, index)| {
                let chosen = &chosen[row..];
                move |token: usize, key: usize| {
                    let group = key / index.group_tokens;
                    index.sees_all(position + token)
                        || group == (position + token + 1) / index.group_tokens
                        || chosen[token].binary_search_by(|it| it.total_cmp(&(group as f32))).is_ok()
                }
            });
            results.push(over_cache(&fresh[0], cache.last_row_seen(position), cache, sinks, is_chosen)?);
            row += count;
            position += count;
        }
    }
    Tensor::cat(&results, 0)?.contiguous()
}

/// Attention of `(1, heads, rows, head_dim)` queries, of which the first sees the cache up to row
/// `position` and each other one a row more, as far as `is_chosen` holds of a query's number and a row. The result is
/// `(rows, heads × head_dim)`.
fn over_cache(
    queries: &Tensor,
    position: usize,
    cache: &Layer,
    sinks: Option<&Tensor>,
    is_chosen: Option<impl Fn(usize, usize) -> bool>,
) -> Result<Tensor> {
    let ((_, heads, rows, head_dim), device) = (queries.dims4()?, queries.device());
    // The query heads that share a KV head go together, as more rows.
    let queries = (queries / (head_dim as f64).sqrt())?.reshape((cache.keys.heads, (), head_dim))?;
    let column = (cache.keys.heads, queries.dim(1)?, 1);
    let mut top = Tensor::full(f32::MIN, column, device)?;
    let mut total = Tensor::zeros(column, DType::F32, device)?;
    let mut sum = queries.zeros_like()?;
    if let Some(sinks) = sinks {
        top = sinks.unsqueeze(1)?.repeat((1, rows))?.reshape(column)?;
        total = total.ones_like()?;
    }
    for run in cache.runs(position + rows, GpuScratch::TILE_TOKENS) {
        let sees = |row, key| key <= position + row && is_chosen.as_ref().is_none_or(|is_chosen| is_chosen(row, key));
        let hidden = |row: usize| run.clone().map(move |key| if sees(row, key) { 0.0 } else { f32::NEG_INFINITY });
        let is_all_seen = is_chosen.is_none() && run.end <= position + 1;
        let mask: Vec<f32> = if is_all_seen { Vec::new() } else { (0..rows).flat_map(hidden).collect() };
        if !is_all_seen && !mask.contains(&0.0) {
            continue;
        }
        let mut scores = queries.matmul(&cache.keys.held(run.clone())?.squeeze(0)?.t()?)?;
        if mask.contains(&f32::NEG_INFINITY) {
            let mask = Tensor::from_vec(mask, (rows, run.len()), device)?;
            scores = scores.reshape((heads, rows, run.len()))?.broadcast_add(&mask)?.reshape(scores.shape())?;
        }
        let higher = top.maximum(&scores.max_keepdim(D::Minus1)?)?;
        let fade = (top - &higher)?.exp()?;
        let weights = scores.broadcast_sub(&higher)?.exp()?;
        total = ((total * &fade)? + weights.sum_keepdim(D::Minus1)?)?;
        sum = (sum.broadcast_mul(&fade)? + weights.matmul(&cache.values.held(run)?.squeeze(0)?)?)?;
        top = higher;
    }
    sum.broadcast_div(&total)?.reshape((heads, rows, head_dim))?.transpose(0, 1)?.reshape((rows, heads * head_dim))
}
