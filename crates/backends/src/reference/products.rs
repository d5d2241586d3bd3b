//! Matrix products, on rows of f32.

use candle_core::{DType, Result, Tensor};

use crate::matrix::Matrix;

/// Values of a matrix that are widened at a time.
const WIDENED_VALUES: usize = 1 << 22;

/// How weights are multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Products {
    /// In f32, widening some rows at a time.
    Exact,
    /// Weights in f32 or bf16 on a device go to cuBLAS as they are, and activations are rounded to match. Others are
    /// exact, even those in f16, whose range is too small for real models' activations.
    Stored,
}

impl Products {
    pub(crate) fn multiply(self, x: &Tensor, weight: &Matrix) -> Result<Tensor> {
        let resident = weight.resident().filter(|_| self == Self::Stored);
        if let Some(floats) = resident.and_then(tare_cuda::Matrix::floats)
            && floats.dtype() != DType::F16
        {
            return product(&x.to_dtype(floats.dtype())?, floats);
        }
        let parts = weight.slabs(WIDENED_VALUES.div_ceil(weight.columns())).map(|slab| product(x, &slab?));
        Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 1)?.contiguous()
    }
}

/// Of two tensors of one type, as f32.
fn product(x: &Tensor, weights: &Tensor) -> Result<Tensor> {
    // Candle has no bf16 product on the CPU. This one rounds where cuBLAS does.
    let dtype = if x.dtype() == DType::BF16 && x.device().is_cpu() { DType::F32 } else { x.dtype() };
    x.to_dtype(dtype)?.matmul(&weights.to_dtype(dtype)?.t()?)?.to_dtype(x.dtype())?.to_dtype(DType::F32)
}
