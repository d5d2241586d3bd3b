//! `--memory` and `--stream-experts`.

use serde_json::{Value, json};
use tare_tests::experts::many_experts;
use tempfile::TempDir;

use crate::{command, file, finish, json, name, refuses, succeeds};

/// 150 MB of experts, which is more than all else that the process has.
fn model() -> TempDir {
    many_experts("moe", json!({"moe_intermediate_size": 1024, "hidden_size": 256}))
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

/// Under an emulator the peak has the emulator's own memory in it.
fn keeps_to(report: &Value, bound: u64) -> bool {
    let peak = number(&report["peak_rss_bytes"]);
    number(&report["planned_bytes"]) <= bound
        && peak > 0
        && (peak <= bound || std::env::var_os("TARE_EMULATED").is_some())
}

#[test]
fn fit_offers_the_smallest_bound_and_run_takes_it_unasked_with_the_same_reply() {
    let model = model();
    let fit = finish(&mut command(&["fit", name(&model), "--memory", "100MB", "-c", "256", "--json"]));
    let report: Value = serde_json::from_str(&fit.stdout).unwrap();
    let advice = report["advice"].as_array().unwrap().iter().find(|it| it["stream_experts"] == true).unwrap();
    assert_eq!((fit.status, &advice["disk_bytes_per_token"]), (Some(1), &json!(2 * 4 * 3 * 1024 * 256 * 2)));

    let chosen = finish(&mut command(&["choose", name(&model), "--memory", "100MB", "--quant", "F16", "--json"]));
    assert_eq!(serde_json::from_str::<Value>(&chosen.stdout).unwrap()[0]["streams"], true);

    let least = number(&advice["total_bytes"]);
    let run = ["run", name(&model), "The cache", "-n", "20", "--temp", "0", "-c", "256"];
    let expected = json(&run);
    assert_eq!([&expected["expert_cache_bytes"], &expected["expert_hit_rate"]], [&json!(0), &Value::Null]);
    for bound in [least, 120_000_000] {
        let bound_text = bound.to_string();
        let bounded = [&run[..], &["--memory", &bound_text]].concat();
        let found = json(&bounded);
        assert_eq!(found["tokens"], expected["tokens"]);
        assert!(keeps_to(&found, bound), "{found}");
        assert_eq!(found["expert_hit_rate"] == 0.0, bound == least, "{found}");
        let said = succeeds(&bounded).stderr;
        assert!(said.contains("using --stream-experts") && said.contains("of experts hit"), "{said}");
    }
    let short = finish(&mut command(&[&run[..], &["--memory", &(least - 1).to_string()]].concat()));
    assert!(short.status == Some(1) && short.stderr.contains("is given"), "{short:?}");
}

#[test]
#[cfg(target_os = "linux")]
fn with_every_slot_filled_the_peak_is_under_the_bound() {
    let model = model();
    let report = json(&["fit", name(&model), "--memory", "120MB", "--stream-experts", "--measure", "-c", "600"]);
    let peak = number(&report["peak_rss_bytes"]);
    let planned = number(&report["total_bytes"]);
    assert!(peak <= planned && planned <= 120_000_000, "{report}");
    assert!(planned - peak < number(&report["expert_cache_bytes"]), "the cache is too small to tell: {report}");
}

#[test]
fn every_command_that_runs_a_model_keeps_to_a_bound() {
    let model = model();
    let ids = file("1 2 3");
    let out = file("");
    let text = file("one key and one value for each token. ".repeat(20));
    for arguments in [
        &["logits", name(&model), "--tokens", name(&ids), "--out", name(&out)][..],
        &["kv", name(&model), "The cache"],
        &["eval", name(&model), "--text", name(&text), "-c", "200", "--pass-keys", "0"],
        &["bench", name(&model), "-p", "64", "-n", "8", "-r", "1"],
    ] {
        let bounded = [arguments, &["--memory", "132MB"]].concat();
        let refused = finish(&mut command(&bounded));
        assert!(refused.status == Some(1) && refused.stderr.contains("--stream-experts"), "{refused:?}");
        let report = json(&[&bounded[..], &["--stream-experts"]].concat());
        for row in report.as_array().into_iter().flatten() {
            assert!(keeps_to(row, 132_000_000), "{row}");
        }
        let row = report.get(0).unwrap_or(&report);
        assert!(number(&row["expert_cache_bytes"]) > 50_000_000 && number(&row["disk_bytes_per_token"]) > 0, "{row}");
    }
}

#[test]
fn what_cannot_stream_says_so() {
    assert!(succeeds(&["kv", "dense", "a", "--stream-experts"]).stderr.contains("no experts"));
    refuses(&["bench", "moe", "--random-weights", "--stream-experts"], &["no file"]);
    refuses(&["run", "moe", "a", "--kernel", "reference", "--stream-experts"], &["reference kernel"]);
}

#[test]
fn a_cache_type_is_chosen_for_the_model_as_it_streams() {
    let model = model();
    let flags = [name(&model), "-c", "400k", "--device", "cpu"];
    let least =
        json(&[&["fit"], &flags[..], &["--kv", "t8", "--stream-experts"]].concat())["least_memory_bytes"].to_string();
    let ran = succeeds(&[&["run"], &flags[..], &["a", "-n", "1", "--kv", "auto", "--memory", &least]].concat());
    assert!(ran.stderr.contains("--kv auto: t8") && ran.stderr.contains("using --stream-experts"), "{ran:?}");
}
