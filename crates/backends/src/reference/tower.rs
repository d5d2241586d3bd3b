//! The operations that only an image tower has.

use candle_core::{D, Device, Result, Tensor};
use candle_nn::ops::{layer_norm_slow, softmax};
use tare_models::{Norm, Patches, WeightId};

use super::attention::by_head;
use crate::matrix::Matrix;
use crate::model::Model;

/// The queries whose scores are held at once.
const QUERIES: usize = 64;

pub(super) fn stretched(table: &Matrix, patches: Patches) -> Result<Tensor> {
    let width = table.columns();
    let mut rows = vec![0.0; patches.count() * width];
    let mut corner = vec![0.0; width];
    for (index, row) in rows.chunks_exact_mut(width).enumerate() {
        for (number, share) in patches.shares(index, table.rows()) {
            table.decode_row(number, &mut corner);
            row.iter_mut().zip(&corner).for_each(|(sum, value)| *sum += share * value);
        }
    }
    Tensor::from_vec(rows, ((), width), &Device::Cpu)
}

pub(super) fn layer_normed(model: &Model, x: &Tensor, norm: Norm, bias: WeightId) -> Result<Tensor> {
    let runs = x.reshape(((), norm.run))?;
    layer_norm_slow(&runs, model.vector(norm.weight), model.vector(bias), norm.eps)?.reshape(x.shape())
}

pub(super) fn attend_all([queries, keys, values]: [&Tensor; 3], head_dim: usize) -> Result<Tensor> {
    let rows = queries.dim(0)?;
    let keys = by_head(keys, head_dim)?.contiguous()?.t()?;
    let values = by_head(values, head_dim)?.contiguous()?;
    let mut results = Vec::new();
    for first in (0..rows).step_by(QUERIES) {
        let some = queries.narrow(0, first, QUERIES.min(rows - first))?;
        let scores = (by_head(&some, head_dim)?.contiguous()?.matmul(&keys)? / (head_dim as f64).sqrt())?;
        results.push(softmax(&scores, D::Minus1)?.matmul(&values)?.transpose(1, 2)?.reshape(some.shape())?);
    }
    Tensor::cat(&results, 0)
}
