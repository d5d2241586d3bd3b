//! `run --image`, and the tower in a plan.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tare_engine::Spec;
use tare_tests::gguf::Gguf;
use tare_tests::hub::{Hub, REPOSITORY};
use tare_tests::vision::{CHECKPOINTS, CONVERTED, cases, converted, picture};
use tare_tests::{fixtures, ollama};

use crate::{command, file, finish, json, name, refuses, succeeds};

const MODEL: &str = "vision/qwen3.5";
const PICTURE: &str = "vision/images/plain.png";
const ASKING: [&str; 9] = ["--image", PICTURE, "The cache stores", "--temp", "0", "-n", "8", "--kv", "f32"];

#[test]
fn run_gives_transformers_answer_within_the_plan() {
    let folder = converted("qwen3.5");
    let mmproj = folder.path().join("mmproj-model.gguf");
    for model in [&[MODEL][..], &["vision/qwen3.5/model.gguf", "--mmproj", name(&mmproj)]] {
        let report = json(&[&["run"], model, &ASKING].concat());
        assert_eq!((&report["tokens"], &report["image_tokens"]), (&json!(cases("qwen3.5")[0].greedy), &json!(96)));
        assert!(report["peak_rss_bytes"].as_u64().unwrap() < report["planned_bytes"].as_u64().unwrap());
    }
    assert_eq!(json(&[&["run", MODEL, "--max-image-tokens", "24"], &ASKING[..]].concat())["image_tokens"], 24);
}

#[test]
fn the_tower_is_planned_only_where_it_may_be_used_and_fits() {
    let vision_bytes = |flags: &[&str]| json(&[&["fit", MODEL], flags].concat())["vision_bytes"].as_u64().unwrap();
    assert!(vision_bytes(&[]) > 0);
    assert_eq!(vision_bytes(&["--max-image-tokens", "0"]), 0);
    assert_eq!(vision_bytes(&["--memory", "200MB"]), 0);
    assert!(succeeds(&["fit", MODEL, "--memory", "200MB"]).stderr.contains("reads only text here"));
    assert!(json(&["run", MODEL, "hi", "-n", "1"])["planned_bytes"].as_u64().unwrap() < vision_bytes(&[]));
}

#[test]
fn a_measurement_decodes_the_largest_image() {
    let measured = &json(&["fit", MODEL, "--measure", "-c", "256", "--device", "cpu"])["measured"];
    let [peak, planned] = ["peak_rss_bytes", "planned_bytes"].map(|key| measured[key].as_u64().unwrap());
    // Its samples, and its file.
    assert!((4 * 8192 * 8192 + (64 << 20)..=planned).contains(&peak), "{measured}");
}

#[test]
fn the_projector_in_ollamas_store_is_the_tower() {
    let folder = converted("qwen3.5");
    let store = tempfile::tempdir().unwrap();
    ollama::store(store.path(), "m", &Gguf::read(&folder.path().join("model.gguf")), &[("projector", "")]);
    std::fs::copy(folder.path().join("mmproj-model.gguf"), store.path().join("blobs/sha256-mprojector")).unwrap();
    let mut run = command(&[&["run", "ollama:m", "--json"], &ASKING[..]].concat());
    let ran = finish(run.env("OLLAMA_MODELS", store.path()));
    let report: Value = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}"));
    assert_eq!(report["tokens"], json!(cases("qwen3.5")[0].greedy));
}

#[test]
fn what_cannot_be_shown_is_refused() {
    refuses(&["run", "dense", "--image", PICTURE, "hi"], &["has no image tower"]);
    refuses(&["run", "hybrid/model.gguf", "--image", PICTURE, "hi"], &["without its mmproj"]);
    refuses(&["run", MODEL, "--image", PICTURE, "hi", "--max-image-tokens", "0"], &["--max-image-tokens 0"]);
    refuses(&["run", MODEL, "--image", "absent.png", "hi"], &["absent.png"]);
    refuses(&["run", MODEL, "--image", "README.md", "hi"], &["README.md", "not a PNG"]);
    refuses(&["run", MODEL, "--mmproj", "dense/model.gguf", "hi"], &["clip.projector_type"]);
    let cut = file(&picture("plain.png")[..200]);
    refuses(&["run", MODEL, "--image", name(&cut), "hi"], &[name(&cut), "damaged"]);
}

#[test]
fn quantize_writes_the_converters_mmproj() {
    let folder = tempfile::tempdir().unwrap();
    for model in CHECKPOINTS {
        let out = folder.path().join(format!("{model}-F32.gguf"));
        let report = json(&["quantize", &format!("vision/{model}"), name(&out), "--type", "F32"]);
        assert_eq!(
            json(&[&["run", name(&out)], &ASKING[..]].concat())["tokens"],
            json!(cases(model)[0].greedy),
            "{model}"
        );
        if !CONVERTED.contains(&model) {
            continue;
        }
        let theirs = fixtures().join("vision").join(model).join("mmproj-model.gguf");
        let [mut written, mut expected] = [Path::new(report["mmproj"].as_str().unwrap()), &theirs].map(Gguf::read);
        let [own, wanted] = [Path::new(report["mmproj"].as_str().unwrap()), &theirs].map(|it| Spec::open(it).unwrap());
        assert_eq!(own.tensors.len(), wanted.tensors.len());
        for tensor in wanted.tensors.iter() {
            let [one, other] = [&mut written, &mut expected].map(|file| file.take(&tensor.name).unwrap());
            assert!((one.shape, one.kind, one.bytes) == (other.shape, other.kind, other.bytes), "{}", tensor.name);
        }
    }
}

#[test]
fn an_mmproj_is_planned_fetched_and_removed_with_its_model() {
    let folder = converted("qwen3.5");
    let [model, mmproj] =
        ["model.gguf", "mmproj-model.gguf"].map(|file| std::fs::read(folder.path().join(file)).unwrap());
    let hub = Hub::new([("M-Q4_K_M.gguf", model.clone()), ("M-Q8_0.gguf", model), ("mmproj-F16.gguf", mmproj)]);
    let cache = tempfile::tempdir().unwrap();
    let ask = |arguments: &[&str]| {
        let mut command = command(&[arguments, &["--json"]].concat());
        let ran =
            finish(command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &hub.url).env("HF_HUB_CACHE", cache.path()));
        serde_json::from_str::<Value>(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}"))
    };
    let [first, second] = ["Q4_K_M", "Q8_0"].map(|tag| format!("{REPOSITORY}:{tag}"));
    assert!(ask(&["fit", &first])["vision_bytes"].as_u64().unwrap() > 0);
    let path = PathBuf::from(ask(&["pull", &second])["path"].as_str().unwrap()).with_file_name("mmproj-F16.gguf");
    assert_eq!(ask(&[&["run", &first], &ASKING[..]].concat())["tokens"], json!(cases("qwen3.5")[0].greedy));
    for (model, stays) in [(first, true), (second, false)] {
        ask(&["rm", &model, "--yes"]);
        assert_eq!(path.exists(), stays);
    }
}
