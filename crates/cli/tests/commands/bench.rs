use crate::{json, refuses, succeeds};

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
