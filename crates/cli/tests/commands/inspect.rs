use std::fs;

use serde_json::{Value, json};
use tare_tests::gguf::Gguf;
use tare_tests::hub::{Hub, REPOSITORY};

use crate::{command, file, finish, json, name, refuses, succeeds};

/// [`Gguf::qwen3`] of one layer: the embedding, attention with its norms, the feed-forward and three norms.
const PARAMETERS: u64 = 6400 + (24_576 + 64) + 18_432 + 3 * 64;

fn with_env(arguments: &[&str], variables: &[(&str, &str)]) -> Value {
    let ran = finish(command(arguments).arg("--json").env_remove("HF_HUB_OFFLINE").envs(variables.iter().copied()));
    assert_eq!(ran.status, Some(0), "{ran:?}");
    serde_json::from_str(&ran.stdout).unwrap()
}

#[test]
fn the_report_has_every_promised_key() {
    let model = file(Gguf::qwen3(1).bytes());
    let report = json(&["inspect", name(&model), "--tensors"]);
    for key in ["total", "active", "stored"] {
        assert_eq!(report["parameters"][key], PARAMETERS);
    }
    assert_eq!(report["parameters"]["non_embedding"], PARAMETERS - 6400);
    let figures =
        ["architecture", "kv_bytes_per_token", "tensor_count", "tensor_bytes", "bits_per_weight", "fetched_bytes"];
    assert_eq!(json!(figures.map(|key| &report[key])), json!(["qwen3", 256, 13, 4 * PARAMETERS, 32.0, 0]));
    assert_eq!(report["by_type"]["F32"]["values"], PARAMETERS);
    assert_eq!(report["by_role"]["feed_forward"]["bytes"], 4 * 18_432);
    assert_eq!(report["tensors"][1]["shape"], json!([128, 64]));
    assert_eq!(report["kv_by_type"]["q8_0"]["scale_bytes_per_token"], 8);
    assert_eq!(json(&["inspect", name(&model), "--kv", "q8_0"])["kv_bytes_per_token"], 136);
    let text = succeeds(&["inspect", name(&model)]).stdout;
    for words in ["49,664", "as Qwen counts", "as OpenAI counts", "1 × 2 × 32 × 2 (f16)", "adds up", "`tare run` takes"]
    {
        assert!(text.contains(words), "{words}: {text}");
    }
}

#[test]
fn stray_bytes_are_a_no_and_missing_ones_an_error() {
    let bytes = Gguf::qwen3(1).bytes();
    let ran = finish(&mut command(&["inspect", name(&file([&bytes[..], &[0; 100]].concat()))]));
    assert!(ran.status == Some(1) && ran.stdout.contains("off by 100"), "{ran:?}");
    refuses(&["inspect", name(&file(&bytes[..bytes.len() - 100]))], &["incomplete download"]);
    refuses(&["inspect", name(&file("{}"))], &["model_type"]);
}

#[test]
fn an_unknown_architecture_says_what_it_cannot_know_and_controls_are_escaped() {
    let model = file(Gguf::default().text("general.architecture", "new\x1b[2J").floats("a\x1b]0;\n", &[8, 4]).bytes());
    let report = json(&["inspect", name(&model)]);
    assert_eq!(
        json!([report["parameters"]["total"], report["kv_bytes_per_token"], report["runs"]]),
        json!([32, null, false])
    );
    let text = succeeds(&["inspect", name(&model), "--tensors"]).stdout;
    assert!(text.contains("cannot be priced") && text.contains("a\\u{1b}]0;\\n") && !text.contains('\x1b'), "{text}");
    assert_eq!(json(&["inspect", name(&file(r#"{"model_type":"new"}"#))])["parameters"]["total"], Value::Null);
}

#[test]
fn the_ollama_store_is_read_in_place() {
    let store = tempfile::tempdir().unwrap();
    let manifests = store.path().join("manifests/registry.ollama.ai/library/qwen2.5");
    [&manifests, &store.path().join("blobs")].iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    Gguf::qwen3(1).write(store.path().join("blobs"), "sha256-ab12");
    let layers = json!({ "layers": [
        { "mediaType": "application/vnd.ollama.image.template", "digest": "sha256:ff" },
        { "mediaType": "application/vnd.ollama.image.model", "digest": "sha256:ab12" },
    ] });
    ["7b-q4_K_M", "latest"].iter().for_each(|tag| fs::write(manifests.join(tag), layers.to_string()).unwrap());
    for model in ["ollama:qwen2.5:7b-q4_k_m", "ollama:qwen2.5"] {
        assert_eq!(
            with_env(&["inspect", model], &[("OLLAMA_MODELS", name(&store))])["parameters"]["total"],
            PARAMETERS
        );
    }
    let ran = finish(command(&["inspect", "ollama:qwen2.5:72b"]).env("OLLAMA_MODELS", name(&store)));
    assert!(ran.status == Some(2) && ran.stderr.contains("qwen2.5:72b: not in the Ollama store"), "{ran:?}");
}

#[test]
fn a_repository_of_ggufs_is_one_table_and_nothing_is_stored() {
    let (small, large) = (Gguf::qwen3(1).bytes(), Gguf::qwen3(2).bytes());
    let sizes = json!([small.len(), large.len(), null]);
    let hub = Hub::new([("m-F16.gguf", large), ("m-Q8_0.gguf", small), ("m-Q2_K.gguf", b"<html>".to_vec())]);
    let home = tempfile::tempdir().unwrap();
    hub.state().token = Some("secret".into());
    let variables = [("HF_ENDPOINT", &*hub.url), ("HF_HOME", name(&home)), ("HF_TOKEN", "secret")];
    let report = with_env(&["inspect", REPOSITORY, "--memory", "1GB"], &variables);
    let column = |key| report["files"].as_array().unwrap().iter().map(|file| file[key].clone()).collect::<Value>();
    assert_eq!((column("bytes"), column("max_context")), (sizes, json!([8192, 8192, null])));
    assert!(column("error")[2].as_str().unwrap().contains("HTML"));
    assert_eq!(with_env(&["inspect", &format!("{REPOSITORY}:q8_0")], &variables)["parameters"]["total"], PARAMETERS);
    assert_eq!(home.path().read_dir().unwrap().count(), 0);
}
