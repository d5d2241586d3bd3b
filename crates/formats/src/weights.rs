//! A model's tensors, left where they lie in memory-mapped files.

use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use memmap2::{Mmap, MmapMut};
use tare_quant::{BlockScales, BlockType};

use crate::decoder::Slot;
use crate::error::{Error, Result};
use crate::random::Filler;
use crate::runnable::Share;
use crate::source::no_weights;
use crate::spec::{Format, ModelFile, Spec};
use crate::tensor::Tensor;

pub struct Weights {
    spec: Spec,
    maps: Vec<Arc<Mmap>>,
    from_files: bool,
}

/// One matrix or vector in its stored type. It keeps its file mapped.
#[derive(Clone)]
pub struct Stored {
    pub kind: BlockType,
    pub rows: usize,
    pub columns: usize,
    map: Arc<Mmap>,
    range: Range<usize>,
    from_file: bool,
    scales: Option<Arc<Stored>>,
}

impl Stored {
    /// Whole blocks, row after row. A file may put them at any address: do not assume alignment.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.map[self.range.clone()]
    }

    /// What an FP8 matrix's values are multiplied by.
    #[inline]
    pub fn scales(&self) -> Option<BlockScales<'_>> {
        let scales = self.scales.as_deref()?;
        Some(BlockScales { kind: scales.kind, bytes: scales.bytes(), across: scales.columns, first_row: 0 })
    }

    pub fn row(&self, row: usize) -> &[u8] {
        let row_bytes = self.kind.bytes(self.columns);
        &self.bytes()[row * row_bytes..][..row_bytes]
    }

    pub fn decode_row(&self, row: usize, values: &mut [f32]) {
        self.kind.decoder().expect("`Weights` hands out only types that decode")(self.row(row), values);
        if let Some(scales) = self.scales() {
            scales.apply(row, values);
        }
    }

    /// Makes its pages resident now, rather than at the first token that reads each.
    pub fn populate(&self) {
        populate(&self.map, self.range.clone());
    }

    /// Gives a file's pages back to the system, once a copy has been made elsewhere. They return if they are read.
    #[allow(unsafe_code)]
    pub fn release(&self) {
        #[cfg(unix)]
        if self.from_file {
            // Reading a page also maps its neighbours, as far as a huge page away, even those already given back.
            const NEIGHBOURS_BYTES: usize = 2 << 20;
            let start = self.range.start.saturating_sub(NEIGHBOURS_BYTES);
            let end = self.map.len().min(self.range.end + NEIGHBOURS_BYTES);
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the map is a read-only view of a file, so a dropped page comes back with the same bytes.
            let _ = unsafe { self.map.unchecked_advise_range(advice, start, end - start) };
        }
    }
}

impl fmt::Debug for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stored({} × {} {})", self.rows, self.columns, self.kind)
    }
}

impl Weights {
    /// Maps a local model's files, and reads none of their pages.
    pub fn map(spec: &Spec) -> Result<Self> {
        if spec.format == Format::Config {
            return Err(no_weights(&spec.origin));
        }
        let maps = spec.files.iter().map(map_file).collect::<Result<_>>()?;
        Ok(Self { spec: spec.clone(), maps, from_files: true })
    }

    /// Random weights in the shapes and types of a runnable `spec`, which may be a config or a remote header.
    /// They are held in memory, and no file backs them.
    pub fn random(spec: &Spec) -> Result<Self> {
        let mut filler = Filler::new(spec.decoder()?.hidden);
        let (mut tensors, mut end) = (Vec::new(), 0);
        for tensor in spec.tensors.iter().filter(|tensor| tensor.role.is_resident()) {
            tensors.push(Tensor { file: 0, offset: end, ..tensor.clone() });
            end = (end + tensor.bytes).next_multiple_of(64);
        }
        let failed = |cause| Error::io(format!("{end} bytes of random weights for {}", spec.name), cause);
        let mut memory = MmapMut::map_anon(end as usize).map_err(failed)?;
        for tensor in &tensors {
            if let Some(kind) = tensor.kind.block() {
                filler.fill(tensor, kind, &mut memory[tensor.offset as usize..][..tensor.bytes as usize]);
            }
        }
        let mut spec = spec.clone();
        spec.set_tensors(tensors)?;
        Ok(Self { spec, maps: vec![Arc::new(memory.make_read_only().map_err(failed)?)], from_files: false })
    }

    pub fn get(&self, slot: Slot) -> Result<Stored> {
        let absent = || Error::invalid(&self.spec.origin, format!("tensor `{}` is missing", self.spec.slot_name(slot)));
        let share = self.spec.share(slot).ok_or_else(absent)?;
        let scales = self.spec.scales(share.tensor)?.map(|tensor| self.stored(Share { tensor, index: 0, of: 1 }));
        Ok(Stored { scales: scales.transpose()?.map(Arc::new), ..self.stored(share)? })
    }

    fn stored(&self, Share { tensor, index, of }: Share) -> Result<Stored> {
        let origin = &self.spec.origin;
        let unusable = || Error::unsupported(origin, format!("tensor `{}` is {}", tensor.name, tensor.kind));
        let kind = tensor.kind.block().filter(|kind| kind.decoder().is_some()).ok_or_else(unusable)?;
        let columns = tensor.shape.last().copied().unwrap_or(1);
        let rows = tensor.values().checked_div(columns).unwrap_or(0) / of;
        let bytes = kind.checked_bytes(rows * columns).ok_or_else(unusable)?;
        let start = tensor.offset + index * bytes;
        let Some(map) = self.maps.get(tensor.file).filter(|map| start + bytes <= map.len() as u64) else {
            return Err(Error::invalid(origin, format!("tensor `{}` lies outside its file", tensor.name)));
        };
        let range = start as usize..(start + bytes) as usize;
        Ok(Stored {
            kind,
            rows: rows as usize,
            columns: columns as usize,
            map: map.clone(),
            range,
            from_file: self.from_files,
            scales: None,
        })
    }

    /// Makes the tensors that the decoder uses resident now, rather than at the first token that reads each page.
    ///
    /// What is not cached yet comes in huge pages, which scattered experts are read faster from. The advice is then
    /// withdrawn, since a model that has to page should not read two megabytes at every miss.
    pub fn populate(&self) {
        // The read-ahead that the header started would run on through the file in small pages, so its reach goes last.
        const READ_AHEAD_BYTES: usize = 64 << 20;
        #[cfg(target_os = "linux")]
        self.advise(memmap2::Advice::HugePage);
        for part in [READ_AHEAD_BYTES..usize::MAX, 0..READ_AHEAD_BYTES] {
            for tensor in self.spec.tensors.iter().filter(|tensor| tensor.role.is_resident()) {
                let range =
                    part.start.max(tensor.offset as usize)..part.end.min((tensor.offset + tensor.bytes) as usize);
                if let Some(map) = self.maps.get(tensor.file).filter(|map| !range.is_empty() && range.end <= map.len())
                {
                    populate(map, range);
                }
            }
        }
        #[cfg(target_os = "linux")]
        self.advise(memmap2::Advice::NoHugePage);
    }

    #[cfg(target_os = "linux")]
    fn advise(&self, advice: memmap2::Advice) {
        for map in &self.maps {
            let _ = map.advise(advice);
        }
    }
}

/// A kernel that refuses the advice brings the pages in on demand instead.
fn populate(map: &Mmap, range: Range<usize>) {
    #[cfg(target_os = "linux")]
    let _ = map.advise_range(memmap2::Advice::PopulateRead, range.start, range.len());
    #[cfg(all(unix, not(target_os = "linux")))]
    let _ = map.advise_range(memmap2::Advice::WillNeed, range.start, range.len());
}

#[allow(unsafe_code)]
fn map_file(file: &ModelFile) -> Result<Arc<Mmap>> {
    let failed = |cause| Error::io(&file.location, cause);
    let handle = File::open(file.location.local()?).map_err(failed)?;
    // SAFETY: the map is read-only, and its bytes are only ever read as plain numbers, so no content is invalid.
    // What no mapping can rule out is another process rewriting or shortening the file; see `lost_file`.
    let map = Arc::new(unsafe { Mmap::map(&handle) }.map_err(failed)?);
    if file.bytes != Some(map.len() as u64) {
        return Err(Error::invalid(&file.location, "the file changed size after its header was read"));
    }
    crate::lost_file::watch(&map, &file.location.to_string());
    Ok(map)
}
