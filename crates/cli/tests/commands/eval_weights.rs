//! `eval` of several models.

use serde_json::{Value, json};
use tare_tests::read_f32;

use crate::eval::prose;
use crate::quantize::quantized;
use crate::{command, file, finish, json, name, refuses, succeeds};

fn log_probabilities(model: &str, kv: &str, tokens: &[u64]) -> Vec<Vec<f64>> {
    let (ids, out) = (file(Vec::from_iter(tokens.iter().map(u64::to_string)).join(" ")), file(""));
    succeeds(&["logits", model, "--tokens", name(&ids), "--out", name(&out), "--kv", kv, "--kernel", "reference"]);
    let logits = read_f32(&out);
    let of_row = |row: &[f32]| {
        let total = row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        row.iter().map(|&logit| f64::from(logit) - total).collect()
    };
    logits.chunks(logits.len() / tokens.len()).map(of_row).collect()
}

#[test]
fn each_passages_figures_are_those_of_the_logits() {
    let (small, text) = (quantized("dense", "Q4_0"), file(prose(20)));
    let tokens: Vec<u64> = serde_json::from_value(json(&["tokenize", "dense", &prose(20)])["tokens"].take()).unwrap();
    let flags = ["--text", name(&text), "-c", "100", "--passages", "2", "--pass-keys", "0", "--kernel", "reference"];
    for chunk in ["1", "16"] {
        let rows = json(&[&["eval", "dense", name(&small), "--kv", "f16,q8_0", "--chunk", chunk], &flags[..]].concat());
        assert_eq!(rows[0]["kl_mean"], 0.0);
        for (row, model, kv) in [(1, "dense", "q8_0"), (2, name(&small), "f16"), (3, name(&small), "q8_0")] {
            assert_eq!((&rows[row]["model"], &rows[row]["kv"]), (&model.into(), &kv.into()));
            for (index, found) in rows[row]["passage_scores"].as_array().unwrap().iter().enumerate() {
                let passage = &tokens[100 * index..][..101];
                let [base, own] =
                    [("dense", "f16"), (model, kv)].map(|(model, kv)| log_probabilities(model, kv, passage));
                let mean = |of: &dyn Fn(usize) -> f64| (50..100).map(of).sum::<f64>() / 50.0;
                let top = |row: &[f64]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
                for (key, wanted) in [
                    ("kl_mean", mean(&|at| base[at].iter().zip(&own[at]).map(|(p, q)| p.exp() * (p - q)).sum())),
                    ("perplexity", mean(&|at| -own[at][passage[at + 1] as usize]).exp()),
                    ("top1_agreement", mean(&|at| f64::from(top(&base[at]) == top(&own[at])))),
                ] {
                    assert!(
                        (found[key].as_f64().unwrap() / wanted - 1.0).abs() < 0.01,
                        "{key} of {row}: {found} {wanted}"
                    );
                }
            }
        }
    }
}

#[test]
fn types_need_no_file_and_the_report_names_what_was_run() {
    let (small, text, folder) = (quantized("dense", "Q4_0"), file("abc"), tempfile::tempdir().unwrap());
    let plot = folder.path().join("q.svg");
    let eval = ["eval", "dense", name(&small), "--quant", "Q8_0,Q4_0", "--text", name(&text), "--plot", name(&plot)];
    let rows: Vec<Value> = serde_json::from_value(json(&eval)).unwrap();
    assert_eq!(json!(Vec::from_iter(rows.iter().map(|row| &row["quant"]))), json!(["BF16", "Q8_0", "Q4_0", "Q4_0"]));
    assert!(rows[2]["kl_mean"] == rows[3]["kl_mean"] && rows[1]["kl_mean"].as_f64() < rows[2]["kl_mean"].as_f64());
    assert_eq!(rows[3]["file_bytes"], small.metadata().unwrap().len());
    // FIPS 180's first example.
    assert_eq!(rows[0]["text_sha256"], "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    let svg = std::fs::read_to_string(&plot).unwrap();
    assert!(svg.contains("weights and cache") && svg.contains("Q8_0") && !svg.contains(name(&small)), "{svg}");
    assert!(succeeds(&eval).stdout.contains("KL is from BF16 with an f16 cache"));
}

#[test]
fn models_that_cannot_be_compared_are_refused_before_any_is_scored() {
    let text = file(prose(3));
    refuses(&["eval", "dense", tare_tests::BLOCKS_MODEL, "absent.gguf", "--text", name(&text)], &["absent.gguf"]);
    refuses(&["eval", "dense", "gpt-oss", "--text", name(&text)], &["gpt-oss"]);
    refuses(&["eval", "dense", "--quant", "IQ2_M", "--text", name(&text)], &["IQ2_M", "not written"]);
    let mut eval = command(&["eval", "dense", "--quant", "Q8_0", "--text", name(&text)]);
    let ran = finish(eval.env("TMPDIR", "absent").env("TMP", "Q:/absent"));
    assert!(ran.status == Some(2) && ran.stderr.contains("TMPDIR"), "{ran:?}");
}
