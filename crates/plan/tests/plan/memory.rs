use std::fs;

use tare_plan::FreeMemory;

const GIB: u64 = 1 << 30;

/// A host with 60 GiB available, and these files under `/sys/fs/cgroup`.
fn free(groups: &str, files: &[(&str, String)]) -> FreeMemory {
    let root = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| {
        fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
        fs::write(root.path().join(name), format!("{text}\n")).unwrap();
    };
    write("proc/meminfo", "MemTotal:       67108864 kB\nMemFree:         1048576 kB\nMemAvailable:   62914560 kB");
    write("proc/self/cgroup", groups);
    files.iter().for_each(|(name, text)| write(&format!("sys/fs/cgroup/{name}"), text));
    FreeMemory::under(root.path()).unwrap()
}

#[test]
fn a_cgroups_file_cache_counts_as_free_in_either_version() {
    let (limit, used) = ((8 * GIB).to_string(), (7 * GIB).to_string());
    let second = [
        ("pod/memory.max", limit.clone()),
        ("pod/memory.current", used.clone()),
        ("pod/memory.stat", format!("anon {GIB}\ninactive_file {}", 6 * GIB)),
        ("pod/app/memory.max", "max".into()),
    ];
    let first = [
        ("memory/memory.limit_in_bytes", limit),
        ("memory/memory.usage_in_bytes", used),
        ("memory/memory.stat", format!("inactive_file 0\ntotal_inactive_file {}", 6 * GIB)),
    ];
    let expected = FreeMemory { bytes: 7 * GIB, by_cgroup: true };
    assert_eq!(free("0::/pod/app", &second), expected);
    assert_eq!(free("5:cpu:/\n4:memory:/docker/not-mounted", &first), expected);
}

#[test]
fn without_a_tighter_limit_the_host_decides() {
    let expected = FreeMemory { bytes: 60 * GIB, by_cgroup: false };
    assert_eq!(free("0::/", &[("memory.max", "max".into())]), expected);
    assert_eq!(free("4:memory:/", &[("memory/memory.limit_in_bytes", "9223372036854771712".into())]), expected);
}
