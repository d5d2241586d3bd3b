use std::hint::black_box;

use tare_system::{Node, available_bytes, cores_to_use, peak_bytes, resident_bytes};

#[test]
fn the_peak_keeps_memory_that_has_been_given_back() {
    const BYTES: u64 = 100 << 20;
    let before = resident_bytes().unwrap();
    let held = black_box(vec![1u8; BYTES as usize]);
    assert!((BYTES * 9 / 10..BYTES * 3 / 2).contains(&(resident_bytes().unwrap() - before)));
    drop(held);
    assert!(peak_bytes().unwrap() > before + BYTES * 9 / 10 && available_bytes().unwrap() > BYTES);
}

#[test]
fn slow_cores_are_left_idle_unless_they_are_nearly_all() {
    // With none; Apple's M1 and M4; Intel's i9-13900K and i7-1255U.
    for (physical, slow, threads) in
        [(1, 0, 1), (16, 0, 16), (8, 4, 4), (10, 6, 4), (24, 16, 8), (10, 8, 10), (2, 5, 2)]
    {
        assert_eq!(cores_to_use(physical, slow), threads);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn linux_names_its_slow_cores_by_kind_or_by_capacity() {
    let slow = |files: &[(&str, &str)]| {
        let devices = tempfile::tempdir().unwrap();
        for (path, text) in files.iter().map(|(name, text)| (devices.path().join(name), text)) {
            std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(&path, text)).unwrap();
        }
        tare_system::slow_cores_under(devices.path())
    };
    assert_eq!(slow(&[]), 0);
    assert_eq!(slow(&[("cpu_core/cpus", "0-11\n"), ("cpu_atom/cpus", "12-19,22\n")]), 9);
    let names = [0, 1, 2, 3].map(|cpu| format!("system/cpu/cpu{cpu}/cpu_capacity"));
    assert_eq!(slow(&[(&names[0], "414\n"), (&names[1], "414\n"), (&names[2], "870\n"), (&names[3], "1024\n")]), 2);
}

#[test]
fn nodes_have_memory_and_a_processor_that_may_be_used() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("has_memory"), "0,2-4\n").unwrap();
    // The second has no memory, the fourth no processor that is allowed, and the fifth none at all.
    for (number, processors) in ["0-1,8\n", "2-3\n", "4-5,9\n", "6\n", "\n"].into_iter().enumerate() {
        let node = folder.path().join(format!("node{number}"));
        std::fs::create_dir(&node).and_then(|()| std::fs::write(node.join("cpulist"), processors)).unwrap();
    }
    let wanted = [(0, vec![1, 8]), (2, vec![4, 5])].map(|(number, processors)| Node { number, processors });
    assert_eq!(Node::under(folder.path(), &[1, 2, 3, 4, 5, 8]), wanted);
}

#[cfg(target_os = "linux")]
#[test]
fn linux_reports_the_thread_and_the_pages_where_they_were_put() {
    let Some(mut node) = Node::all().pop() else { return eprintln!("skipped: this system lists no memory node") };
    node.processors.truncate(1);
    node.hold_thread().unwrap();
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    assert!(status.contains(&format!("Cpus_allowed_list:\t{}\n", node.processors[0])), "{status}");

    let memory = vec![0u8; 8 << 20];
    let start = memory.as_ptr().addr().next_multiple_of(2 << 20);
    match node.prefer_for(start..start + (2 << 20)) {
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => return eprintln!("skipped: {error}"),
        outcome => outcome.unwrap(),
    }
    let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
    assert!(maps.contains(&format!("{start:x} prefer:{}", node.number)), "{maps}");
}
