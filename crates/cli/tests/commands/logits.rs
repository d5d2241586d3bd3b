use std::fs;

use tare_tests::{expected_logits, read_f32, tokens, worst_error};

use crate::{file, json, name, refuses};

#[test]
fn the_file_is_transformers_logits() {
    for (model, kernel) in [("dense", "reference"), ("moe", "reference"), ("yarn", "reference"), ("moe", "scalar")] {
        let ids: Vec<_> = tokens(model).iter().map(u32::to_string).collect();
        let (saved, out) = (file(format!("\u{FEFF} {}\r\n\r\n", ids.join("\t\r\n"))), file("old"));
        let written =
            json(&["logits", model, "--tokens", name(&saved), "--out", name(&out), "--kernel", kernel, "--kv", "F32"]);
        assert_eq!([&written["tokens"], &written["vocab"]], [41, 320]);
        assert!(worst_error(&read_f32(&out), &expected_logits(model)) < 1e-4, "{model}");
    }
}

#[test]
fn bad_ids_are_refused_and_the_old_file_stays() {
    let out = file("old");
    for (ids, cause) in
        [("1 2\n3,4", "line 2"), ("-1", "\"-1\""), ("1 320", "320"), (" \n", "no token ids"), ("1 2 3", "3 tokens")]
    {
        let saved = file(ids);
        refuses(&["logits", "dense", "--tokens", name(&saved), "--out", name(&out), "-c", "2"], &[name(&saved), cause]);
    }
    assert_eq!(fs::read(out).unwrap(), b"old");
    refuses(&["logits", "dense", "--tokens", "dense/tokens.txt", "--out", "absent/out.f32"], &["absent/out.f32"]);
}

#[test]
fn nan_is_an_error_and_leaves_no_half_file() {
    let (model, folder) = (tare_tests::copy_of("dense"), tempfile::tempdir().unwrap());
    let weights = model.path().join("model.safetensors");
    let mut bytes = fs::read(&weights).unwrap();
    bytes.last_chunk_mut::<64>().unwrap().fill(0xFF);
    fs::write(weights, bytes).unwrap();
    let out = folder.path().join("out.f32");
    refuses(
        &["logits", name(&model), "--tokens", "dense/tokens.txt", "--out", name(&out)],
        &["modèle copy", "not finite"],
    );
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    refuses(&["run", name(&model), "Hi"], &["modèle copy", "not finite"]);
}

#[test]
fn the_yarn_flag_gives_what_transformers_makes_of_it_in_a_config() {
    let model = tare_tests::copy_of("yarn");
    let path = model.path().join("config.json");
    let mut config: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config["rope_parameters"] = serde_json::json!({"rope_theta": 10_000.0});
    config["max_position_embeddings"] = 1024.into();
    fs::write(path, config.to_string()).unwrap();
    let error = |model: &str, flags: &[&str]| {
        let out = file("");
        let logits = ["logits", model, "--tokens", "yarn/tokens.txt", "--out", name(&out), "--kv", "f32"];
        json(&[&logits[..], &["--kernel", "scalar"], flags].concat());
        worst_error(&read_f32(&out), &expected_logits("yarn"))
    };
    assert!(error(name(&model), &["--yarn", "4"]) < 1e-4 && error("yarn/model.gguf", &["--yarn", "4"]) < 1e-4);
    assert!(error(name(&model), &[]) > 1e-2 && error(name(&model), &["--yarn", "4", "--yarn-orig-ctx", "64"]) > 1e-2);
}
