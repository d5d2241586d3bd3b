//! A model's file, read where asked and not mapped. What goes wrong with it is then an error, and not a signal.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use tare_hub::{Error, Result};

use crate::tensor::ModelFile;
use crate::weights::watch::WatchedFile;

/// A direct read's offset, length and address are all multiples of this.
pub const SECTOR_BYTES: usize = 4096;

/// The room for a direct read of so many bytes, wherever in a file they lie.
pub fn room_bytes(bytes: u64) -> u64 {
    bytes.saturating_add(SECTOR_BYTES as u64 - 1).div_ceil(SECTOR_BYTES as u64).saturating_mul(SECTOR_BYTES as u64)
}

#[derive(Clone)]
pub(crate) struct DiskFile {
    cached: Arc<WatchedFile>,
    /// The file, opened so that reads pass the system's cache by. `None` where that was not asked for, or the file system cannot.
    direct: Option<Arc<File>>,
}

impl DiskFile {
    pub fn open(file: &ModelFile) -> Result<Self> {
        let cached = WatchedFile::open(file.location.local()?).map_err(|cause| Error::io(&file.location, cause))?;
        if file.bytes != Some(cached.bytes()) {
            return Err(Error::invalid(&file.location, "the file changed size after its header was read"));
        }
        Ok(Self { cached: Arc::new(cached), direct: None })
    }

    /// `path` is where it was opened.
    pub fn with_direct_reads(&self, path: &Path) -> Self {
        #[repr(align(4096))]
        struct Sector([u8; SECTOR_BYTES]);

        // Some file systems take the flag, and then refuse every read.
        let direct =
            tare_system::open_uncached(path).ok().filter(|it| read_at(it, &mut Sector([0; SECTOR_BYTES]).0, 0).is_ok());
        Self { cached: self.cached.clone(), direct: direct.map(Arc::new) }
    }

    pub fn file(&self) -> &File {
        self.cached.file()
    }

    /// Fills `out`, through the system's cache.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.fill(self.cached.file(), offset, out.len(), out)
    }

    /// Reads the sectors that hold `range` to the start of `room`, which is aligned to one.
    pub fn read_sectors(&self, range: Range<usize>, room: &mut [u8]) -> Result<()> {
        let start = range.start - range.start % SECTOR_BYTES;
        let needed = range.end - start;
        let file = self.direct.as_deref().unwrap_or(self.cached.file());
        self.fill(file, start, needed, &mut room[..needed.next_multiple_of(SECTOR_BYTES)])
    }

    /// The file may end inside `out`, after the bytes that are needed.
    fn fill(&self, file: &File, offset: usize, needed: usize, out: &mut [u8]) -> Result<()> {
        let mut done = 0;
        let read = loop {
            match read_at(file, &mut out[done..], (offset + done) as u64) {
                Ok(count) if done + count >= needed => break Ok(()),
                Ok(0) => break Err(ErrorKind::UnexpectedEof.into()),
                Ok(count) => done += count,
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) => break Err(cause),
            }
        };
        self.cached.check()?;
        read.map_err(|cause| Error::io(self.cached.name(), cause))
    }
}

fn read_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::read_at(file, out, offset);
    #[cfg(windows)]
    return std::os::windows::fs::FileExt::seek_read(file, out, offset);
}
