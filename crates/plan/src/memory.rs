//! The memory that this process could take without pushing anything into swap or being killed.

use std::fs;
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FreeMemory {
    /// File cache counts as free: the kernel gives it up on demand.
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
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "",
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        file_cache: ["inactive_file", "active_file"],
    },
    Hierarchy {
        controller: "memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        file_cache: ["total_inactive_file", "total_active_file"],
    },
];

impl FreeMemory {
    /// `None` where the system does not say, which is everywhere but Linux.
    pub fn now() -> Option<Self> {
        Self::under(Path::new("/"))
    }

    /// Reads `proc` and `sys/fs/cgroup` under `root`.
    pub fn under(root: &Path) -> Option<Self> {
        let host = figure(&fs::read_to_string(root.join("proc/meminfo")).ok()?, "MemAvailable:")?.saturating_mul(1024);
        let groups = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
        let tightest = HIERARCHIES.iter().filter_map(|hierarchy| hierarchy.room(root, &groups)).min();
        let tightest = tightest.filter(|&room| room < host);
        Some(Self { bytes: tightest.unwrap_or(host), by_cgroup: tightest.is_some() })
    }
}

impl Hierarchy {
    /// The least room in this process's group and those above it. In a container, only the top one may be visible.
    fn room(&self, root: &Path, groups: &str) -> Option<u64> {
        let own = groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == self.controller).then_some(path.trim_start_matches('/'))
        });
        let mount = root.join("sys/fs/cgroup").join(self.controller);
        Path::new(own.unwrap_or("")).ancestors().filter_map(|group| self.room_in(&mount.join(group))).min()
    }

    fn room_in(&self, group: &Path) -> Option<u64> {
        let number = |name: &str| fs::read_to_string(group.join(name)).ok()?.trim().parse::<u64>().ok();
        let limit = self.limits.iter().filter_map(|name| number(name)).min()?;
        let statistics = fs::read_to_string(group.join("memory.stat")).unwrap_or_default();
        let cache = self.file_cache.iter().filter_map(|key| figure(&statistics, key));
        Some(limit.saturating_sub(cache.fold(number(self.usage).unwrap_or(0), u64::saturating_sub)))
    }
}

/// The number on the line that starts with `key`.
fn figure(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}
