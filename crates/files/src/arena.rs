//! One mapping that no file backs, cut into rooms that each have an owner.

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};

/// Its pages become resident as they are written: huge ones where the system has them, since weights are read faster from
/// those.
pub(crate) fn anonymous(bytes: usize) -> io::Result<MmapMut> {
    let memory = MmapMut::map_anon(bytes)?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

pub struct Arena {
    memory: Arc<MmapRaw>,
    taken_bytes: usize,
}

/// Bytes of an [`Arena`] that no other room has.
pub struct Room {
    memory: Arc<MmapRaw>,
    range: Range<usize>,
}

impl Arena {
    pub fn new(bytes: usize) -> io::Result<Self> {
        Ok(Self { memory: Arc::new(anonymous(bytes)?.into()), taken_bytes: 0 })
    }

    /// The next bytes. A room is aligned to a sector if those before it are whole sectors.
    pub fn take(&mut self, bytes: usize) -> Room {
        assert!(bytes <= self.memory.len() - self.taken_bytes, "the plan sized this arena");
        let start = self.taken_bytes;
        self.taken_bytes += bytes;
        Room { memory: self.memory.clone(), range: start..self.taken_bytes }
    }
}

#[allow(unsafe_code)]
impl Deref for Room {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is inside the mapping, which this keeps alive, and only this room reaches those bytes.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().add(self.range.start), self.range.len()) }
    }
}

#[allow(unsafe_code)]
impl DerefMut for Room {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above; the mapping is writable, and the room is borrowed uniquely.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_mut_ptr().add(self.range.start), self.range.len()) }
    }
}
