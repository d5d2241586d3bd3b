//! One layer's keys, or its values.

use crate::host;
use candle_core::{DType, Error, Result, Tensor};
use tare_plan::CacheType;

pub struct Store {
    pub kind: CacheType,
    pub head_dim: usize,
    /// `(1, heads, capacity, head_dim)` in a float type; for a block type the last axis is a row's bytes.
    pub rows: Tensor,
}

impl Store {
    pub(crate) fn new(kind: CacheType, heads: usize, head_dim: usize, capacity: usize) -> Result<Self> {
        let dtype = match kind {
            CacheType::F32 => DType::F32,
            CacheType::F16 => DType::F16,
            CacheType::BF16 => DType::BF16,
            _ => DType::U8,
        };
        let row_bytes = kind.growth(head_dim).map_err(Error::msg)?.total() as usize;
        let rows = host::untouched((1, heads, capacity, row_bytes / dtype.size_in_bytes()), dtype)?;
        Ok(Self { kind, head_dim, rows })
    }

    pub fn row_bytes(&self) -> usize {
        self.rows.dims()[3] * self.rows.dtype().size_in_bytes()
    }

    /// Bytes from one head's first row to the next head's.
    pub fn head_bytes(&self) -> usize {
        self.rows.dims()[2] * self.row_bytes()
    }
}
