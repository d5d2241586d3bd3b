use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};
use tare_tests::gguf::Gguf;
use tare_tests::hub::{Hub, REPOSITORY};

use crate::{command, file, finish, json, name, refuses, succeeds};

fn rows(arguments: &[&str]) -> Vec<Value> {
    serde_json::from_value(json(&[&["choose", "--device", "cpu"], arguments].concat())).unwrap()
}

fn best(rows: &[Value]) -> Value {
    let [best] = &Vec::from_iter(rows.iter().filter(|row| row["best"] == true))[..] else { panic!("{rows:?}") };
    json!([best["model"], best["quant"]])
}

#[test]
fn the_built_in_models_have_their_published_sizes_and_the_best_follows_the_rule() {
    let flags = ["-c", "32k", "--quant", "Q8_0,Q4_K_M,IQ2_M", "--least-speed"];
    let rows = rows(&[&flags[..], &["100000", "--memory", "8GB"]].concat());
    // None is that fast, so the fastest is best.
    assert_eq!((rows.len(), &best(&rows)[0]), (18, &"Qwen3.5-0.8B".into()));
    // The names give the parameters to within the embedding and some rounding.
    for (row, billions) in rows.iter().step_by(3).zip([0.8, 4.0, 9.0, 27.0, 35.0, 122.0]) {
        let short = billions - row["parameters"].as_f64().unwrap() / 1e9;
        assert!((0.0..2.7).contains(&short) && row["runs"] == true, "{row}");
    }
    assert!(rows.iter().all(|row| row["fits"] == (row["max_context"].as_u64() >= Some(32_768))));
    assert_eq!(rows[4]["command"], "tare run unsloth/Qwen3.5-4B-GGUF:Q4_K_M -c 32768");
}

#[test]
fn the_best_leaves_room_and_takes_no_more_bits_than_pay() {
    let chosen = |memory| rows(&["--memory", memory, "--bandwidth", "60GB"]);
    let roomy = chosen("32GB");
    assert_eq!(best(&roomy), json!(["Qwen3.6-35B-A3B", "Q4_K_M"]));
    // That file would fit here too, with nothing left.
    assert_eq!(best(&chosen("23GB")), json!(["Qwen3.6-35B-A3B", "IQ4_XS"]));
    for row in &roomy {
        assert_eq!(row["estimated_tokens_per_s"].is_null(), row["fits"] == false, "{row}");
    }
    let of = |model: &str| roomy.iter().find(|row| row["model"] == model).unwrap();
    let (small, large) = (of("gpt-oss-20b"), of("gpt-oss-120b"));
    let rate = small["estimated_tokens_per_s"].as_f64().unwrap() * small["read_bytes_per_token"].as_f64().unwrap();
    assert!((rate / 60e9 - 1.0).abs() < 1e-9, "{small}");
    // OpenAI gives 116.83 billion, of which 1.16 are the embedding and the head.
    assert_eq!(large["parameters"].as_u64().unwrap() / 10_000_000, 11_567);
    assert!(large["command"].as_str().unwrap().ends_with("--stream-experts"), "{large}");

    let text = |more: &[&str]| {
        succeeds(&[&["choose", "--memory", "32GB", "--bandwidth", "60GB", "--device", "cpu"], more].concat()).stdout
    };
    let (short, long) = (text(&[]), text(&["--all"]));
    assert!(short.starts_with("Run Qwen3.6-35B-A3B in Q4_K_M") && short.contains("--stream-experts"), "{short}");
    assert_eq!(long.lines().count() - short.lines().count(), roomy.len() - 8 - 1, "{short}");
}

#[test]
#[cfg_attr(feature = "cuda", ignore = "there may be a GPU")]
fn a_command_for_a_gpu_says_that_it_would_be_refused_here() {
    let ran = succeeds(&["choose", "--memory", "32GB", "--gpu-memory", "12GB", "--bandwidth", "60GB"]);
    assert!(
        ran.stdout.contains("That is for a machine with a GPU") && ran.stdout.contains("no CUDA back end"),
        "{ran:?}"
    );
}

#[test]
fn a_busy_machine_is_said_to_be() {
    let is_done = AtomicBool::new(false);
    let reports = std::thread::scope(|scope| {
        for _ in 0..3 * std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let both =
            [&["choose", "dense/model.gguf", "-t", "1"][..], &["bench", "dense", "-p", "1", "-n", "1", "-t", "1"]];
        let reports = both.map(|arguments| finish(&mut command(arguments)));
        is_done.store(true, Ordering::Relaxed);
        reports
    });
    assert!(reports.iter().all(|ran| ran.stdout.contains("The machine was busy")), "{reports:?}");
}

#[test]
fn a_row_is_fits_plan_and_a_larger_model_beats_a_larger_file() {
    let all = rows(&["dense", "moe/config.json", "--quant", "BF16,F16,Q8_0,Q4_0", "-c", "100k", "--memory", "1GB"]);
    for row in &all {
        let model = if row["model"] == "dense" { "dense" } else { "moe/config.json" };
        let quant = if row["exists"] == true { vec![] } else { vec!["--quant", row["quant"].as_str().unwrap()] };
        let fit = json(&[&["fit", model, "-c", "100k", "--memory", "1GB", "--device", "cpu"], &quant[..]].concat());
        assert!(row["total_bytes"] == fit["total_bytes"] || model != "dense" && row["quant"] == "F16", "{row}");
        assert!(row["estimated_tokens_per_s"].as_f64() > Some(0.0) && row["max_context"] == fit["window_tokens"]);
    }
    assert_eq!(best(&all), json!(["moe", "Q4_0"]));
    let made = all.iter().find(|row| row["quant"] == "Q4_0").unwrap();
    let line = "tare quantize dense dense-Q4_0.gguf --type Q4_0 && tare run dense-Q4_0.gguf -c 102400 --yarn 4";
    assert_eq!(made["command"], line);
}

#[test]
fn a_folders_files_each_have_a_row_and_the_command_comes_first_and_runs() {
    let folder = tempfile::Builder::new().prefix("it's a folder").tempdir().unwrap();
    for quant in ["Q8_0", "F32"] {
        succeeds(&["quantize", "dense", name(&folder.path().join(format!("m-{quant}.gguf"))), "--type", quant]);
    }
    std::fs::write(folder.path().join("broken.gguf"), "GGUF").unwrap();
    let ran = succeeds(&["choose", name(&folder), "-c", "64", "--kv", "t8", "--device", "cpu"]);
    assert!(
        ran.stderr.contains("broken.gguf") && ran.stdout.contains("estimated") && ran.stdout.contains("Best means")
    );
    let line = shell_words::split(ran.stdout.lines().nth(2).unwrap()).unwrap();
    let words = Vec::from_iter(line.iter().map(String::as_str).skip(1));
    assert!(words[1].ends_with("m-Q8_0.gguf") && words[2..] == ["-c", "64", "--kv", "t8"], "{words:?}");
    succeeds(&[&words[..], &["Hi", "-n", "1"]].concat());
}

#[test]
fn a_repository_is_read_and_not_fetched_and_none_fitting_is_a_no() {
    let hub = Hub::new([("m-Q8_0.gguf", Gguf::qwen3(1).bytes()), ("m-F16.gguf", Gguf::qwen3(2).bytes())]);
    let home = tempfile::tempdir().unwrap();
    let mut choose = command(&["choose", REPOSITORY, "--memory", "1MB", "--json"]);
    let ran = finish(choose.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &hub.url).env("HF_HOME", name(&home)));
    let rows: Vec<Value> = serde_json::from_str(&ran.stdout).unwrap();
    assert_eq!((ran.status, rows.len(), home.path().read_dir().unwrap().count()), (Some(1), 2, 0));
    assert!(rows.iter().all(|row| row["fits"] == false && row["best"] == false && row["exists"] == true));
    refuses(&["choose", "./absent.gguf"], &["absent.gguf"]);
    refuses(&["choose", "dense/model.gguf", "--quant", "IQ1_S"], &["--quant"]);
}

#[test]
fn a_gpu_that_is_too_small_gets_a_split() {
    let config = json!({
        "model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 8, "num_attention_heads": 16, "rope_theta": 1e6,
        "vocab_size": 1024, "max_position_embeddings": 4096, "intermediate_size": 256, "moe_intermediate_size": 768,
        "num_experts": 128, "num_experts_per_tok": 8,
    });
    let config = file(config.to_string());
    let row =
        |gpu| json(&["choose", name(&config), "--quant", "Q8_0", "--memory", "16GB", "--gpu-memory", gpu])[0].take();
    let [whole, split] = ["24GB", "4GB"].map(row);
    assert!(whole["split"].is_null() && split["command"].as_str().unwrap().contains("--n-cpu-moe"), "{split}");
    assert!(
        split["gpu_bytes"].as_u64() <= Some(4_000_000_000)
            && split["total_bytes"].as_u64() > whole["total_bytes"].as_u64()
    );
}
