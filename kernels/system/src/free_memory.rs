//! The memory that this process could take without pushing anything into swap or being killed.

use std::fs;
use std::path::Path;

use crate::cgroup::{groups, number};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FreeMemory {
    /// File cache counts as free, since the kernel gives it up on demand, unless a process has it mapped: that may be
    /// a running model's weights.
    pub bytes: u64,
    /// A control group's limit, not the machine's memory, sets the figure.
    pub by_cgroup: bool,
}

/// Where one version of control groups keeps its figures.
struct Hierarchy {
    controller: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    file_cache: [&'static str; 2],
    mapped: &'static str,
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "",
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        file_cache: ["inactive_file", "active_file"],
        mapped: "file_mapped",
    },
    Hierarchy {
        controller: "memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        file_cache: ["total_inactive_file", "total_active_file"],
        mapped: "total_mapped_file",
    },
];

impl FreeMemory {
    /// `None` where the system does not say, which is everywhere but Linux, macOS and Windows.
    pub fn now() -> Option<Self> {
        if cfg!(target_os = "linux") {
            return Self::under(Path::new("/"));
        }
        crate::system::available_bytes().map(|bytes| Self { bytes, by_cgroup: false })
    }

    /// Reads `proc` and `sys/fs/cgroup` under `root`.
    pub fn under(root: &Path) -> Option<Self> {
        let meminfo = fs::read_to_string(root.join("proc/meminfo")).ok()?;
        let bytes = |key| figure(&meminfo, key).map(|kib| kib.saturating_mul(1024));
        // The mapped pages include shared memory, which is not available in the first place.
        let file_cache =
            bytes("Active(file):").zip(bytes("Inactive(file):")).map(|(hot, cold)| hot.saturating_add(cold));
        let mapped = bytes("Mapped:").unwrap_or(0).min(file_cache.unwrap_or(u64::MAX));
        let host = bytes("MemAvailable:")?.saturating_sub(mapped);
        let tightest = HIERARCHIES.iter().filter_map(|hierarchy| hierarchy.room(root)).min();
        let tightest = tightest.filter(|&room| room < host);
        Some(Self { bytes: tightest.unwrap_or(host), by_cgroup: tightest.is_some() })
    }
}

impl Hierarchy {
    /// The least room in this process's group and those above it.
    fn room(&self, root: &Path) -> Option<u64> {
        groups(root, self.controller).iter().filter_map(|group| self.room_in(group)).min()
    }

    fn room_in(&self, group: &Path) -> Option<u64> {
        let limit = self.limits.iter().filter_map(|name| number(&group.join(name))).min()?;
        let statistics = fs::read_to_string(group.join("memory.stat")).unwrap_or_default();
        let cache = self.file_cache.iter().filter_map(|key| figure(&statistics, key)).fold(0, u64::saturating_add);
        let unmapped = cache.saturating_sub(figure(&statistics, self.mapped).unwrap_or(0));
        Some(limit.saturating_sub(number(&group.join(self.usage)).unwrap_or(0).saturating_sub(unmapped)))
    }
}

/// The number on the line that starts with `key`.
fn figure(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}
