//! Matrix products, on rows of f32.

use candle_core::{DType, Result, Tensor};
use tare_cuda::Matrix::{Blocks, Floats};

use crate::matrix::Matrix;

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

impl Products {
    pub(crate) fn multiply(self, x: &Tensor, weight: &Matrix) -> Result<Tensor> {
        match weight.resident().filter(|_| self == Self::Stored) {
            Some(Blocks(blocks)) => x.contiguous()?.apply_op1_no_bwd(&**blocks),
            // Candle has no bf16 product on the CPU. This one rounds where cuBLAS does.
            Some(Floats(floats)) if floats.dtype() == DType::BF16 && floats.device().is_cpu() => {
                let rounded = |values: &Tensor| values.to_dtype(DType::BF16)?.to_dtype(DType::F32);
                rounded(&Self::Exact.multiply(&rounded(x)?, weight)?)
            }
            Some(Floats(floats)) => x.to_dtype(floats.dtype())?.matmul(&floats.t()?)?.to_dtype(DType::F32),
            None => {
                let step = WIDENED_VALUES.div_ceil(weight.columns());
                let part = |first: usize| x.matmul(&weight.widen(first..weight.rows().min(first + step))?.t()?);
                Tensor::cat(&(0..weight.rows()).step_by(step).map(part).collect::<Result<Vec<_>>>()?, 1)?.contiguous()
            }
        }
    }
}
