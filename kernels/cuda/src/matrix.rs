//! A weight matrix on a device, in its stored type.

use candle_core::quantized::{GgmlDType, QStorage, QTensor};
use candle_core::{DType, Device, Result, Tensor, bail};
use std::borrow::Cow;
use std::sync::Arc;
use tare_quant::BlockType;

/// `(rows, columns)`, as Candle's own products take it.
#[derive(Clone)]
pub enum Matrix {
    Floats(Tensor),
    Blocks(Arc<QTensor>),
}

const TYPES: [(BlockType, GgmlDType); 9] = [
    (BlockType::F32, GgmlDType::F32),
    (BlockType::F16, GgmlDType::F16),
    (BlockType::BF16, GgmlDType::BF16),
    (BlockType::Q4_0, GgmlDType::Q4_0),
    (BlockType::Q5_0, GgmlDType::Q5_0),
    (BlockType::Q8_0, GgmlDType::Q8_0),
    (BlockType::Q4_K, GgmlDType::Q4K),
    (BlockType::Q5_K, GgmlDType::Q5K),
    (BlockType::Q6_K, GgmlDType::Q6K),
];
const FLOATS: [(BlockType, DType); 3] =
    [(BlockType::F32, DType::F32), (BlockType::F16, DType::F16), (BlockType::BF16, DType::BF16)];

/// Candle's name for a type that both it and the kernels can multiply.
pub fn candle_type(kind: BlockType) -> Option<GgmlDType> {
    TYPES.iter().find(|known| known.0 == kind).map(|known| known.1)
}

impl Matrix {
    pub fn upload(kind: BlockType, rows: usize, columns: usize, bytes: &[u8], device: &Device) -> Result<Self> {
        let Some(dtype) = candle_type(kind) else { bail!("{kind} weights cannot run on a GPU") };
        if kind.checked_bytes(columns as u64).and_then(|row| row.checked_mul(rows as u64)) != Some(bytes.len() as u64) {
            bail!("{} bytes are not {rows} × {columns} values of {kind}", bytes.len());
        } else if let Some(&(_, dtype)) = FLOATS.iter().find(|known| known.0 == kind) {
            return Ok(Self::Floats(Tensor::from_raw_buffer(bytes, dtype, &[rows, columns], device)?));
        }
        // Candle casts the bytes to blocks, which are aligned as their f16 scales are.
        let halves: Cow<[u16]> =
            bytemuck::try_cast_slice(bytes).map_or_else(|_| bytemuck::pod_collect_to_vec(bytes).into(), Cow::from);
        let storage = QStorage::from_data(bytemuck::cast_slice(&halves).into(), device, dtype)?;
        Ok(Self::Blocks(Arc::new(QTensor::new(storage, (rows, columns))?)))
    }

    /// The type, the rows and the columns.
    pub(crate) fn layout(&self) -> Result<(BlockType, usize, usize)> {
        let (kind, shape) = match self {
            Self::Floats(all) => (FLOATS.iter().find(|known| known.1 == all.dtype()).map(|known| known.0), all.shape()),
            Self::Blocks(all) => (TYPES.iter().find(|known| known.1 == all.dtype()).map(|known| known.0), all.shape()),
        };
        let Some(kind) = kind else { bail!("no kernel multiplies this type") };
        shape.dims2().map(|(rows, columns)| (kind, rows, columns))
    }

    /// Read from the live tensor.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Floats(all) => all.elem_count() * all.dtype().size_in_bytes(),
            Self::Blocks(all) => all.storage_size_in_bytes(),
        }
    }
}
