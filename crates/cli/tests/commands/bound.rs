//! The process stays under its plan, by the operating system's count.
#![cfg(target_os = "linux")]

use std::fs;
use std::io::Write;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use tare_tests::{GPT_OSS_MODELS, QWEN4_MODELS};

use crate::{Ran, command, file, finish, json, name};

/// The manual's promise of how far a plan may be above its peak.
const SLACK_BYTES: u64 = 8_000_000;

/// Waits for a process, and gives the highest `VmHWM` that was seen in its status while it ran.
fn watched(mut child: Child) -> (Ran, u64) {
    let mut peak_bytes = 0;
    while child.try_wait().unwrap().is_none() {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse().ok());
        peak_bytes = peak_bytes.max(1024 * kib.unwrap_or(0));
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (Ran { status: output.status.code(), stdout, stderr }, peak_bytes)
}

/// In each shape one part outweighs the plan's slack, so a plan that left it out, or a run that held it twice, fails.
#[test]
fn with_every_cache_full_the_peak_is_under_the_plan_and_near_it() {
    let small = json!({
        "model_type": "qwen3", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "rope_theta": 1e6,
        "num_attention_heads": 1, "head_dim": 128, "vocab_size": 64, "max_position_embeddings": 1024,
    });
    let heads = json!({"num_hidden_layers": 16, "num_attention_heads": 16});
    let experts = json!({
        "model_type": "qwen3_moe", "hidden_size": 256, "moe_intermediate_size": 512, "num_experts": 64,
        "num_experts_per_tok": 4,
    });
    let hybrid = json!({
        "model_type": "qwen3_5_text", "num_hidden_layers": 4, "linear_num_key_heads": 4, "linear_num_value_heads": 32,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
    });
    let indexed = json!({
        "model_type": "qwen4_moe_text", "num_hidden_layers": 16, "full_attention_interval": 2, "num_experts": 2,
        "num_experts_per_tok": 1, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "eos_token_id": 1,
        "linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
        "linear_conv_kernel_dim": 4, "indexer_head_dim": 256, "indexer_compress_ratio": 2, "indexer_budget": 64,
        "ple_layer_ids": [1], "head_dim": 32,
    });
    let rings = json!({
        "model_type": "gpt_oss", "num_hidden_layers": 8, "num_attention_heads": 16, "num_local_experts": 2,
        "num_experts_per_tok": 1, "sliding_window": 64,
        "rope_scaling": {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 512},
    });
    // The last layer's feed-forward takes only the rows that need logits. With bf16 weights, a processor that multiplies
    // that type would leave half of the planned inputs untouched.
    let wide = json!({"intermediate_size": 32_768, "num_hidden_layers": 2, "torch_dtype": "float16"});
    for (part, shape, flags) in [
        ("kv", &hybrid, "-c 16 --slots 8 --snapshots 0"),
        ("snapshot", &hybrid, "-c 16 --slots 2 --snapshots 5"),
        ("kv", &indexed, "-c 1024 --slots 8 --snapshots 0 --chunk 16"),
        ("snapshot", &rings, "-c 80 --slots 2 --snapshots 5"),
        ("kv", &heads, "-c 64 --slots 8"),
        ("kv", &heads, "-c 96 --slots 8 --kv q8_0"),
        ("kv", &heads, "-c 256 --slots 2 --kv t4"),
        ("weights", &json!({"hidden_size": 1024, "intermediate_size": 8192}), "-c 8"),
        ("weights", &experts, "-c 64"),
        ("scratch", &wide, "-c 513 --chunk 512"),
    ] {
        let mut config = small.clone();
        config.as_object_mut().unwrap().extend(shape.as_object().unwrap().clone());
        let config = file(config.to_string());
        let mut fit = command(&["fit", name(&config), "--measure", "--json", "--device", "cpu", "--threads", "2"]);
        let (ran, seen_bytes) = watched(fit.args(flags.split(' ')).spawn().unwrap());
        let report: Value = serde_json::from_str(&ran.stdout).unwrap();
        let number = |value: &Value| value.as_u64().unwrap();
        let (planned, peak) =
            (number(&report["measured"]["planned_bytes"]), number(&report["peak_rss_bytes"]).max(seen_bytes));
        assert!(peak <= planned && planned - peak <= SLACK_BYTES, "{shape} {flags}: {peak} of {planned}");
        assert!(number(&report["models"][0][format!("{part}_bytes")]) > planned - peak, "{part} is too small to tell");
        assert_eq!((ran.status, &report["measured"]["within_plan"]), (Some(0), &true.into()));
    }
}

/// The tied head alone outweighs the plan's slack, so a run that held it in the file and packed at once would fail.
#[test]
fn a_file_is_packed_within_the_same_plan() {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "qwen3", "hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 3, "rope_theta": 1e6,
        "num_attention_heads": 1, "head_dim": 128, "vocab_size": 32_768, "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
    });
    tare_tests::write_zero_checkpoint(folder.path(), &config);
    let number = |value: &Value| value.as_u64().unwrap();
    let [mapped, packed] = ["off", "auto"].map(|pack| {
        let report =
            json(&["fit", name(&folder), "--measure", "--device", "cpu", "-t", "2", "-c", "8", "--pack", pack]);
        assert_eq!(report["measured"]["within_plan"], true, "{pack}: {report}");
        report
    });
    assert_eq!(packed["total_bytes"], mapped["total_bytes"]);
    assert!(number(&mapped["packed_bytes"]) == 0 && number(&packed["packed_bytes"]) > 5 * SLACK_BYTES);
    assert!(number(&packed["peak_rss_bytes"]) < number(&mapped["peak_rss_bytes"]) + SLACK_BYTES / 2);
    assert_eq!(
        json(&["fit", name(&folder), "--device", "cpu", "--pack", "ON"])["packed_bytes"],
        packed["packed_bytes"]
    );
}

#[test]
fn weights_stay_mapped_where_the_address_space_has_no_room_for_a_copy() {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 32, "num_hidden_layers": 1, "rope_theta": 1e6,
        "num_attention_heads": 1, "head_dim": 128, "vocab_size": 250_000, "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
    });
    tare_tests::write_zero_checkpoint(folder.path(), &config);
    let file_bytes = folder.path().join("model.safetensors").metadata().unwrap().len();
    let limited = |pack| {
        let script = format!("ulimit -v {}; exec \"$@\"", file_bytes / 1024 * 19 / 10);
        let bench = ["bench", name(&folder), "--json", "--device", "cpu", "-t", "1", "-p", "0", "-n", "1", "-r", "1"];
        finish(
            Command::new("sh")
                .args(["-c", &script, "sh", env!("CARGO_BIN_EXE_tare")])
                .args(bench)
                .args(["--pack", pack]),
        )
    };
    let ran = limited("auto");
    let report: Value = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}"));
    assert_eq!(report[0]["packed_bytes"], 0);
    let ran = limited("on");
    assert!(ran.status == Some(2) && ran.stderr.contains("packed weights"), "{ran:?}");
}

/// The drafter's weights, its cache and the journal each outweigh the plan's slack.
#[test]
fn with_a_drafter_the_peak_is_under_the_plan_and_near_it() {
    let folder = tempfile::tempdir().unwrap();
    let config = |more: Value| {
        let mut config = json!({
            "model_type": "qwen3", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "rope_theta": 1e6,
            "num_attention_heads": 1, "head_dim": 128, "vocab_size": 64, "max_position_embeddings": 1024,
            "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
        });
        config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        config
    };
    let hybrid = json!({
        "model_type": "qwen3_5_text", "num_hidden_layers": 16, "linear_num_key_heads": 4, "linear_num_value_heads": 32,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
    });
    let small = config(json!({"num_hidden_layers": 24, "num_attention_heads": 32}));
    tare_tests::write_zero_checkpoint(folder.path(), &small);
    let main = file(config(hybrid).to_string());
    let mut fit = command(&["fit", name(&main), "--measure", "--json", "--device", "cpu", "-t", "2", "-c", "80"]);
    let (ran, seen_bytes) = watched(fit.args(["--draft", name(&folder), "--draft-tokens", "63"]).spawn().unwrap());
    let report: Value = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}"));
    let number = |value: &Value| value.as_u64().unwrap();
    let (planned, peak) =
        (number(&report["measured"]["planned_bytes"]), number(&report["peak_rss_bytes"]).max(seen_bytes));
    assert!(peak <= planned && planned - peak <= SLACK_BYTES, "{peak} of {planned}");
    for part in ["weights_bytes", "cache_bytes", "journal_bytes"] {
        assert!(number(&report["models"][0]["draft"][part]) > planned - peak, "{part} is too small to tell");
    }
}

#[test]
fn the_newest_families_stay_under_their_plans_from_a_config_and_from_their_files() {
    for model in QWEN4_MODELS.into_iter().chain(GPT_OSS_MODELS).chain(["flash-next/config.json", "gpt-oss/config.json"])
    {
        assert_eq!(json(&["fit", model, "--measure", "-c", "100"])["measured"]["within_plan"], true, "{model}");
    }
}

/// Linux caches a file in large pieces if it is read straight through, and in small ones as a program runs from it.
#[test]
fn the_peak_is_under_the_plan_and_near_it_however_the_binary_is_cached() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let run = |program: &str, arguments: &[&str]| {
        let ran = finish(Command::new(program).args(arguments).current_dir(&folder));
        assert_eq!(ran.status, Some(0), "{ran:?}");
        ran.stdout
    };
    let (binary, config) = (folder.path().join("tare"), tare_tests::fixtures().join("flash-next/config.json"));
    // Another process writes it, since a child of this one could inherit the open file and keep it from running.
    run("dd", &[&format!("if={}", env!("CARGO_BIN_EXE_tare")), "of=tare", "bs=1M", "conv=fsync"]);
    run("chmod", &["+x", "tare"]);
    let peaks = [true, false].map(|is_read_first| {
        run("dd", &["if=tare", "iflag=nocache", "count=0"]);
        if is_read_first {
            run("dd", &["if=tare", "of=/dev/null", "bs=128k"]);
        }
        // The room for an image decoder's buffers would hide the binary's size.
        let flags = ["--measure", "-c", "100", "--max-image-tokens", "0", "--device", "cpu", "--json"];
        let report = run(name(&binary), &[&["fit", name(&config)], &flags[..]].concat());
        let report: Value = serde_json::from_str(&report).unwrap();
        let [peak, planned] = [&report["peak_rss_bytes"], &report["measured"]["planned_bytes"]].map(Value::as_u64);
        assert!(planned.unwrap().checked_sub(peak.unwrap()).is_some_and(|slack| slack <= SLACK_BYTES), "{report}");
        peak.unwrap()
    });
    // Left to chance, they would be about 7 MB apart.
    assert!(peaks[0].abs_diff(peaks[1]) < 2_000_000, "{peaks:?}");
}

/// Random tokens read rows from all over it, which a map would leave resident.
#[test]
fn a_lookup_table_on_disk_is_outside_the_bound() {
    let mut config: Value =
        serde_json::from_slice(&fs::read(tare_tests::fixtures().join("flash-next/config.json")).unwrap()).unwrap();
    let mut config = config["text_config"].take();
    config["ngram_vocab_size_base"] = 2_000_000.into();
    let folder = tempfile::tempdir().unwrap();
    tare_tests::write_zero_checkpoint(folder.path(), &config);
    let report = json(&["bench", name(&folder), "-p", "2000", "-n", "8", "-r", "1", "--device", "cpu"])[0].take();
    let [peak, planned] = ["peak_rss_bytes", "planned_bytes"].map(|key| report[key].as_u64().unwrap());
    assert!(
        peak <= planned && 2 * planned < folder.path().join("model.safetensors").metadata().unwrap().len(),
        "{report}"
    );
}

#[test]
fn a_long_prompt_is_tokenized_within_the_plan() {
    // Just too long, so that all of it is tokenized and none of it is run.
    let text = file(" one value per token".repeat(30_000));
    let planned = json(&["fit", "scripted", "--memory", "1GB"])["models"][0].take();
    let mut run = command(&["run", "scripted", "--file", name(&text), "-c", "100000"]);
    let (ran, peak) = watched(run.spawn().unwrap());
    assert!(ran.stderr.contains("the context holds 100000"), "{ran:?}");
    assert!(peak <= planned["runtime_bytes"].as_u64().unwrap(), "{peak}");
}

#[test]
fn reading_stops_once_the_text_cannot_fit() {
    let planned = json(&["fit", "dense", "--memory", "1GB"])["total_bytes"].as_u64().unwrap();
    let out = file("");
    let logits = ["logits", "dense", "--tokens", "/dev/stdin", "--out", name(&out), "-c", "4096"];
    let chat = ["run", "dense", "-c", "4096"];
    let raw = ["run", "dense", "--raw", "--file", "/dev/stdin", "-c", "4096"];
    // Words, and then runs with no word's end in them, which are tokenized in longer pieces.
    for (arguments, text) in [(&chat[..], "y\n"), (&raw, "1\n"), (&["kv", "dense"], "!?"), (&logits, "1\n")] {
        let mut child = command(arguments).stdin(Stdio::piped()).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        let block = text.repeat(1 << 15);
        let writer =
            std::thread::spawn(move || (0..1000).take_while(|_| stdin.write_all(block.as_bytes()).is_ok()).count());
        let (ran, peak) = watched(child);
        assert!(ran.status == Some(2) && ran.stderr.contains("at least") && ran.stderr.contains("4096"), "{ran:?}");
        assert!(writer.join().unwrap() < 16 && peak <= planned, "{arguments:?}: {peak} of {planned}");
    }
}
