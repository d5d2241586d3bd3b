//! The memory nodes of a machine that has several. Only Linux is asked.

use std::io;
use std::ops::Range;
use std::path::Path;

/// Some memory, and the processors that are nearest to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub number: usize,
    pub processors: Vec<usize>,
}

/// The numbers in a list such as `0-3,8`.
pub(crate) fn listed(list: &str) -> impl Iterator<Item = usize> {
    let numbers = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(numbers).flatten()
}

impl Node {
    /// The nodes that have a processor which this thread may use. The list is empty if the user has chosen where memory goes,
    /// as with `numactl`.
    pub fn all() -> Vec<Self> {
        match calls::allowed_processors() {
            Some(allowed) if !calls::has_memory_policy() => {
                Self::under(Path::new("/sys/devices/system/node"), &allowed)
            }
            _ => Vec::new(),
        }
    }

    pub fn under(folder: &Path, allowed: &[usize]) -> Vec<Self> {
        let read = |name: &str| std::fs::read_to_string(folder.join(name)).unwrap_or_default();
        let node = |number| {
            let list = read(&format!("node{number}/cpulist"));
            Self { number, processors: listed(&list).filter(|processor| allowed.contains(processor)).collect() }
        };
        listed(&read("has_memory")).map(node).filter(|node| !node.processors.is_empty()).collect()
    }

    /// Keeps the calling thread on this node's processors.
    pub fn hold_thread(&self) -> io::Result<()> {
        calls::hold_thread(&self.processors)
    }

    /// Asks that pages at these addresses come from this node when they are first written, as long as it has any free.
    pub fn prefer_for(&self, addresses: Range<usize>) -> io::Result<()> {
        calls::prefer(self.number, addresses)
    }
}

#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
mod calls {
    use std::io;
    use std::ops::Range;

    use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
    use nix::unistd::Pid;

    const THIS_THREAD: Pid = Pid::from_raw(0);

    pub fn allowed_processors() -> Option<Vec<usize>> {
        let allowed = sched_getaffinity(THIS_THREAD).ok()?;
        Some((0..CpuSet::count()).filter(|&processor| allowed.is_set(processor) == Ok(true)).collect())
    }

    pub fn hold_thread(processors: &[usize]) -> io::Result<()> {
        let mut set = CpuSet::new();
        processors.iter().try_for_each(|&processor| set.set(processor))?;
        Ok(sched_setaffinity(THIS_THREAD, &set)?)
    }

    pub fn has_memory_policy() -> bool {
        let mut mode = libc::MPOL_DEFAULT;
        // SAFETY: with no mask and no address, the call writes only the mode.
        unsafe { libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, 0usize, 0usize, 0usize, 0usize) };
        mode != libc::MPOL_DEFAULT
    }

    pub fn prefer(node: usize, addresses: Range<usize>) -> io::Result<()> {
        const BITS: usize = usize::BITS as usize;
        let mut mask = vec![0usize; node / BITS + 1];
        mask[node / BITS] = 1 << (node % BITS);
        let mode = libc::MPOL_PREFERRED as usize;
        // Linux reads one bit fewer than it is told.
        let bits = mask.len() * BITS + 1;
        // SAFETY: the call reads the mask. It changes where pages come from, and never what they hold.
        let status = unsafe {
            libc::syscall(libc::SYS_mbind, addresses.start, addresses.len(), mode, mask.as_ptr(), bits, 0usize)
        };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

#[cfg(not(target_os = "linux"))]
mod calls {
    use std::io;

    pub fn allowed_processors() -> Option<Vec<usize>> {
        None
    }

    pub fn hold_thread(_: &[usize]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn has_memory_policy() -> bool {
        false
    }

    pub fn prefer(_: usize, _: std::ops::Range<usize>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
