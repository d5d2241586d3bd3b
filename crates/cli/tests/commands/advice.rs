//! What `fit` says of several models, and of models that do not fit.

use serde_json::{Value, json};

use crate::{command, file, finish, json, name, refuses, succeeds};

/// Qwen3-30B-A3B's shape.
fn large() -> Value {
    json!({
        "model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32,
        "num_key_value_heads": 4, "head_dim": 128, "rope_theta": 1e6, "vocab_size": 151_936, "intermediate_size": 6144,
        "max_position_embeddings": 40_960, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
    })
}

fn advice(arguments: &[&str]) -> Vec<Value> {
    let ran = finish(command(arguments).arg("--json"));
    assert_eq!(ran.status, Some(1), "{ran:?}");
    serde_json::from_value(serde_json::from_str::<Value>(&ran.stdout).unwrap()["advice"].take()).unwrap()
}

#[test]
fn advice_may_change_the_file_and_one_thing_more_and_each_piece_fits() {
    let config = file(large().to_string());
    let fit = |memory| ["fit", name(&config), "--quant", "Q4_K_M", "-c", "32k", "--device", "cpu", "--memory", memory];
    let pieces = advice(&fit("16GB"));
    let changes = Vec::from_iter(pieces.iter().map(|it| json!([it["quant"], it["kv"], it["context"].is_u64()])));
    let files = json!([["Q3_K_M", null, true], ["Q3_K_M", "t4", false], ["IQ3_XXS", null, false]]);
    assert_eq!((json!(changes[..3]), &pieces[3]["stream_experts"]), (files, &json!(true)));
    for (memory, pieces) in [("16GB", pieces), ("6.8GB", advice(&fit("6.8GB"))), ("3GB", advice(&fit("3GB")))] {
        assert!(!pieces.is_empty());
        for piece in pieces {
            let mut taken = command(&fit(memory));
            for (key, flag) in [("quant", "--quant"), ("kv", "--kv"), ("context", "-c")] {
                let value = piece[key].to_string();
                taken.args([flag, value.trim_matches('"')].into_iter().filter(|_| value != "null"));
            }
            taken.args(piece["stream_experts"].as_bool().map(|_| "--stream-experts"));
            let report: Value = serde_json::from_str(&finish(taken.arg("--json")).stdout).unwrap();
            let found = json!([report["fits"], report["least_memory_bytes"]]);
            assert_eq!(found, json!([true, piece["total_bytes"]]), "{piece}");
        }
    }
    assert!(finish(&mut command(&fit("1GB"))).stdout.contains("Nothing that tare tried fits"));
}

#[test]
fn advice_for_a_gpu_gives_each_devices_bytes() {
    let config = file(large().to_string());
    let fit = ["fit", name(&config), "--quant", "IQ4_XS", "--gpu-memory", "12GB", "--memory", "32GB"];
    let piece = advice(&fit).into_iter().find(|piece| piece["cpu_moe"] == true).unwrap();
    let taken = json(&[&fit[..], &["--cpu-moe"]].concat());
    assert_eq!([&piece["host_bytes"], &piece["gpu_bytes"]], [&taken["total_bytes"], &taken["gpu_bytes"]]);
    let text = finish(&mut command(&fit)).stdout;
    assert!(text.contains("--cpu-moe (GPU ") && text.contains(", host "), "{text}");
}

#[test]
fn each_model_can_have_its_own_context_file_type_and_cache() {
    let fit = |more: &[&str]| json(&[&["fit", "--memory", "1GB", "--device", "cpu"], more].concat());
    let both = fit(&["dense", "moe", "-c", "32k", "--for", "2:ctx=512, KV=s3", "--for", "2:quant=q8_0"]);
    let alone = [fit(&["dense", "-c", "32k"]), fit(&["moe", "-c", "512", "--kv", "s3", "--quant", "Q8_0"])];
    for (index, alone) in alone.iter().enumerate() {
        for key in ["context", "kv", "quant", "total_bytes"] {
            assert_eq!(both["models"][index][key], alone["models"][0][key], "{key}");
        }
    }
    // Only the first model grows.
    let rung = |report: &Value| report["ladder"][1]["total_bytes"].as_u64().unwrap();
    assert_eq!(rung(&both), rung(&alone[0]) + alone[1]["total_bytes"].as_u64().unwrap());

    let pinned = ["fit", "dense", "moe", "--device", "cpu", "--memory", "125MB", "--for", "2:ctx=1000k"];
    let piece = advice(&pinned).remove(0);
    let change = format!("2:ctx={}", piece["context"]);
    assert!(piece["for"] == 2 && piece["what"].as_str().unwrap().ends_with(&change), "{piece}");
    assert_eq!(json(&[&pinned[..], &["--for", &change]].concat())["total_bytes"], piece["total_bytes"]);

    let twice = succeeds(&["fit", "dense", "moe", "-c", "32k", "-c", "512", "--memory", "1GB"]);
    assert!(twice.stderr.contains("only the last --ctx") && twice.stderr.contains("--for N:ctx="), "{twice:?}");
    for (setting, cause) in
        [("3:ctx=1", "past the last"), ("0:ctx=1", "from 1"), ("1:slots=2", "keys"), ("1:kv=auto", "auto")]
    {
        refuses(&["fit", "dense", "moe", "--for", setting], &[cause]);
    }
}

#[test]
fn a_context_past_the_window_is_offered_yarn() {
    let config = file(large().to_string());
    let fit = ["fit", name(&config), "--memory", "100GB", "--device", "cpu", "-c", "128k"];
    assert!(succeeds(&fit).stdout.contains("--yarn 4 stretches it to 131,072"));
    let stretched = json(&[&fit[..], &["--yarn", "4"]].concat());
    assert_eq!(json!([stretched["window_tokens"], stretched["models"][0]["yarn_factor"]]), json!([131_072, null]));
    assert!(succeeds(&["run", "dense", "Hi", "-n", "1", "-c", "64k"]).stderr.contains("--yarn 2 "));
    refuses(&["fit", "dense", "--yarn", "0.5"], &["at least 1"]);
    refuses(&["fit", "dense", "--yarn", "1e9"], &["at most"]);
}

#[test]
#[cfg_attr(windows, ignore = "no file can have such a name")]
fn markdown_tables_stand_apart_and_a_name_stays_text() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("a|*b*<i>.gguf");
    std::fs::copy(tare_tests::fixtures().join("dense/model.gguf"), &model).unwrap();
    let model = name(&model);
    let text = file("1234567890".repeat(9));
    let bench = ["bench", model, "-p", "1", "-n", "1", "--profile"];
    let eval = ["eval", model, "--text", name(&text)];
    for arguments in [&["fit", model][..], &["inspect", model], &["kv", model, "Hi"], &["choose", model], &bench, &eval]
    {
        let shown = succeeds(&[arguments, &["--markdown"]].concat()).stdout;
        let tables = Vec::from_iter(shown.split("\n\n").filter(|block| block.contains("| ---")));
        assert!(!tables.is_empty() && !shown.contains("\n\n\n"), "{shown}");
        for table in tables {
            let cells = Vec::from_iter(table.lines().map(|line| line.replace("\\|", "").matches('|').count()));
            assert!(table.starts_with("| ") && cells.iter().all(|&count| count == cells[0]), "{table}");
            assert!(!table.replace(r"a\|\*b\*\<i>", "").contains("b*"), "{table}");
        }
    }
    refuses(&["fit", "dense", "--markdown", "--json"], &["--markdown"]);
}
