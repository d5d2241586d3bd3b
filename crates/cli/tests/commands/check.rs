use std::collections::BTreeSet;

use serde_json::Value;

use crate::{command, finish, json, refuses};

#[test]
fn every_kernel_of_this_processor_matches_and_the_peak_is_under_the_plan() {
    let report = json(&["check", "--device", "cpu"]);
    let comparisons = report["comparisons"].as_array().unwrap();
    assert!(comparisons.iter().all(|it| it["error"].as_f64() <= it["limit"].as_f64() && it["failure"] == Value::Null));
    let kernels = BTreeSet::from_iter(comparisons.iter().map(|it| it["kernel"].as_str().unwrap()));
    let full_size = &report["full_size"];
    assert!(kernels.contains("scalar") && kernels.contains(full_size["kernel"].as_str().unwrap()), "{kernels:?}");
    let [peak, planned] = ["peak_rss_bytes", "planned_bytes"].map(|key| full_size[key].as_u64().unwrap());
    assert!(390_000_000 < peak && peak <= planned, "{full_size}");
}

/// The fault is planted in what the process may have: it has too few addresses for the model of a real size.
#[cfg(target_os = "linux")]
#[test]
fn a_failure_is_named_in_the_report_and_exits_1() {
    let mut limited = std::process::Command::new("sh");
    limited.args(["-c", "ulimit -v 380000; exec \"$@\"", "sh"]).arg(command(&[]).get_program());
    let ran = finish(limited.args(["check", "--kernel", "reference", "-t", "1"]).env("RAYON_NUM_THREADS", "1"));
    assert_eq!(ran.status, Some(1), "{ran:?}");
    assert!(ran.stdout.contains("MISMATCH at full size") && ran.stdout.contains("The check FAILED"), "{ran:?}");
}

#[test]
fn a_device_that_is_missing_is_bad_usage() {
    refuses(&["check", "--device", "cuda:99"], &["cuda:99"]);
}
