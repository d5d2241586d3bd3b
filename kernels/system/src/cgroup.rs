//! Linux's control groups. A limit on any group above this process's own holds for it too.

use std::fs;
use std::path::{Path, PathBuf};

/// The folders of this process's group and of those above it, under `root`. In a container, only the top one may be
/// visible. Version 2 has one hierarchy, whose `controller` is empty.
pub(crate) fn groups(root: &Path, controller: &str) -> Vec<PathBuf> {
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let own = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|name| name == controller).then_some(path.trim_start_matches('/'))
    });
    let mount = root.join("sys/fs/cgroup").join(controller);
    Path::new(own.unwrap_or("")).ancestors().map(|group| mount.join(group)).collect()
}

/// The first number in a file.
pub(crate) fn number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.split_whitespace().next()?.parse().ok()
}

/// The processors that the tightest quota pays for, rounded up, read from `proc` and `sys/fs/cgroup` under `root`.
pub fn cpu_quota(root: &Path) -> Option<usize> {
    let second = groups(root, "").into_iter().filter_map(|group| {
        let text = fs::read_to_string(group.join("cpu.max")).ok()?;
        let (quota, period) = text.trim().split_once(' ')?;
        quota.parse().ok().zip(period.parse().ok())
    });
    let first = groups(root, "cpu")
        .into_iter()
        .filter_map(|group| number(&group.join("cpu.cfs_quota_us")).zip(number(&group.join("cpu.cfs_period_us"))));
    second.chain(first).map(|(quota, period): (u64, u64)| quota.div_ceil(period.max(1)).max(1) as usize).min()
}
