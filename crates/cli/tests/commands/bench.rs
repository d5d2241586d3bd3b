use std::collections::HashSet;

use serde_json::Value;

use crate::{json, name, refuses, succeeds};

#[test]
fn dense_stands_beside_moe() {
    let rows = json(&["bench", "dense", "moe-tied", "-p", "8", "-n", "4", "-d", "5", "-r", "2", "-t", "1"]);
    let [dense, moe] = &rows.as_array().unwrap()[..] else { panic!("{rows}") };
    for (row, model) in [(dense, "dense"), (moe, "moe-tied")] {
        assert_eq!((&row["model"], &row["threads"]), (&model.into(), &1.into()));
        assert!(
            ["prefill_tokens_per_s", "decode_tokens_per_s", "first_token_s"]
                .iter()
                .all(|key| row[key].as_f64() > Some(0.0))
        );
        assert!(
            ["read_bytes_per_token", "planned_bytes", "peak_rss_bytes"].iter().all(|key| row[key].as_u64() > Some(0))
        );
    }
    // The embedding and the final norm, then two layers of attention with its four norms.
    let shared = 320 * 64 + 64 + 2 * (2 * 64 * 128 + 2 * 64 * 64 + 2 * 32 + 2 * 64);
    let expert = 3 * 64 * 32;
    assert_eq!([&dense["total_parameters"], &dense["active_parameters"]], [shared + 2 * 3 * 64 * 96; 2]);
    assert_eq!(
        [&moe["total_parameters"], &moe["active_parameters"]],
        [4, 2].map(|n| shared + 2 * (4 * 64 + n * expert))
    );

    let table = succeeds(&["bench", "-p", "2", "-n", "2", "--", "dense", "moe-tied"]).stdout;
    assert!(table.lines().any(|line| line.starts_with("moe-tied") && line.contains("119,744")), "{table}");
}

#[test]
fn zero_skips_a_phase() {
    let row = &json(&["bench", "dense", "-p", "0", "-n", "2"])[0];
    assert!(row["prefill_tokens_per_s"].is_null() && row["decode_tokens_per_s"].is_f64());
    let row = &json(&["bench", "dense", "-p", "0", "-n", "0"])[0];
    assert!(row["decode_tokens_per_s"].is_null() && row["first_token_s"].is_f64());
}

#[test]
fn a_run_that_cannot_be_timed_is_refused() {
    refuses(&["bench", "dense", "-p", "60", "-n", "1", "-d", "5", "-c", "64"], &["65", "64"]);
    refuses(&["bench", "dense", "./absent.gguf", "-p", "1", "-n", "1"], &["absent.gguf"]);
}

#[test]
fn lists_give_a_row_for_each_combination_and_they_take_turns() {
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("speed.svg");
    let lists = ["-d", "0,150", "--kv", "f16,s4", "-t", "1,2", "--batch", "1,3"];
    let ran =
        succeeds(&[&["bench", "dense", "-p", "4", "-n", "2", "--json", "--plot", name(&plot)], &lists[..]].concat());
    let rows: Vec<Value> = serde_json::from_str(&ran.stdout).unwrap();
    let settings = |row: &Value| ["kv", "threads", "batch", "depth"].map(|key| row[key].to_string()).join(" ");
    assert_eq!(rows.iter().map(settings).collect::<HashSet<_>>().len(), 16);
    assert_eq!([0, 15].map(|index| settings(&rows[index])), ["\"f16\" 1 1 0", "\"s4\" 2 3 150"]);
    for row in &rows {
        let samples = row["samples"].as_array().unwrap();
        let mut rates = Vec::from_iter(samples.iter().map(|sample| sample["decode_tokens_per_s"].as_f64().unwrap()));
        rates.sort_by(f64::total_cmp);
        assert_eq!((rates.len(), &row["decode_tokens_per_s"]), (3, &rates[1].into()));
        assert!(
            row["quant"] == "BF16" && row["random_weights"] == false && row["version"] == env!("CARGO_PKG_VERSION")
        );
    }
    assert!(ran.stderr.find("turn 1 of 3, row 16").unwrap() < ran.stderr.find("turn 2 of 3, row 1 ").unwrap());
    let svg = std::fs::read_to_string(plot).unwrap();
    for words in ["already in the cache", "dense, BF16, cache s4, threads 2, batch 3", "own weights"] {
        assert!(svg.contains(words), "{words}: {svg}");
    }
    refuses(&["run", "dense", "Hi", "-t", "1,2"], &["only `tare bench`"]);
}

#[test]
fn the_table_says_what_was_run() {
    let arguments =
        ["bench", "dense/config.json", "--random-weights", "--quant", "IQ4_NL", "-p", "1", "-n", "1", "--kv", "t8"];
    let text = succeeds(&arguments).stdout;
    let processor = json(&arguments)[0]["processor"].take();
    for words in ["IQ4_NL", "Random weights", "cache t8", "–", env!("CARGO_PKG_VERSION"), processor.as_str().unwrap()]
    {
        assert!(text.contains(words), "{words}: {text}");
    }
}

#[test]
fn the_profile_shows_how_threads_shared_the_work() {
    let arguments = ["bench", "dense", "-p", "40", "-n", "3", "-t", "1,64", "--profile"];
    let rows = json(&arguments);
    assert!(rows[0]["threading"].is_null());
    for (index, phase) in ["prefill", "decode"].into_iter().enumerate() {
        let figure = |key: &str| rows[1]["threading"][index][key].as_f64().unwrap();
        assert_eq!(rows[1]["threading"][index]["phase"], phase);
        assert!(figure("serial_share") > 0.0 && figure("serial_share") + figure("barrier_share") <= 1.0);
        // The fixture has far too few rows for so many threads.
        assert!(figure("barrier_share") > 0.0 && figure("short_barriers_per_token") > 0.0);
        assert!(figure("short_barriers_per_token") <= figure("barriers_per_token"));
    }
    assert!(succeeds(&arguments).stdout.contains("lost at barriers"));
}
