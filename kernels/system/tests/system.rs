use std::hint::black_box;

use tare_system::{available_bytes, cores_to_use, peak_bytes, resident_bytes};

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
