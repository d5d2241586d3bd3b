use serde_json::Value;

use crate::{command, file, finish, json, name, refuses, succeeds};

pub(crate) fn prose(lines: usize) -> String {
    (0..lines).map(|line| format!("Line {line} says that {} is a square, café.\n", line * line)).collect()
}

/// The rows, without what differs from run to run.
fn rows(text: &str, flags: &[&str]) -> Vec<Value> {
    let mut rows = json(&[&["eval", "dense", "--text", name(&file(text)), "-t", "1"], flags].concat());
    for row in rows.as_array_mut().unwrap() {
        for measured in ["decode_tokens_per_s", "peak_rss_bytes"] {
            assert!(row[measured].take().is_number());
        }
        assert!(row["text"].take().is_string() && row["text_sha256"].take().is_string());
    }
    serde_json::from_value(rows).unwrap()
}

#[test]
fn a_row_a_type_in_the_order_asked() {
    let rows = rows(&prose(100), &["--kv", "q4_0,f16,t8/t4,Q8_0,f16", "-c", "600", "--passages", "2"]);
    let column = |key: &str| rows.iter().map(|row| row[key].clone()).collect::<Vec<_>>();
    assert_eq!(column("kv"), ["q4_0", "f16", "t8/t4", "q8_0"]);
    assert_eq!([0, 1, 3].map(|row| rows[row]["bits_per_value"].clone()), [4.5, 16.0, 8.5]);
    // Keys and values, 2 layers, 2 KV heads, one block of 18 bytes.
    assert_eq!(rows[0]["cache_bytes"], 600 * 8 * 18);
    assert_eq!(column("scored_tokens"), [600; 4]);
    let kl: Vec<f64> = column("kl_mean").iter().map(|kl| kl.as_f64().unwrap()).collect();
    assert!(kl[1] == 0.0 && 0.0 < kl[3] && kl[3] < kl[2] && kl[2] < kl[0], "{kl:?}");
    assert!(rows.iter().all(|row| row["pass_keys"].as_array().unwrap().len() == 4));
}

#[test]
fn only_the_passages_are_read_however_the_file_was_saved() {
    let flags = ["--kv", "t4", "-c", "300", "--pass-keys", "0"];
    let clean = rows(&prose(20), &flags);
    for text in [format!("\u{feff}{}", prose(20).replace('\n', "\r\n")), prose(20) + &"é".repeat(1 << 20)] {
        assert_eq!(rows(&text, &flags), clean);
    }
}

#[test]
fn a_short_text_is_scored_with_what_it_cannot_show() {
    let ran = succeeds(&["eval", "dense", "--text", name(&file("1234567"))]);
    assert!(ran.stderr.contains("f16 window") && ran.stderr.contains("no pass-key test"), "{ran:?}");
    assert!(ran.stdout.contains("Scored 3 tokens"), "{ran:?}");
}

#[test]
fn rounded_activations_come_with_their_floor() {
    let text = prose(10);
    assert_eq!(rows(&text, &["--device", "cpu"])[0]["kl_floor"], Value::Null);
    let rows = json(&["eval", tare_tests::BLOCKS_MODEL, "--text", name(&file(text)), "--kv", "f32,t8"]);
    assert!(rows[1]["kl_floor"].as_f64().unwrap() > 0.0 && rows[1]["kl_floor"] == rows[0]["kl_mean"], "{rows}");
}

#[test]
fn pass_keys_are_a_rate_for_each_depth_and_length() {
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("keys.svg");
    let flags =
        ["--kv", "t4", "-c", "700", "--pass-keys", "3", "--pass-key-trials", "2", "--pass-key-plot", name(&plot)];
    let row = rows(&prose(100), &[&flags[..], &["--pass-key-lengths", "700,500"]].concat()).remove(0);
    let cells = row["pass_key_rates"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| serde_json::json!([it["length"], it["depth"], it["asked"]]));
    let wanted = [500, 700].map(|length| [0.25, 0.5, 0.75].map(|depth| serde_json::json!([length, depth, 2])));
    assert_eq!(Vec::from_iter(cells), wanted.concat());
    // A random model recalls none, and Wilson's interval then ends at z² ÷ (12 + z²).
    assert_eq!((&row["pass_key_rate"]["rate"], row["pass_keys"].as_array().unwrap().len()), (&0.0.into(), 12));
    assert!((row["pass_key_rate"]["interval"][1].as_f64().unwrap() - 0.2425).abs() < 1e-4, "{row}");
    assert_eq!(std::fs::read_to_string(&plot).unwrap().matches("0/2 (0–66%)").count(), 6);
    let text = file(prose(100));
    refuses(&["eval", "dense", "--text", name(&text), "-c", "700", "--pass-key-lengths", "701"], &["701", "--ctx"]);
    refuses(&["eval", "dense", "--text", name(&text), "--pass-key-lengths", "20"], &["20"]);
}

#[test]
fn a_short_context_is_named_as_the_cause_of_a_tiered_types_bits() {
    let text = file(prose(100));
    let says = |kind| {
        succeeds(&["eval", "dense", "--text", name(&text), "-c", "300", "--kv", kind]).stdout.contains("At 32,768")
    };
    assert!(says("t4") && !says("q4_0"));
}

#[test]
fn the_plot_names_each_type() {
    let (folder, text) = (tempfile::tempdir().unwrap(), file(prose(10)));
    let plot = folder.path().join("q.svg");
    succeeds(&["eval", "dense", "--text", name(&text), "--kv", "q8_0,t4,t2", "--plot", name(&plot)]);
    let svg = std::fs::read_to_string(&plot).unwrap();
    assert!(["q8_0", "t4", "t2"].iter().all(|kind| svg.lines().any(|line| line == *kind)), "{svg}");
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn bad_input_is_refused_by_name() {
    for (content, cause) in [(&b""[..], "empty"), (b"7", "at least 2"), (b"ok\n\xff", "line 2")] {
        let text = file(content);
        refuses(&["eval", "dense", "--text", name(&text)], &[name(&text), cause]);
    }
    let text = file(prose(3));
    refuses(&["eval", "dense", "--text", "absent.txt"], &["absent.txt"]);
    refuses(&["eval", "dense", "--text", name(&text), "--kv", "f16,t5"], &["t5", "t4"]);
    refuses(&["eval", "llama", "--text", name(&text), "--kv", "t4"], &["t4", "multiple of 32"]);
    refuses(&["eval", "dense", "--text", name(&text), "--plot", "q.png"], &["q.png", ".svg"]);
    refuses(&["eval", "dense", "--text", name(&text), "--plot", "absent/q.svg"], &["absent/q.svg"]);
    refuses(&["kv", "dense", "7", "--kv", "f16,t4"], &["one type"]);
}

#[test]
fn auto_takes_the_best_type_that_fits_and_says_which() {
    let fit = |flags: &[&str]| json(&[&["fit", "dense", "-c", "32k", "--device", "cpu"], flags].concat());
    for kind in ["f16", "t8", "t4"] {
        let memory = fit(&["--kv", kind])["total_bytes"].to_string();
        let chosen = fit(&["--kv", "auto", "--memory", &memory]);
        assert_eq!((&chosen["models"][0]["kv"], chosen["total_bytes"].to_string()), (&kind.into(), memory));
    }
    let ran = finish(&mut command(&["fit", "dense", "--kv", "auto", "--memory", "1MB"]));
    assert!(ran.status == Some(1) && ran.stderr.contains("no cache type is small enough"), "{ran:?}");
    let runs =
        [&["run", "dense", "7", "-n", "1"][..], &["kv", "dense", "7"], &["bench", "dense", "-p", "1", "-n", "1"]];
    for arguments in runs.into_iter().chain([&["inspect", "dense"][..]]) {
        assert!(succeeds(&[arguments, &["--kv", "auto"]].concat()).stderr.contains("--kv auto: f16"), "{arguments:?}");
    }
}

#[test]
fn a_type_that_hurts_warns_once() {
    for (kind, warnings) in [("q4_0", 1), ("t2/t3", 1), ("q8_0", 1), ("f16/q4_0", 0), ("t4", 0)] {
        let ran = succeeds(&["bench", "dense", "moe", "-p", "2", "-n", "1", "-r", "1", "--kv", kind]);
        assert_eq!(ran.stderr.matches("warning").count(), warnings, "{kind}: {ran:?}");
    }
}

#[test]
fn kv_and_fit_show_every_part_of_a_tiered_cache() {
    // 2 layers of 2 KV heads of 32. At 205 tokens two blocks of 64 have left a window of 140.
    let parts = serde_json::json!({
        "payload": 8 * 128 * 16, "scales": 8 * 128 * 2, "windows": 8 * 140 * 64, "statistics": 8 * 2 * 34 + 4 * 256,
    });
    let arguments = ["kv", "dense", &"7".repeat(205), "--kv", "t4"];
    assert_eq!(json(&arguments)["parts"], parts);
    assert_eq!(json(&["fit", "dense", "-c", "205", "--kv", "t4"])["models"][0]["slot_parts"], parts);

    let shown = succeeds(&arguments).stdout;
    let last_figure = |line: &str| line.split_whitespace().last().unwrap().replace(',', "").parse::<u64>().unwrap();
    let figures: Vec<u64> = shown.lines().skip(1).take_while(|line| !line.is_empty()).map(last_figure).collect();
    assert_eq!((figures[..9].iter().sum::<u64>(), &figures[9..]), (91_680, &[91_680][..]), "{shown}");
}

#[test]
fn intervals_narrow_with_more_text_and_rows_too_close_to_tell_are_named() {
    let text = prose(400);
    let flags = |passages| ["--kv", "f16,q8_0,t8,t2", "-c", "400", "--pass-keys", "0", "--passages", passages];
    let [few, many] = ["1", "16"].map(|passages| rows(&text, &flags(passages)));
    let width = |row: &Value| {
        let [low, high]: [f64; 2] = serde_json::from_value(row["perplexity_change_interval"].clone()).unwrap();
        assert!((low..high).contains(&row["perplexity_change"].as_f64().unwrap()), "{row}");
        high - low
    };
    assert!(width(&many[3]) < width(&few[3]), "{} {}", many[3], few[3]);
    assert!(many[3]["kl_mean_interval"][0].as_f64() > many[1]["kl_mean_interval"][1].as_f64());
    assert_eq!(many[3]["too_close"], serde_json::json!([]));

    // A random model's perplexity is as likely to fall as to rise, and these two differ in little but their noise.
    let arguments = ["--kv", "t8,t4,s4/t4", "-c", "160", "--pass-keys", "0"];
    let close = rows(&text, &arguments);
    assert!(close[0]["perplexity_passages_needed"].as_u64() > Some(1), "{close:?}");
    assert!(close[1]["too_close"].as_array().unwrap().iter().any(|other| other["kv"] == "s4/t4"), "{close:?}");
    let ran = succeeds(&[&["eval", "dense", "--text", name(&file(text))], &arguments[..]].concat());
    assert!(ran.stdout.contains("more --passages to tell, by perplexity, f16 from t8") && ran.stdout.contains('±'));
    assert!(ran.stderr.contains("scoring: 640 of 640 tokens") && ran.stderr.lines().count() > 2, "{ran:?}");
}
