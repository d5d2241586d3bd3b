//! A weight matrix as a Candle tensor whose storage is the mapped file, and its copy on a device if it has one.

use candle_core::quantized::{GgmlDType, QStorage, QTensor, QuantizedType};
use candle_core::{CpuStorage, DType, Device, Result, Tensor, bail};
use half::f16;
use std::ops::Range;
use tare_cpu::matmul::Matrix;
use tare_cuda::candle_type;
use tare_formats::Stored;
use tare_quant::BlockType;

pub struct Weight {
    tensor: QTensor,
    stored: Stored,
    resident: Option<tare_cuda::Matrix>,
}

impl Weight {
    pub fn new(stored: Stored) -> Result<Self> {
        let storage = QStorage::Cpu(Box::new(Mapped(stored.clone())));
        Ok(Self { tensor: QTensor::new(storage, (stored.rows, stored.columns))?, stored, resident: None })
    }

    /// Copies the matrix to a device, in its stored type.
    pub fn on(stored: Stored, device: &Device) -> Result<Self> {
        let resident = tare_cuda::Matrix::upload(stored.kind, stored.rows, stored.columns, stored.bytes(), device)?;
        stored.release();
        Ok(Self { resident: Some(resident), ..Self::new(stored)? })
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

    pub fn tensor(&self) -> &QTensor {
        &self.tensor
    }

    /// Some rows, widened to f32, on the weight's device.
    pub fn widen(&self, rows: Range<usize>) -> Result<Tensor> {
        let ids = Tensor::arange(rows.start as u32, rows.end as u32, &Device::Cpu)?;
        match &self.resident {
            Some(tare_cuda::Matrix::Floats(floats)) => floats.narrow(0, rows.start, rows.len())?.to_dtype(DType::F32),
            Some(tare_cuda::Matrix::Blocks(blocks)) => blocks.embedding(&ids),
            None => self.tensor.embedding(&ids),
        }
    }

    pub(crate) fn matrix(&self) -> Matrix<'_> {
        Matrix { kind: self.kind(), columns: self.columns(), bytes: self.stored.bytes(), scales: self.stored.scales() }
    }

    pub(crate) fn decode_row(&self, row: usize, out: &mut [f32]) {
        self.stored.decode_row(row, out);
    }
}

/// Read-only storage for a [`QTensor`]. It decodes bytes rather than casting them, so any alignment will do.
struct Mapped(Stored);

impl QuantizedType for Mapped {
    /// A type that Candle has no name for goes by what it decodes to.
    fn dtype(&self) -> GgmlDType {
        candle_type(self.0.kind).unwrap_or(GgmlDType::F32)
    }

    fn embedding(&self, ids: &[u32], rows: usize, columns: usize) -> Result<CpuStorage> {
        let mut values = vec![0.0; ids.len() * columns];
        for (&id, values) in ids.iter().zip(values.chunks_exact_mut(columns)) {
            if id as usize >= rows {
                bail!("there is no row {id} among {rows}");
            }
            self.0.decode_row(id as usize, values);
        }
        Ok(CpuStorage::F32(values))
    }

    fn dequantize(&self, _: usize) -> Result<CpuStorage> {
        self.embedding(&Vec::from_iter(0..self.0.rows as u32), self.0.rows, self.0.columns)
    }

    fn matmul_t(&self, _: (usize, usize, usize), _: &[f32], _: &mut [f32]) -> Result<()> {
        bail!("mapped weights are multiplied by a back end")
    }

    fn matmul_t_f16(&self, _: (usize, usize, usize), _: &[f16], _: &mut [f16]) -> Result<()> {
        bail!("mapped weights are multiplied by a back end")
    }

    fn storage_size_in_bytes(&self) -> usize {
        self.0.bytes().len()
    }

    fn size(&self) -> usize {
        self.storage_size_in_bytes()
    }

    fn as_ptr(&self) -> *const u8 {
        self.0.bytes().as_ptr()
    }

    fn block_size(&self) -> usize {
        self.0.kind.block_values()
    }

    fn from_float(&mut self, _: &[f32]) {
        unreachable!("a built QTensor gives no mutable access to its storage")
    }

    fn from_float_imatrix(&mut self, values: &[f32], _: &[f32], _: usize) {
        self.from_float(values);
    }
}
