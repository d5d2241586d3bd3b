//! Norms, matrix products and feed-forwards, on rows of f32.

use crate::{Gated, Linear, Norm, Routed, Weight};
use candle_core::{DType, Result, Tensor};
use candle_nn::ops::{rms_norm, softmax_last_dim};
use tare_cuda::Matrix;

/// Values of a matrix that are widened at a time.
const WIDENED_VALUES: usize = 1 << 22;

/// How weights are multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Products {
    /// In f32, widening some rows at a time.
    Exact,
    /// In their stored type, by cuBLAS or Candle's quantised products. Activations are rounded to match.
    Stored,
}

pub(crate) fn normed(x: &Tensor, norm: &Norm) -> Result<Tensor> {
    rms_norm(&x.contiguous()?, &norm.weight, norm.eps)
}

impl Products {
    pub(crate) fn multiply(self, x: &Tensor, weight: &Weight) -> Result<Tensor> {
        match weight.resident().filter(|_| self == Self::Stored) {
            Some(Matrix::Blocks(blocks)) => x.contiguous()?.apply_op1_no_bwd(&**blocks),
            // Candle has no bf16 product on the CPU. This one rounds where cuBLAS does.
            Some(Matrix::Floats(floats)) if floats.dtype() == DType::BF16 && floats.device().is_cpu() => {
                let rounded = |values: &Tensor| values.to_dtype(DType::BF16)?.to_dtype(DType::F32);
                rounded(&Self::Exact.multiply(&rounded(x)?, weight)?)
            }
            Some(Matrix::Floats(floats)) => x.to_dtype(floats.dtype())?.matmul(&floats.t()?)?.to_dtype(DType::F32),
            None => {
                let step = WIDENED_VALUES.div_ceil(weight.columns());
                let part = |first: usize| x.matmul(&weight.widen(first..weight.rows().min(first + step))?.t()?);
                Tensor::cat(&(0..weight.rows()).step_by(step).map(part).collect::<Result<Vec<_>>>()?, 1)?.contiguous()
            }
        }
    }

    pub(crate) fn linear(self, x: &Tensor, linear: &Linear) -> Result<Tensor> {
        let y = self.multiply(x, &linear.weight)?;
        linear.bias.as_ref().map_or(Ok(y.clone()), |bias| y.broadcast_add(bias))
    }

    pub(crate) fn gated(self, x: &Tensor, gated: &Gated) -> Result<Tensor> {
        self.multiply(&(self.multiply(x, &gated.gate)?.silu()? * self.multiply(x, &gated.up)?)?, &gated.down)
    }

    /// The choice is made on the host. Rows are then sorted by expert, so that each expert multiplies once.
    pub(crate) fn routed(self, x: &Tensor, routed: &Routed) -> Result<Tensor> {
        // Rounded scores would change the choice wherever two are close.
        let shares = softmax_last_dim(&Self::Exact.multiply(x, &routed.router)?)?.to_vec2::<f32>()?;
        let (mut experts, mut weights) = (Vec::new(), Vec::new());
        for shares in &shares {
            let mut chosen: Vec<usize> = (0..shares.len()).collect();
            chosen.sort_by(|&a, &b| shares[b].total_cmp(&shares[a]));
            chosen.truncate(routed.active);
            let total = if routed.normalize { chosen.iter().map(|&expert| shares[expert]).sum() } else { 1.0 };
            weights.extend(chosen.iter().map(|&expert| shares[expert] / total));
            experts.extend(chosen);
        }
        let mut sorted: Vec<usize> = (0..experts.len()).collect();
        sorted.sort_by_key(|&choice| experts[choice]);
        let mut places = vec![0; sorted.len()];
        sorted.iter().zip(0u32..).for_each(|(&choice, place)| places[choice] = place);

        let rows = Tensor::from_iter(sorted.iter().map(|choice| (choice / routed.active) as u32), x.device())?;
        let inputs = x.index_select(&rows, 0)?;
        let results = sorted.chunk_by(|&a, &b| experts[a] == experts[b]).map(|own| {
            self.gated(&inputs.narrow(0, places[own[0]] as usize, own.len())?, &routed.experts[experts[own[0]]])
        });
        let results = Tensor::cat(&results.collect::<Result<Vec<_>>>()?, 0)?;
        let results = results.index_select(&Tensor::new(&places[..], x.device())?, 0)?;
        let weights = Tensor::from_vec(weights, (shares.len(), 1, routed.active), x.device())?;
        weights.matmul(&results.reshape((shares.len(), routed.active, ()))?)?.squeeze(1)
    }
}
