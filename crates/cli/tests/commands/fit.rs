use serde_json::{Value, json};
use tare_tests::gguf::Gguf;
use tare_tests::hub::{Hub, REPOSITORY};

use crate::{command, file, finish, json, name, refuses, succeeds};

fn does_not_fit(arguments: &[&str]) -> Value {
    let ran = finish(command(arguments).arg("--json"));
    assert_eq!(ran.status, Some(1), "{ran:?}");
    serde_json::from_str(&ran.stdout).unwrap()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
fn the_parts_make_the_total_and_one_byte_less_does_not_fit() {
    let (chat, embedder) = (file(Gguf::qwen3(2).bytes()), file(Gguf::qwen3(1).number("qwen3.pooling_type", 1).bytes()));
    let models = ["fit", name(&chat), name(&embedder), "--slots", "3", "--memory"];
    let report = json(&[&models[..], &["8GiB"]].concat());
    let parts =
        |model: &Value| ["weights", "kv", "scratch", "runtime"].map(|part| number(&model[format!("{part}_bytes")]));
    let [first, second] = [0, 1].map(|index| parts(&report["models"][index]));
    assert_eq!((first[1], second[1], number(&report["memory_bytes"])), (3 * 4096 * 512, 0, 8 << 30));
    let total: u64 = first.iter().chain(&second).sum();
    assert_eq!(json!([report["total_bytes"], report["max_context"]]), json!([total, 8192]));

    let exact = json(&[&models[..], &[&*total.to_string()]].concat());
    assert_eq!(json!([exact["fits"], exact["spare_slots"], exact["max_context"]]), json!([true, 0, 4096]));
    let short = does_not_fit(&[&models[..], &[&*(total - 1).to_string()]].concat());
    assert_eq!(
        json!([short["fits"], short["advice"][0]["context"], short["advice"][1]["kv"]]),
        json!([false, 4095, "t8"])
    );
}

#[test]
fn a_smaller_file_of_the_same_model_is_offered() {
    let folder = tempfile::tempdir().unwrap();
    let mut halved = Gguf::qwen3(2);
    halved.tensors.iter_mut().for_each(|tensor| tensor.2 = 1);
    let (large, small) = (Gguf::qwen3(2).write(&folder, "m-F32.gguf"), halved.write(&folder, "m-F16.gguf"));
    Gguf::qwen3(1).write(&folder, "another-model.gguf");
    let memory = json(&["fit", name(&small), "--memory", "1GB"])["total_bytes"].to_string();
    let report = does_not_fit(&["fit", name(&large), "--memory", &memory]);
    let offered = report["advice"].as_array().unwrap().last().unwrap();
    assert!(offered["model"].as_str().unwrap().ends_with("m-F16.gguf"), "{offered}");
}

#[test]
fn a_job_is_timed_from_given_or_measured_rates() {
    let job = |flags: &[&str]| {
        json(&[&["fit", "dense", "--memory", "1GB", "--job", "120+27"], flags].concat())["jobs"][0].clone()
    };
    assert_eq!(job(&["--rate", "19.69"])["jobs_per_hour"].as_f64().unwrap().round(), 482.0);
    assert_eq!(job(&["--rate", "60,9"])["seconds_per_job"], 5.0);
    let measured = job(&[]);
    assert!(measured["rates_origin"] == "measured" && measured["jobs_per_hour"].as_f64() > Some(0.0));
    refuses(&["fit", "dense", "--job", "120"], &["120+27"]);
    refuses(&["fit", "dense", "--job", "120+27", "--rate", "0"], &["above 0"]);
    refuses(&["fit", "dense", "--memory", "1GB", "--job", "120+27", "-c", "64"], &["147", "64"]);
}

#[test]
fn the_text_labels_each_part_and_the_plot_is_written() {
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("memory.svg");
    let text = succeeds(&["fit", "moe", "--memory", "64MB", "--plot", name(&plot)]).stdout;
    for words in ["read", "computed", "estimated", "░", "Fits", "Largest context", "Spare conversation slots"] {
        assert!(text.contains(words), "{words}: {text}");
    }
    let svg = std::fs::read_to_string(plot).unwrap();
    assert!(svg.starts_with("<svg") && svg.matches("<polygon").count() == 4 && svg.contains("scratch"));
    refuses(&["fit", "moe", "--memory", "1GB", "--plot", "memory.png"], &["memory.png", "SVG"]);
    refuses(&["fit", "moe", "--memory", "lots"], &["8GB"]);
    for arguments in [["fit", "moe", "--memory"], ["fit", "moe", "--gpu-memory"], ["serve", "moe", "--memory"]] {
        refuses(&[&arguments[..], &["16"]].concat(), &["unit", "16GB"]);
    }
}

#[test]
fn a_cache_that_cannot_fit_is_refused_before_the_download() {
    let (hub, home) = (Hub::new([("m.gguf", Gguf::qwen3(64).bytes())]), tempfile::tempdir().unwrap());
    for arguments in [&["run", REPOSITORY, "hello"][..], &["bench", REPOSITORY], &["bench", REPOSITORY, "dense"]] {
        let mut command = command(arguments);
        command
            .args(["-c", "1000000k"])
            .env_remove("HF_HUB_OFFLINE")
            .env("HF_ENDPOINT", &hub.url)
            .env("HF_HOME", name(&home));
        let ran = finish(&mut command);
        assert!(
            ran.status == Some(1) && ran.stderr.contains("does not fit") && ran.stderr.contains("--ctx "),
            "{ran:?}"
        );
    }
    assert_eq!(home.path().read_dir().unwrap().count(), 0);
}

#[test]
fn random_weights_come_from_a_config_or_a_remote_header() {
    let hub = Hub::of_fixture("blocks");
    let bench = |flags: &[&str]| json(&[&["bench", "-p", "8", "-n", "4", "-r", "1"], flags].concat())[0].clone();
    for (real, stand_in) in [("moe", "moe/config.json"), ("blocks/model.gguf", &hub.file_url("model.gguf"))] {
        let (real, random) = (bench(&[real]), bench(&[stand_in, "--random-weights"]));
        assert_eq!(random["active_parameters"], real["active_parameters"]);
        assert!(random["decode_tokens_per_s"].as_f64() > Some(0.0));
    }
    let read = |mix| number(&bench(&["dense/config.json", "--random-weights", "--quant", mix])["read_bytes_per_token"]);
    assert!(read("q8_0") < read("F16"));
}
