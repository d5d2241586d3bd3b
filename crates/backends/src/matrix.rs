//! A weight matrix where it lies in the mapped file, and its copy on a device if it has one.
//!
//! Candle never sees the mapped bytes: it casts a tensor's storage to blocks, and a file need not align them.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use tare_cpu::matmul;
use tare_formats::Stored;
use tare_quant::BlockType;

pub struct Matrix {
    stored: Stored,
    resident: Option<tare_cuda::Matrix>,
}

impl Matrix {
    pub fn new(stored: Stored) -> Self {
        Self { stored, resident: None }
    }

    /// Copies the matrix to a device, in its stored type.
    pub fn on(stored: Stored, device: &Device) -> Result<Self> {
        let resident = tare_cuda::Matrix::upload(stored.kind, stored.rows, stored.columns, stored.bytes(), device)?;
        stored.release();
        Ok(Self { stored, resident: Some(resident) })
    }

    pub fn resident(&self) -> Option<&tare_cuda::Matrix> {
        self.resident.as_ref()
    }

    pub fn kind(&self) -> BlockType {
        self.stored.kind
    }

    pub fn rows(&self) -> usize {
        self.stored.rows
    }

    pub fn columns(&self) -> usize {
        self.stored.columns
    }

    /// Some rows, widened to f32, on the matrix's device.
    pub fn widen(&self, rows: Range<usize>) -> Result<Tensor> {
        match &self.resident {
            Some(tare_cuda::Matrix::Floats(floats)) => floats.narrow(0, rows.start, rows.len())?.to_dtype(DType::F32),
            Some(tare_cuda::Matrix::Blocks(blocks)) => {
                blocks.embedding(&Tensor::arange(rows.start as u32, rows.end as u32, &Device::Cpu)?)
            }
            None => {
                let (shape, mut values) = ((rows.len(), self.columns()), vec![0.0; rows.len() * self.columns()]);
                rows.zip(values.chunks_exact_mut(self.columns())).for_each(|(row, out)| self.decode_row(row, out));
                Tensor::from_vec(values, shape, &Device::Cpu)
            }
        }
    }

    pub(crate) fn mapped(&self) -> matmul::Matrix<'_> {
        matmul::Matrix {
            kind: self.kind(),
            columns: self.columns(),
            bytes: self.stored.bytes(),
            scales: self.stored.scales(),
        }
    }

    pub(crate) fn decode_row(&self, row: usize, out: &mut [f32]) {
        self.stored.decode_row(row, out);
    }
}
