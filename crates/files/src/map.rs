//! Tensors left where they lie in a memory-mapped file.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io};

use memmap2::Mmap;
use tare_hub::{Error, Result};
use tare_quant::{BlockScales, BlockType};

use crate::disk::{DiskFile, SECTOR_BYTES, room_bytes};
use crate::scatter::{self, Strides};
use crate::tensor::ModelFile;
use crate::{arena, lost_file};

/// Cloning is cheap.
#[derive(Clone)]
pub struct Map {
    memory: Arc<Mmap>,
    is_file: bool,
    /// The same file, for what is read and not taken from the map.
    disk: Option<Arc<DiskFile>>,
}

impl Map {
    /// Reads none of the file's pages.
    #[allow(unsafe_code)]
    pub fn of(file: &ModelFile) -> Result<Self> {
        let failed = |cause| Error::io(&file.location, cause);
        let handle = File::open(file.location.local()?).map_err(failed)?;
        // SAFETY: the map is read-only, and its bytes are only ever read as plain numbers, so no content is invalid.
        // What no mapping can rule out is another process rewriting or shortening the file; see `lost_file`.
        let memory = Arc::new(unsafe { Mmap::map(&handle) }.map_err(failed)?);
        if file.bytes != Some(memory.len() as u64) {
            return Err(Error::invalid(&file.location, "the file changed size after its header was read"));
        }
        lost_file::watch(&memory, &file.location.to_string());
        Ok(Self { memory, is_file: true, disk: None })
    }

    /// The same, but its bytes can also be read without touching the map.
    pub fn readable(file: &ModelFile) -> Result<Self> {
        Ok(Self { disk: Some(Arc::new(DiskFile::open(file)?)), ..Self::of(file)? })
    }

    /// Fills `out` from a [`Self::readable`] map's file, or from any other's memory.
    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        match &self.disk {
            Some(disk) => return disk.read(offset as usize, out),
            None => out.copy_from_slice(&self.memory[offset as usize..][..out.len()]),
        }
        Ok(())
    }

    fn disk(&self) -> &DiskFile {
        self.disk.as_deref().expect("the map was made to be read")
    }

    /// Memory that no file backs, as `fill` leaves it.
    pub fn filled(bytes: usize, fill: impl FnOnce(&mut [u8])) -> io::Result<Self> {
        let mut memory = arena::anonymous(bytes)?;
        fill(&mut memory);
        Ok(Self { memory: Arc::new(memory.make_read_only()?), is_file: false, disk: None })
    }

    pub fn is_file(&self) -> bool {
        self.is_file
    }

    /// The matrix at `offset`. `None` if it is not whole blocks of a type that decodes, all inside the map.
    pub fn stored(&self, offset: u64, kind: BlockType, rows: u64, columns: u64) -> Option<Stored> {
        let end = offset + kind.checked_bytes(rows * columns)?;
        (kind.decoder().is_some() && end <= self.memory.len() as u64).then(|| Stored {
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

    /// Makes pages resident now. A kernel that refuses the advice brings them in on demand instead.
    pub fn populate(&self, range: Range<usize>) {
        if !range.is_empty() && range.end <= self.memory.len() {
            #[cfg(target_os = "linux")]
            let _ = self.memory.advise_range(memmap2::Advice::PopulateRead, range.start, range.len());
            #[cfg(all(unix, not(target_os = "linux")))]
            let _ = self.memory.advise_range(memmap2::Advice::WillNeed, range.start, range.len());
        }
    }

    /// Whether what is read from now on comes in huge pages. Only Linux takes the advice.
    #[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
    pub fn use_huge_pages(&self, wanted: bool) {
        #[cfg(target_os = "linux")]
        let _ = self.memory.advise(if wanted { memmap2::Advice::HugePage } else { memmap2::Advice::NoHugePage });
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
        &self.map.memory[self.range.clone()]
    }

    /// What an FP8 matrix's values are multiplied by.
    #[inline]
    pub fn scales(&self) -> Option<BlockScales<'_>> {
        let scales = self.scales.as_deref()?;
        Some(BlockScales { kind: scales.kind, bytes: scales.bytes(), across: scales.columns, first_row: 0 })
    }

    #[doc(hidden)]
    pub fn with_scales(self, scales: Option<Self>) -> Self {
        Self { scales: scales.map(Arc::new), ..self }
    }

    pub fn row(&self, row: usize) -> &[u8] {
        let row_bytes = self.kind.bytes(self.columns);
        &self.bytes()[row * row_bytes..][..row_bytes]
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
    #[allow(unsafe_code)]
    pub fn release(&self) {
        #[cfg(unix)]
        if self.map.is_file && self.scatter.is_none() {
            // Reading a page also maps its neighbours, as far as a huge page away, even those already given back.
            const NEIGHBOURS_BYTES: usize = 2 << 20;
            let start = self.range.start.saturating_sub(NEIGHBOURS_BYTES);
            let end = self.map.memory.len().min(self.range.end + NEIGHBOURS_BYTES);
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the map is a read-only view of a file, so a dropped page comes back with the same bytes.
            let _ = unsafe { self.map.memory.unchecked_advise_range(advice, start, end - start) };
        }
    }
}

/// For a matrix of a [`Map::readable`] map. These leave the map untouched.
#[doc(hidden)]
impl Stored {
    /// Itself, or if it lies scattered, a copy in memory of its own.
    pub fn gathered(&self) -> Result<Self> {
        if self.scatter.is_none() {
            return Ok(self.clone());
        }
        let bytes = self.kind.bytes(self.rows * self.columns);
        let mut read = Ok(0);
        let map = Map::filled(bytes, |memory| read = self.read_into(memory));
        let map = map.map_err(|cause| Error::io(format!("{bytes} bytes of weights"), cause))?;
        read.and(Ok(Self { map, range: 0..bytes, scatter: None, ..self.clone() }))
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
            let out = &mut room[..self.kind.bytes(self.rows * self.columns)];
            return self.gather(scatter, out).and(Ok(out.len()));
        }
        let (own, rest) = room.split_at_mut(self.room_bytes());
        self.map.disk().read_sectors(self.range.clone(), own)?;
        Ok(self.range.len() + self.scales.as_ref().map_or(Ok(0), |scales| scales.read_into(rest))?)
    }

    /// [`Self::bytes`] and [`Self::scales`] in a room that it was read into.
    #[inline]
    pub fn within<'a>(&self, room: &'a [u8]) -> (&'a [u8], Option<BlockScales<'a>>) {
        let scales = self.scales.as_deref().map(|scales| BlockScales {
            kind: scales.kind,
            bytes: scales.within(&room[self.room_bytes()..]).0,
            across: scales.columns,
            first_row: 0,
        });
        (&room[self.range.start % SECTOR_BYTES..][..self.kind.bytes(self.rows * self.columns)], scales)
    }

    fn room_bytes(&self) -> usize {
        room_bytes(self.range.len() as u64) as usize
    }

    /// As [`Self::decode_row`], by way of `buffer`, for a matrix that has no scales.
    pub fn read_row(&self, row: usize, buffer: &mut [u8], values: &mut [f32]) -> Result<()> {
        let bytes = &mut buffer[..self.kind.bytes(self.columns)];
        self.map.read((self.range.start + row * bytes.len()) as u64, bytes)?;
        self.kind.decoder().expect("a map hands out only types that decode")(bytes, values);
        Ok(())
    }
}

impl fmt::Debug for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stored({} × {} {})", self.rows, self.columns, self.kind)
    }
}
