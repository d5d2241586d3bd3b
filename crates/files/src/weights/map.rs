//! Where a model's bytes are: in a memory-mapped file, in memory of the process's own, or nowhere until they are read.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use memmap2::Mmap;
use tare_hub::{Error, Result};

use crate::tensor::ModelFile;
use crate::weights::disk::DiskFile;
use crate::weights::{arena, lost_file};

/// Fills a buffer with the bytes from an offset on.
type Generator = dyn Fn(usize, &mut [u8]) -> Result<()> + Send + Sync;

/// Cloning is cheap.
#[derive(Clone)]
pub struct Map {
    memory: Arc<Mmap>,
    /// The file, if there is one, for what is read and not taken from the map.
    disk: Option<Arc<DiskFile>>,
    /// What makes the bytes, and how many it makes. `memory` is then empty.
    generator: Option<(Arc<Generator>, usize)>,
}

impl Map {
    /// Reads none of the file's pages.
    #[allow(unsafe_code)]
    pub fn of(file: &ModelFile) -> Result<Self> {
        let failed = |cause| Error::io(&file.location, cause);
        let disk = DiskFile::open(file)?;
        // SAFETY: the map is read-only, and its bytes are only ever read as plain numbers, so no content is invalid.
        // What no mapping can rule out is another process rewriting or shortening the file; see `lost_file`.
        let memory = Arc::new(unsafe { Mmap::map(disk.file()) }.map_err(failed)?);
        if file.bytes != Some(memory.len() as u64) {
            return Err(Error::invalid(&file.location, "the file changed size after its header was read"));
        }
        lost_file::watch(&memory, &file.location.to_string());
        Ok(Self { memory, disk: Some(Arc::new(disk)), generator: None })
    }

    /// A clone of this map of `file`, for which [`crate::Stored::read_into`] passes the system's cache by.
    pub fn with_direct_reads(&self, file: &ModelFile) -> Result<Self> {
        let path = file.location.local()?;
        Ok(Self { disk: self.disk.as_ref().map(|disk| Arc::new(disk.with_direct_reads(path))), ..self.clone() })
    }

    /// Fills `out` without touching a mapped file's pages.
    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        match (&self.disk, &self.generator) {
            (Some(disk), _) => return disk.read(offset as usize, out),
            (None, Some((generate, _))) => generate(offset as usize, out)?,
            (None, None) => out.copy_from_slice(&self.memory[offset as usize..][..out.len()]),
        }
        Ok(())
    }

    pub(crate) fn disk(&self) -> &DiskFile {
        self.disk.as_deref().expect("only a file is streamed")
    }

    /// Memory that no file backs, as `fill` leaves it.
    pub fn filled(bytes: usize, fill: impl FnOnce(&mut [u8])) -> io::Result<Self> {
        let mut memory = arena::anonymous(bytes)?;
        fill(&mut memory);
        Ok(Self { memory: Arc::new(memory.make_read_only()?), disk: None, generator: None })
    }

    /// Bytes that take no memory, since `generate` makes them each time that they are read.
    pub fn generated(
        bytes: usize,
        generate: impl Fn(usize, &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> io::Result<Self> {
        Ok(Self { generator: Some((Arc::new(generate), bytes)), ..Self::filled(0, |_| {})? })
    }

    pub fn is_generated(&self) -> bool {
        self.generator.is_some()
    }

    pub(crate) fn len(&self) -> usize {
        self.generator.as_ref().map_or(self.memory.len(), |(_, bytes)| *bytes)
    }

    #[inline]
    pub(crate) fn memory(&self) -> &[u8] {
        &self.memory
    }

    /// A number that this map shares with its clones, and with no other map.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.memory).addr()
    }

    pub fn is_file(&self) -> bool {
        self.disk.is_some()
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

    /// Gives a file's pages back to the system. They return if they are read.
    #[allow(unsafe_code)]
    #[cfg_attr(not(unix), allow(unused_variables))]
    pub(crate) fn release(&self, range: Range<usize>) {
        #[cfg(unix)]
        if self.is_file() && !range.is_empty() {
            // Reading a page also maps its neighbours, as far as a huge page away, even those already given back.
            const NEIGHBOURS_BYTES: usize = 2 << 20;
            let start = range.start.saturating_sub(NEIGHBOURS_BYTES);
            let end = self.memory.len().min(range.end + NEIGHBOURS_BYTES);
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the map is a read-only view of a file, so a dropped page comes back with the same bytes.
            let _ = unsafe { self.memory.unchecked_advise_range(advice, start, end - start) };
        }
    }

    /// Whether what is read from now on comes in huge pages. Only Linux takes the advice.
    #[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
    pub fn use_huge_pages(&self, wanted: bool) {
        #[cfg(target_os = "linux")]
        let _ = self.memory.advise(if wanted { memmap2::Advice::HugePage } else { memmap2::Advice::NoHugePage });
    }
}
