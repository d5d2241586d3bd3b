//! Tensors left where they lie in a map.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use tare_hub::{Error, Result};
use tare_quant::{BlockScales, BlockType};

use crate::weights::disk::{SECTOR_BYTES, room_bytes};
use crate::weights::map::Map;
use crate::weights::scatter::{self, Strides};

impl Map {
    /// The matrix at `offset`. `None` if it is not whole blocks of a type that decodes, all inside the map.
    pub fn stored(&self, offset: u64, kind: BlockType, rows: u64, columns: u64) -> Option<Stored> {
        let end = offset + kind.checked_bytes(rows * columns)?;
        (kind.decoder().is_some() && end <= self.len() as u64).then(|| Stored {
            kind,
            rows: rows as usize,
            columns: columns as usize,
            map: self.clone(),
            range: offset as usize..end as usize,
            scales: None,
            scatter: None,
        })
    }

    /// A matrix of floats, or with `scales` one of MXFP4, that lies scattered inside the map.
    pub fn scattered(
        &self,
        kind: BlockType,
        [rows, columns]: [usize; 2],
        values: Strides,
        scales: Option<(Self, Strides)>,
    ) -> Stored {
        let scatter = Some(Arc::new(Scatter { values, scales }));
        Stored { kind, rows, columns, map: self.clone(), range: 0..0, scales: None, scatter }
    }
}

/// One matrix or vector in its stored type. It keeps its file mapped.
#[derive(Clone)]
pub struct Stored {
    pub kind: BlockType,
    pub rows: usize,
    pub columns: usize,
    map: Map,
    range: Range<usize>,
    scales: Option<Arc<Stored>>,
    /// Present for one that has no bytes until it is [`Self::gathered`].
    scatter: Option<Arc<Scatter>>,
}

struct Scatter {
    values: Strides,
    scales: Option<(Map, Strides)>,
}

impl Stored {
    /// Whole blocks, row after row. A file may put them at any address: do not assume alignment.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.map.memory()[self.range.clone()]
    }

    /// What an FP8 or NVFP4 matrix's values are multiplied by.
    #[inline]
    pub fn scales(&self) -> Option<BlockScales<'_>> {
        self.scales_in(self.scales.as_deref()?.bytes())
    }

    #[doc(hidden)]
    pub fn with_scales(self, scales: Option<Self>) -> Self {
        Self { scales: scales.map(Arc::new), ..self }
    }

    #[inline]
    pub fn row_bytes(&self) -> usize {
        self.kind.bytes(self.columns)
    }

    pub fn row(&self, row: usize) -> &[u8] {
        &self.bytes()[row * self.row_bytes()..][..self.row_bytes()]
    }

    pub fn decode_row(&self, row: usize, values: &mut [f32]) {
        self.kind.decoder().expect("a map hands out only types that decode")(self.row(row), values);
        if let Some(scales) = self.scales() {
            scales.apply(row, values);
        }
    }

    /// Makes its pages resident now, rather than at the first token that reads each.
    pub fn populate(&self) {
        self.map.populate(self.range.clone());
    }

    /// Gives a file's pages back to the system, once a copy has been made elsewhere. They return if they are read.
    pub fn release(&self) {
        self.map.release(self.range.clone());
    }

    /// Whether [`Self::release`] takes pages out of the process's memory at once.
    #[doc(hidden)]
    pub const CAN_RELEASE: bool = cfg!(target_os = "linux");

    /// Gives some rows' mapped pages back to the system, and with the first row, those of any scales.
    #[doc(hidden)]
    pub fn release_rows(&self, rows: Range<usize>) {
        if self.scatter.is_none() {
            let start = |row: usize| self.range.start + row * self.row_bytes();
            self.map.release(start(rows.start)..start(rows.end));
        }
        if let (Some(scales), 0) = (&self.scales, rows.start) {
            scales.release();
        }
    }

    /// Which map it is in, and where. Two with one place and shape are the same matrix.
    #[doc(hidden)]
    pub fn place(&self) -> (usize, usize) {
        (self.map.identity(), self.scatter.as_ref().map_or(self.range.start, |scatter| scatter.values.start))
    }
}

/// These methods leave a mapped file's pages untouched.
#[doc(hidden)]
impl Stored {
    /// Itself, or if its bytes cannot be used where they are, [`Self::copied`].
    pub fn gathered(&self) -> Result<Self> {
        if self.is_scattered() || self.map.is_generated() { self.copied() } else { Ok(self.clone()) }
    }

    /// A copy in memory of its own.
    pub fn copied(&self) -> Result<Self> {
        let bytes = self.rows * self.row_bytes();
        let mut read = Ok(());
        let map = Map::filled(bytes, |memory| read = self.read_rows(0, memory));
        let map = map.map_err(|cause| Error::io(format!("{bytes} bytes of weights"), cause))?;
        read?;
        let scales = self.scales.as_ref().map(|scales| scales.copied()).transpose()?;
        Ok(Self { map, range: 0..bytes, scatter: None, ..self.clone() }.with_scales(scales))
    }

    pub fn is_scattered(&self) -> bool {
        self.scatter.is_some()
    }

    /// Fills `out` with rows from `first` on. One that lies scattered can only be read whole.
    pub fn read_rows(&self, first: usize, out: &mut [u8]) -> Result<()> {
        match &self.scatter {
            Some(scatter) => self.gather(scatter, out),
            None => self.map.read((self.range.start + first * self.row_bytes()) as u64, out),
        }
    }

    /// 0 for one that has no scales.
    #[inline]
    pub fn scales_bytes(&self) -> usize {
        self.scales.as_ref().map_or(0, |scales| scales.range.len())
    }

    pub fn read_scales(&self, out: &mut [u8]) -> Result<()> {
        self.scales.as_ref().map_or(Ok(()), |scales| scales.read_rows(0, out))
    }

    /// [`Self::scales`], from the start of `copy`.
    #[inline]
    pub fn scales_in<'a>(&self, copy: &'a [u8]) -> Option<BlockScales<'a>> {
        let scales = self.scales.as_deref()?;
        let bytes = &copy[..scales.range.len()];
        Some(BlockScales { kind: scales.kind, bytes, across: scales.columns, first_row: 0 })
    }

    fn gather(&self, Scatter { values, scales }: &Scatter, out: &mut [u8]) -> Result<()> {
        let read = &|offset: usize, band: &mut [u8]| self.map.read(offset as u64, band);
        let blocks = self.columns / self.kind.block_values();
        match scales {
            None if self.kind == BlockType::F32 => scatter::floats::<4>(*values, read, blocks, out),
            None => scatter::floats::<2>(*values, read, blocks, out),
            Some((map, scales)) => {
                scatter::scales(*scales, &|offset, band| map.read(offset as u64, band), blocks, out)?;
                scatter::codes(*values, read, blocks, out)
            }
        }
    }

    /// Reads it, and after it any scales, into a room that has [`room_bytes`] for each. One that lies scattered needs only
    /// room for its bytes. Returns the bytes read.
    pub fn read_into(&self, room: &mut [u8]) -> Result<usize> {
        if let Some(scatter) = &self.scatter {
            let out = &mut room[..self.rows * self.row_bytes()];
            self.gather(scatter, out)?;
            return Ok(out.len());
        }
        let (own, rest) = room.split_at_mut(self.room_bytes());
        self.map.disk().read_sectors(self.range.clone(), own)?;
        Ok(self.range.len() + self.scales.as_ref().map_or(Ok(0), |scales| scales.read_into(rest))?)
    }

    /// [`Self::bytes`] and [`Self::scales`] in a room that it was read into.
    #[inline]
    pub fn within<'a>(&self, room: &'a [u8]) -> (&'a [u8], Option<BlockScales<'a>>) {
        let scales = self.scales.as_deref().and_then(|it| self.scales_in(it.within(&room[self.room_bytes()..]).0));
        (&room[self.place_in_room()], scales)
    }

    /// Where its bytes are in a room that it was read into.
    #[inline]
    pub fn place_in_room(&self) -> Range<usize> {
        let start = self.range.start % SECTOR_BYTES;
        start..start + self.rows * self.row_bytes()
    }

    fn room_bytes(&self) -> usize {
        room_bytes(self.range.len() as u64) as usize
    }

    /// As [`Self::decode_row`], by way of `buffer`, for a matrix that has no scales.
    pub fn read_row(&self, row: usize, buffer: &mut [u8], values: &mut [f32]) -> Result<()> {
        let bytes = &mut buffer[..self.row_bytes()];
        self.read_rows(row, bytes)?;
        self.kind.decoder().expect("a map hands out only types that decode")(bytes, values);
        Ok(())
    }
}

impl fmt::Debug for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stored({} × {} {})", self.rows, self.columns, self.kind)
    }
}
