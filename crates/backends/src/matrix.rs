//! A weight matrix where it lies in the mapped file, and its copy on a device if it has one.

use std::sync::Arc;

use candle_core::{Device, Error, Result, Tensor};
use tare_cpu::matmul;
use tare_cuda::Driver;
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

    /// Moves the matrix to a driver's device, in its stored type. With no driver, a tensor in main memory stands in.
    pub fn on(stored: Stored, driver: Option<&Arc<dyn Driver>>) -> Result<Self> {
        let mut matrix = Self::new(stored);
        matrix.resident = Some(matrix.copied(driver)?);
        matrix.stored.release();
        Ok(matrix)
    }

    pub(crate) fn copied(&self, driver: Option<&Arc<dyn Driver>>) -> Result<tare_cuda::Matrix> {
        let own = self.gathered()?;
        let Stored { kind, rows, columns, .. } = own;
        let stored = tare_cuda::Stored { kind, rows, columns, bytes: own.bytes(), scales: own.scales() };
        tare_cuda::Matrix::upload(stored, driver)
    }

    /// One that has gone to a device may still lie scattered in its file.
    pub(crate) fn gathered(&self) -> Result<Stored> {
        self.stored.gathered().map_err(Error::msg)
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

    /// Its rows as f32, `step` at a time, on the matrix's device.
    pub fn slabs(&self, step: usize) -> impl Iterator<Item = Result<Tensor>> {
        let mut gathered = None;
        (0..self.rows()).step_by(step).map(move |first| {
            let rows = first..self.rows().min(first + step);
            if let Some(slab) = self.resident.as_ref().map(|own| own.unpacked(rows.clone())).transpose()?.flatten() {
                return Ok(slab);
            }
            let stored = match &gathered {
                Some(stored) => stored,
                None => gathered.insert(self.gathered()?),
            };
            let shape = (rows.len(), self.columns());
            let mut values = vec![0.0; rows.len() * self.columns()];
            rows.zip(values.chunks_exact_mut(self.columns())).for_each(|(row, out)| stored.decode_row(row, out));
            let device = self.resident.as_ref().map_or(&Device::Cpu, tare_cuda::Matrix::device);
            Tensor::from_vec(values, shape, device)
        })
    }

    pub(crate) fn mapped(&self) -> matmul::Matrix<'_> {
        matmul::Matrix {
            kind: self.kind(),
            columns: self.columns(),
            bytes: self.stored.bytes(),
            scales: self.stored.scales(),
        }
    }

    /// As [`Self::mapped`], in a room that it has been read into.
    pub(crate) fn within<'a>(&self, room: &'a [u8]) -> matmul::Matrix<'a> {
        let (bytes, scales) = self.stored.within(room);
        matmul::Matrix { kind: self.kind(), columns: self.columns(), bytes, scales }
    }

    pub(crate) fn stored(&self) -> &Stored {
        &self.stored
    }

    pub(crate) fn decode_row(&self, row: usize, out: &mut [f32]) {
        self.stored.decode_row(row, out);
    }
}
