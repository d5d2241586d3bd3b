//! A weight matrix where it lies in the mapped file, and its copy on a device or its packed copy, if it has one.

use std::sync::{Arc, OnceLock};

use candle_core::{Device, Error, Result, Tensor};
use tare_cpu::Isa;
use tare_cpu::matmul::{self, TILE_ROWS};
use tare_cuda::Driver;
use tare_formats::{Finished, Stored};
use tare_models::image_ids::is_image;
use tare_quant::{BlockScales, BlockType};

pub struct Matrix {
    stored: Stored,
    resident: Option<tare_cuda::Matrix>,
    copy: OnceLock<PackedCopy>,
    can_pack: bool,
}

/// Where a matrix is in a packer's arena: any scales, and then its rows. They arrive in order, in whole tiles.
pub(crate) struct PackedCopy {
    pub isa: Isa,
    pub finished: Arc<Finished>,
    pub start: usize,
}

/// Whole cache lines.
#[inline]
pub(crate) fn scales_room_bytes(stored: &Stored) -> usize {
    stored.scales_bytes().next_multiple_of(64)
}

/// It has to be gathered, as every matrix that the CPU multiplies is.
pub(crate) fn for_device(stored: &Stored) -> tare_cuda::Stored<'_> {
    let Stored { kind, rows, columns, .. } = *stored;
    tare_cuda::Stored { kind, rows, columns, bytes: stored.bytes(), scales: stored.scales() }
}

impl Matrix {
    pub fn new(stored: Stored) -> Self {
        Self { can_pack: matmul::can_pack(stored.kind, stored.columns), stored, resident: None, copy: OnceLock::new() }
    }

    /// Moves the matrix to a driver's device, in its stored type. With no driver, a tensor in main memory stands in.
    pub fn on(stored: Stored, driver: Option<&Arc<dyn Driver>>) -> Result<Self> {
        let resident = Some(tare_cuda::Matrix::upload(for_device(&stored.gathered().map_err(Error::msg)?), driver)?);
        stored.release();
        Ok(Self { resident, ..Self::new(stored) })
    }

    /// One that has gone to a device may still lie scattered in its file.
    pub(crate) fn gathered(&self) -> Result<Stored> {
        self.stored.gathered().map_err(Error::msg)
    }

    pub fn resident(&self) -> Option<&tare_cuda::Matrix> {
        self.resident.as_ref()
    }

    pub(crate) fn on_device(&self) -> Result<&tare_cuda::Matrix> {
        self.resident().ok_or_else(|| Error::Msg("a weight in main memory reached the GPU's kernels".into()))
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

    pub(crate) fn has_copy(&self) -> bool {
        self.copy.get().is_some()
    }

    pub(crate) fn set_copy(&self, copy: PackedCopy) {
        assert!(self.copy.set(copy).is_ok(), "a matrix has one packer");
    }

    /// Up to `count` rows from `first` on, within one tile: from the packed copy if they have arrived there.
    #[inline]
    pub(crate) fn tile(&self, first: usize, count: usize) -> matmul::Matrix<'_> {
        let stored = &self.stored;
        let row_bytes = stored.row_bytes();
        let rows_start = scales_room_bytes(stored);
        let rows_end = rows_start + stored.rows.min(first + count) * row_bytes;
        let arrived = self.copy.get().and_then(|copy| copy.finished.bytes().get(copy.start..copy.start + rows_end));
        let whole = match arrived {
            Some(copy) => self.of_bytes(&copy[rows_start..], stored.scales_in(copy), true),
            None => self.of_bytes(stored.bytes(), stored.scales(), false),
        };
        whole.rows(first, count)
    }

    /// All of it, in a room that it has been read into.
    pub(crate) fn within<'a>(&self, room: &'a [u8], went_through_packing: bool) -> matmul::Matrix<'a> {
        let (bytes, scales) = self.stored.within(room);
        self.of_bytes(bytes, scales, went_through_packing)
    }

    #[inline]
    fn of_bytes<'a>(
        &self,
        bytes: &'a [u8],
        scales: Option<BlockScales<'a>>,
        went_through_packing: bool,
    ) -> matmul::Matrix<'a> {
        let is_packed = went_through_packing && self.can_pack;
        matmul::Matrix { kind: self.kind(), columns: self.columns(), bytes, is_packed, scales }
    }

    pub(crate) fn stored(&self) -> &Stored {
        &self.stored
    }

    /// Its row for a token, or zeros for a row of an image.
    pub(crate) fn embed(&self, id: u32, out: &mut [f32]) {
        if is_image(id) { out.fill(0.0) } else { self.decode_row(id as usize, out) }
    }

    pub(crate) fn decode_row(&self, row: usize, out: &mut [f32]) {
        match self.copy.get() {
            Some(copy) => self.tile(row - row % TILE_ROWS, TILE_ROWS).decode_row(copy.isa, row % TILE_ROWS, out),
            None => self.stored.decode_row(row, out),
        }
    }
}
