//! A weight matrix as a Candle tensor whose storage is the mapped file.

use candle_core::quantized::{GgmlDType, QStorage, QTensor, QuantizedType};
use candle_core::{CpuStorage, Device, Result, Tensor, bail};
use half::f16;
use std::ops::Range;
use tare_cpu::matmul::Matrix;
use tare_formats::Stored;
use tare_quant::{BlockType, Decode};

pub struct Weight {
    tensor: QTensor,
    stored: Stored,
    decode: Decode,
}

impl Weight {
    pub fn new(stored: Stored) -> Result<Self> {
        let (Some(decode), Some(dtype)) = (stored.kind.decoder(), candle_type(stored.kind)) else {
            bail!("{} weights cannot be run", stored.kind)
        };
        let storage = QStorage::Cpu(Box::new(Mapped { stored: stored.clone(), dtype, decode }));
        Ok(Self { tensor: QTensor::new(storage, (stored.rows, stored.columns))?, stored, decode })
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

    /// Some rows, widened to f32.
    pub fn widen(&self, rows: Range<usize>) -> Result<Tensor> {
        self.tensor.embedding(&Tensor::arange(rows.start as u32, rows.end as u32, &Device::Cpu)?)
    }

    pub(crate) fn matrix(&self) -> Matrix<'_> {
        Matrix { kind: self.kind(), columns: self.columns(), bytes: self.stored.bytes() }
    }

    pub(crate) fn decode_row(&self, row: usize, out: &mut [f32]) {
        (self.decode)(self.matrix().rows(row, 1).bytes, out);
    }
}

fn candle_type(kind: BlockType) -> Option<GgmlDType> {
    Some(match kind {
        BlockType::F32 => GgmlDType::F32,
        BlockType::F16 => GgmlDType::F16,
        BlockType::BF16 => GgmlDType::BF16,
        BlockType::Q4_0 => GgmlDType::Q4_0,
        BlockType::Q5_0 => GgmlDType::Q5_0,
        BlockType::Q8_0 => GgmlDType::Q8_0,
        BlockType::Q4_K => GgmlDType::Q4K,
        BlockType::Q5_K => GgmlDType::Q5K,
        BlockType::Q6_K => GgmlDType::Q6K,
        _ => return None,
    })
}

/// Read-only storage for a [`QTensor`]. It decodes bytes rather than casting them, so any alignment will do.
struct Mapped {
    stored: Stored,
    dtype: GgmlDType,
    decode: Decode,
}

impl QuantizedType for Mapped {
    fn dtype(&self) -> GgmlDType {
        self.dtype
    }

    fn embedding(&self, ids: &[u32], rows: usize, columns: usize) -> Result<CpuStorage> {
        let row_bytes = self.stored.kind.bytes(columns);
        let mut values = vec![0.0; ids.len() * columns];
        for (&id, values) in ids.iter().zip(values.chunks_exact_mut(columns)) {
            let Some(row) = self.stored.bytes().chunks_exact(row_bytes).nth(id as usize) else {
                bail!("there is no row {id} among {rows}")
            };
            (self.decode)(row, values);
        }
        Ok(CpuStorage::F32(values))
    }

    fn dequantize(&self, count: usize) -> Result<CpuStorage> {
        let mut values = vec![0.0; count];
        (self.decode)(self.stored.bytes(), &mut values);
        Ok(CpuStorage::F32(values))
    }

    fn matmul_t(&self, _: (usize, usize, usize), _: &[f32], _: &mut [f32]) -> Result<()> {
        bail!("mapped weights are multiplied by a back end")
    }

    fn matmul_t_f16(&self, _: (usize, usize, usize), _: &[f16], _: &mut [f16]) -> Result<()> {
        bail!("mapped weights are multiplied by a back end")
    }

    fn storage_size_in_bytes(&self) -> usize {
        self.stored.bytes().len()
    }

    fn size(&self) -> usize {
        self.storage_size_in_bytes()
    }

    fn as_ptr(&self) -> *const u8 {
        self.stored.bytes().as_ptr()
    }

    fn block_size(&self) -> usize {
        self.stored.kind.block_values()
    }

    fn from_float(&mut self, _: &[f32]) {
        unreachable!("a built QTensor gives no mutable access to its storage")
    }

    fn from_float_imatrix(&mut self, values: &[f32], _: &[f32], _: usize) {
        self.from_float(values);
    }
}
