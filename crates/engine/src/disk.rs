//! An engine's prefixes on disk. A file that cannot be written costs only a warning.

use std::path::{Path, PathBuf};

use tare_state::{Disk, Sequence, Trail};

use crate::error::Result;

pub(crate) struct DiskCache {
    disk: Disk,
    has_warned: bool,
}

impl DiskCache {
    pub fn open(folder: &Path, limit_bytes: u64, files: &[PathBuf], layout: &str) -> Result<Self> {
        let disk = Disk::open(folder, limit_bytes, files, layout).map_err(|cause| {
            std::io::Error::new(cause.kind(), format!("cannot keep prefixes in {}: {cause}", folder.display()))
        })?;
        Ok(Self { disk, has_warned: false })
    }

    pub fn trail(&mut self, sequence: &Sequence, salt: Option<&str>) -> Option<Trail> {
        self.disk.trail(sequence, salt)
    }

    pub fn restore(&mut self, trail: &Trail, sequence: &mut Sequence, tokens: &[u32]) -> Result<()> {
        Ok(self.disk.restore(trail, sequence, tokens)?)
    }

    pub fn keep_pages(&mut self, trail: &mut Trail, sequence: &Sequence) {
        let kept = self.disk.keep_pages(trail, sequence);
        self.warn(kept);
    }

    pub fn keep_state(&mut self, trail: &Trail, sequence: &Sequence) {
        let kept = self.disk.keep_state(trail, sequence);
        self.warn(kept);
    }

    pub fn keep_snapshots(&mut self, trail: &Trail, sequence: &Sequence) {
        let kept = self.disk.keep_snapshots(trail, sequence);
        self.warn(kept);
    }

    fn warn(&mut self, kept: candle_core::Result<()>) {
        if let Err(cause) = kept
            && !std::mem::replace(&mut self.has_warned, true)
        {
            log::warn!("a prefix could not be kept in {}: {cause}", self.disk.path().display());
        }
    }
}
