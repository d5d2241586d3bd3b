//! One mapping that no file backs, cut into rooms that each have an owner.

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::{MmapMut, MmapRaw};

/// Memory whose pages become resident as they are written. They are huge pages where the system has them, since weights are
/// read faster from those.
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

/// An [`Arena`]'s first rooms, once they have been filled and given up. From then on anyone may read them.
pub struct Finished {
    memory: Arc<MmapRaw>,
    bytes: AtomicUsize,
}

impl Arena {
    pub fn new(bytes: usize) -> io::Result<Self> {
        Ok(Self { memory: Arc::new(anonymous(bytes)?.into()), taken_bytes: 0 })
    }

    pub fn address(&self) -> usize {
        self.memory.as_ptr().addr()
    }

    /// The arena's list of finished rooms, which starts empty.
    pub fn finished(&self) -> Finished {
        Finished { memory: self.memory.clone(), bytes: AtomicUsize::new(0) }
    }

    /// The next bytes. A room is aligned to a sector if those before it are whole sectors.
    pub fn take(&mut self, bytes: usize) -> Room {
        assert!(bytes <= self.memory.len() - self.taken_bytes, "the plan sized this arena");
        let start = self.taken_bytes;
        self.taken_bytes += bytes;
        Room { memory: self.memory.clone(), range: start..self.taken_bytes }
    }
}

impl Finished {
    /// Rooms come in the order in which they were taken.
    pub fn add(&self, Room { memory, range }: Room) {
        assert!(Arc::ptr_eq(&memory, &self.memory), "the room is of another arena");
        let added = self.bytes.compare_exchange(range.start, range.end, Ordering::Release, Ordering::Relaxed);
        assert!(added.is_ok(), "the room is not the next");
    }

    #[allow(unsafe_code)]
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: these bytes are inside the mapping, which this keeps alive. They are those of rooms that `add` has
        // consumed, so nothing can write them again, and the acquiring load sees what was written before.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr(), self.bytes.load(Ordering::Acquire)) }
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
