//! Some of a tensor on any device, to be copied out or in.

use std::ops::Range;

use candle_core::{Device, Result, Tensor};

use crate::host;

pub(crate) struct Part<'a> {
    tensor: &'a Tensor,
    axis: usize,
    range: Range<usize>,
}

impl<'a> Part<'a> {
    pub fn whole(tensor: &'a Tensor) -> Self {
        Self { tensor, axis: 0, range: 0..tensor.dims()[0] }
    }

    /// Of each head, in a cache's `(1, heads, rows, width)`.
    pub fn rows(tensor: &'a Tensor, range: Range<usize>) -> Self {
        Self { tensor, axis: 2, range }
    }

    fn shape(&self) -> Vec<usize> {
        let mut shape = self.tensor.dims().to_vec();
        shape[self.axis] = self.range.len();
        shape
    }

    pub fn bytes(&self) -> usize {
        self.shape().iter().product::<usize>() * self.tensor.dtype().size_in_bytes()
    }

    /// Room for a copy, on the same device.
    pub fn blank(&self) -> Result<Tensor> {
        host::zeros(self.shape(), self.tensor.dtype(), self.tensor.device())
    }

    /// A copy with storage of its own.
    pub fn copied(&self) -> Result<Tensor> {
        self.tensor.narrow(self.axis, self.range.start, self.range.len())?.force_contiguous()
    }

    /// `copy` has the part's shape, and other storage on the same device.
    pub fn copy_to(&self, copy: &Tensor) -> Result<()> {
        if self.shape() == self.tensor.dims() {
            copy.slice_set(self.tensor, 0, 0)
        } else {
            copy.slice_set(&self.copied()?, 0, 0)
        }
    }

    /// `values` has the part's shape, and other storage.
    pub fn set(&self, values: &Tensor) -> Result<()> {
        self.tensor.slice_set(&values.to_device(self.tensor.device())?, self.axis, self.range.start)
    }

    pub fn with_bytes<T>(&self, reader: impl FnOnce(&[u8]) -> T) -> Result<T> {
        Ok(reader(host::read(&self.copied()?.to_device(&Device::Cpu)?).slice()))
    }

    /// Sets it to the bytes that `writer` gives.
    pub fn fill(&self, writer: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        let values = host::untouched(self.shape(), self.tensor.dtype())?;
        writer(host::write(&values).slice())?;
        self.set(&values)
    }
}

pub(crate) fn state_parts(fixed: &[Tensor]) -> Vec<Part<'_>> {
    fixed.iter().map(Part::whole).collect()
}
