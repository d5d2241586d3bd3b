//! A weight matrix on a device, in its stored type.
//!
//! Candle holds the bytes and never multiplies quantised ones. Its own kernels for them are machine code for a single
//! compute capability, and on any other they fail without an error.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, bail};
use tare_quant::{BlockScales, BlockType};

use crate::queue::{THREADS, locate, word};
use crate::{Driver, Kernel, Launch, Queue, UNIT, arguments};

const FLOATS: [(BlockType, DType); 3] =
    [(BlockType::F32, DType::F32), (BlockType::F16, DType::F16), (BlockType::BF16, DType::BF16)];
/// Units that a thread unpacks.
const UNPACKED_UNITS: usize = 4;

/// A matrix in main memory.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    pub kind: BlockType,
    pub rows: usize,
    pub columns: usize,
    pub bytes: &'a [u8],
    /// FP8's or NVFP4's, from its first square on.
    pub scales: Option<BlockScales<'a>>,
}

impl<'a> Stored<'a> {
    /// The bytes of its values, and of any scales.
    pub(crate) fn checked_parts(self) -> Result<(&'a [u8], Option<&'a [u8]>)> {
        let Self { kind, rows, columns, bytes, scales } = self;
        let row_bytes = kind.checked_bytes(columns as u64).filter(|_| rows > 0 && kind.decoder().is_some());
        if row_bytes.and_then(|row| row.checked_mul(rows as u64)) != Some(bytes.len() as u64) {
            bail!("{} bytes are not {rows} × {columns} values of {kind} that a kernel can read", bytes.len());
        }
        let Some((scales, [down, across])) = scales.zip(BlockScales::counts(kind, rows, columns)) else {
            return Ok((bytes, None));
        };
        let is_whole = scales.first_row == 0 && scales.across == across && BlockScales::TYPES.contains(&scales.kind);
        match scales.bytes.get(..scales.kind.bytes(down * across)) {
            Some(own) if is_whole => Ok((bytes, Some(own))),
            _ => bail!("these are not the scales of {rows} × {columns} values"),
        }
    }
}

/// Clones share the device's copy.
#[derive(Clone)]
pub struct Matrix(Arc<Resident>);

struct Resident {
    kind: BlockType,
    /// `(rows, columns)` in a float type. Any other type, and a matrix on loan, is bytes.
    data: Tensor,
    scales: Option<Tensor>,
    /// Without one, the tensors are in main memory and the arguments have no addresses.
    driver: Option<Arc<dyn Driver>>,
    arguments: arguments::Matrix,
}

/// A feed-forward's matrices: `down(silu(gate(x)) × up(x))`.
#[derive(Clone)]
pub struct Gated {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
}

impl Matrix {
    /// Copies a matrix to a driver's device, or with none to a tensor in main memory.
    pub fn upload(stored: Stored, driver: Option<&Arc<dyn Driver>>) -> Result<Self> {
        let (bytes, scales) = stored.checked_parts()?;
        let Stored { kind, rows, columns, .. } = stored;
        let device = driver.map_or(&Device::Cpu, |driver| driver.device());
        let dtype = FLOATS.iter().find(|known| known.0 == kind).map_or(DType::U8, |known| known.1);
        let data = Tensor::from_raw_buffer(bytes, dtype, &[rows, kind.bytes(columns) / dtype.size_in_bytes()], device)?;
        Self::over(stored, data, scales.map(|bytes| Tensor::new(bytes, device)).transpose()?, driver)
    }

    /// The tensors are as large as [`Stored::checked_parts`], and start on 16 bytes.
    pub(crate) fn over(
        stored: Stored,
        data: Tensor,
        scales: Option<Tensor>,
        driver: Option<&Arc<dyn Driver>>,
    ) -> Result<Self> {
        let Stored { kind, rows, columns, .. } = stored;
        let address = |tensor: &Tensor| driver.map_or(Ok(0), |driver| locate(&**driver, tensor, 0));
        let arguments = arguments::Matrix {
            data: address(&data)?,
            scales: scales.as_ref().map_or(Ok(0), address)?,
            kind: kind.id(),
            rows: word(rows)?,
            columns: word(columns)?,
            row_bytes: word(kind.bytes(columns))?,
            scale_kind: stored.scales.map_or(0, |scales| scales.kind.id()),
            ..Default::default()
        };
        Ok(Self(Arc::new(Resident { kind, data, scales, driver: driver.cloned(), arguments })))
    }

    pub fn kind(&self) -> BlockType {
        self.0.kind
    }

    pub fn rows(&self) -> usize {
        self.0.arguments.rows as usize
    }

    pub fn columns(&self) -> usize {
        self.0.arguments.columns as usize
    }

    pub fn device(&self) -> &Device {
        self.0.data.device()
    }

    /// The tensor of a matrix that Candle can multiply as it is.
    pub fn floats(&self) -> Option<&Tensor> {
        Some(&self.0.data).filter(|data| data.dtype() != DType::U8)
    }

    /// Read from the live tensors.
    pub fn bytes(&self) -> usize {
        self.0.scales.iter().chain([&self.0.data]).map(|part| part.elem_count() * part.dtype().size_in_bytes()).sum()
    }

    /// Some rows as f32. `None` where no kernel is at hand for a type that needs one.
    pub fn unpacked(&self, rows: Range<usize>) -> Result<Option<Tensor>> {
        if let Some(floats) = self.floats() {
            return floats.narrow(0, rows.start, rows.len())?.to_dtype(DType::F32).map(Some);
        }
        let Some(driver) = self.0.driver.as_ref().filter(|_| self.columns().is_multiple_of(UNIT)) else {
            return Ok(None);
        };
        if rows.end > self.rows() {
            bail!("a matrix of {} rows has no rows {rows:?}", self.rows());
        }
        let out = Tensor::zeros((rows.len(), self.columns()), DType::F32, driver.device())?;
        let launch = unpacking(self.0.arguments, rows, driver.address(&out)?, BlockType::F32)?;
        // SAFETY: the matrix has those rows, `out` has room for them, and the driver frees neither before it is done.
        unsafe { driver.launch(&[launch]) }.and(Ok(Some(out)))
    }
}

pub(crate) fn unpacking(matrix: arguments::Matrix, rows: Range<usize>, out: u64, kind: BlockType) -> Result<Launch> {
    let grid = [rows.len(), (matrix.columns as usize).div_ceil(UNIT * UNPACKED_UNITS * THREADS), 1];
    let arguments = arguments::Unpack { matrix, out, first_row: rows.start as u32, kind: kind.id() };
    Launch::new(Kernel::Unpack, grid, THREADS, arguments)
}

impl Queue {
    /// Holds a matrix that is to multiply inputs of `columns`.
    pub(crate) fn matrix(&mut self, matrix: &Matrix, columns: usize) -> Result<arguments::Matrix> {
        if matrix.columns() != columns || !columns.is_multiple_of(UNIT) {
            bail!("a matrix of {} columns cannot multiply {columns} values, {UNIT} at a time", matrix.columns());
        } else if matrix.0.driver.is_none() || !matrix.device().same_device(self.device()) {
            bail!("a kernel's weights must be on its own device");
        }
        self.hold(matrix.0.clone());
        Ok(matrix.0.arguments)
    }

    /// Gate, up and down, for a residual of `hidden` channels.
    pub(crate) fn gated(&mut self, weights: &Gated, hidden: usize) -> Result<[arguments::Matrix; 3]> {
        let width = weights.gate.rows();
        if weights.up.rows() != width || weights.down.rows() != hidden {
            bail!("a feed-forward's three matrices do not match");
        }
        Ok([self.matrix(&weights.gate, hidden)?, self.matrix(&weights.up, hidden)?, self.matrix(&weights.down, width)?])
    }
}
