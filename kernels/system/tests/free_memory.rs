use std::fs;

use tare_system::FreeMemory;

const GIB: u64 = 1 << 30;

/// A host with 60 GiB available, and these files under `/sys/fs/cgroup`.
fn system(groups: &str, files: &[(&str, String)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| {
        fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
        fs::write(root.path().join(name), format!("{text}\n")).unwrap();
    };
    write("proc/meminfo", "MemTotal:       67108864 kB\nMemFree:         1048576 kB\nMemAvailable:   62914560 kB");
    write("proc/self/cgroup", groups);
    files.iter().for_each(|(name, text)| write(&format!("sys/fs/cgroup/{name}"), text));
    root
}

fn free(groups: &str, files: &[(&str, String)]) -> FreeMemory {
    FreeMemory::under(system(groups, files).path()).unwrap()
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

#[test]
fn another_models_mapped_weights_are_not_free() {
    let statistics = format!("inactive_file {}\nactive_file {}\nfile_mapped {}", 2 * GIB, 4 * GIB, 5 * GIB);
    let group =
        [("memory.max", (8 * GIB).to_string()), ("memory.current", (7 * GIB).to_string()), ("memory.stat", statistics)];
    assert_eq!(free("0::/", &group).bytes, 2 * GIB);

    let root = system("0::/", &[]);
    let meminfo = "MemAvailable: 9000 kB\nActive(file): 5000 kB\nInactive(file): 1000 kB\nMapped: 4000 kB\n";
    fs::write(root.path().join("proc/meminfo"), meminfo).unwrap();
    assert_eq!(FreeMemory::under(root.path()).unwrap().bytes, 5000 * 1024);
}

#[test]
fn a_cpu_quota_on_any_group_above_counts() {
    let quota = |groups, files: &[(&str, &str)]| {
        let files: Vec<_> = files.iter().map(|&(name, text)| (name, text.into())).collect();
        tare_system::cpu_quota(system(groups, &files).path())
    };
    assert_eq!(quota("0::/a/b", &[("a/cpu.max", "250000 100000"), ("a/b/cpu.max", "max 100000")]), Some(3));
    assert_eq!(quota("0::/a/b", &[("a/b/cpu.max", "max 100000")]), None);
    let first = [
        ("cpu/a/cpu.cfs_quota_us", "50000"),
        ("cpu/a/cpu.cfs_period_us", "100000"),
        ("cpu/a/b/cpu.cfs_quota_us", "-1"),
    ];
    assert_eq!(quota("3:cpu,cpuacct:/a/b", &first), Some(1));
}
