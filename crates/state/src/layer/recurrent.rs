//! One layer's recurrent state, which has the same size after any number of tokens.

use candle_core::{DType, Device, Result, Tensor};
use tare_models::Recurrent;

use crate::host;

pub struct RecurrentLayer {
    /// `(heads, key_dim, value_dim)` in f32. The CPU's kernels keep each head's values in an order of their own.
    pub matrices: Tensor,
    /// `(tokens, channels)` in f32: the last inputs of a convolution or an average, oldest first.
    pub past: Tensor,
    /// Absent for a layer that the CPU's kernels work on.
    pub device: Option<Device>,
}

fn zeros(shape: &[usize], device: Option<&Device>) -> Result<Tensor> {
    host::zeros(shape, DType::F32, device.unwrap_or(&Device::Cpu))
}

impl RecurrentLayer {
    pub(crate) fn new(sizes: Recurrent, device: Option<&Device>) -> Result<Self> {
        Ok(Self {
            matrices: zeros(&[sizes.heads, sizes.key_dim, sizes.value_dim], device)?,
            past: zeros(&[sizes.past_tokens, sizes.channels], device)?,
            device: device.cloned(),
        })
    }

    /// Room for a copy of it, on its own device.
    pub(crate) fn blank(&self) -> Result<Self> {
        let blank = |tensor: &Tensor| zeros(tensor.dims(), self.device.as_ref());
        Ok(Self { matrices: blank(&self.matrices)?, past: blank(&self.past)?, device: self.device.clone() })
    }

    /// Those that hold anything.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.matrices, &self.past].into_iter().filter(|tensor| tensor.elem_count() > 0)
    }

    pub(crate) fn copy_from(&mut self, source: &Self) -> Result<()> {
        self.tensors().zip(source.tensors()).try_for_each(|(own, other)| own.slice_set(other, 0, 0))
    }

    /// Back to the state before any token.
    pub(crate) fn clear(&mut self) -> Result<()> {
        self.tensors().try_for_each(Tensor::zero_set)
    }
}
