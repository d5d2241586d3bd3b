//! Repositories and checkpoints as people publish them.

use std::fs;

use serde_json::{Map, Value, json};
use tare_formats::{HubSettings, Spec};
use tare_tests::gguf::Gguf;
use tare_tests::hub::Hub;
use tare_tests::{copy_of, edit_json, fixtures};
use tempfile::tempdir;

use crate::remote::{fetch, settings, source};
use crate::{says, shape_of};

fn hub_of(files: &str) -> Hub {
    Hub::new(files.split(' ').map(|name| (name, Gguf::qwen3(1).text("general.name", name).bytes())))
}

#[test]
fn a_name_finds_the_model_that_people_mean() {
    for (files, tag, expected) in [
        ("M.Q8_0.gguf M.mmproj-f16.gguf M-imatrix.gguf", "", "M.Q8_0.gguf"),
        ("M.gguf M.imatrix.gguf mtp-M-Q8_0.gguf mmproj/F16.gguf", "", "M.gguf"),
        ("M.f16.gguf M.mmproj-f16.gguf", ":F16", "M.f16.gguf"),
        ("M-Q4_K_M-imatrix.gguf M-Q8_0-imatrix.gguf M-imatrix.gguf", "", "M-Q4_K_M-imatrix.gguf"),
        ("Q8_0/model.gguf Q4_0/model.gguf", ":Q8_0", "Q8_0/model.gguf"),
        ("M-Q8_0-v2.gguf M-Q4_0-v2.gguf", ":q8_0", "M-Q8_0-v2.gguf"),
        ("M-Q6_K_L_v2.gguf M-Q6_K_v2.gguf M-Q4_0.gguf", ":Q6_K", "M-Q6_K_v2.gguf"),
        ("M-Q4_0_4_4.gguf M-Q4_0.i1.gguf", ":Q4_0", "M-Q4_0.i1.gguf"),
        ("M-Q8_0.gguf M-Q4_K_M.gguf", ":latest", "M-Q4_K_M.gguf"),
        ("M-Q8_0.gguf M-Q2_K.gguf M-Q5_K_M.gguf M-F16.gguf", "", "M-Q5_K_M.gguf"),
        ("M-BF16.gguf M-Q8_0.gguf", "", "M-Q8_0.gguf"),
        ("M-Q8_0.gguf dflash-M-Q4_K_M.gguf eagle3-M-Q4_0.gguf DSpark-M-Q5_0.gguf", "", "M-Q8_0.gguf"),
        ("M-Q8_0.gguf M-DFlash-Q4_K_M.gguf MTP/M-Q4_0-MTP.gguf eagle3/M-Q4_1.gguf", "", "M-Q8_0.gguf"),
        ("Model-Q4_0.gguf dflash-Q4_0.gguf", ":Q4_0", "Model-Q4_0.gguf"),
        ("M-Q8_0.gguf dflash-M-Q4_0.gguf", ":dflash-M-Q4_0.gguf", "dflash-M-Q4_0.gguf"),
        ("M-DFlash-Q8_0.gguf M-DFlash-Q4_0.gguf", ":Q4_0", "M-DFlash-Q4_0.gguf"),
        ("M-mtp-v1-q4_k_m.gguf M-mtp-v1-q8_0.gguf", ":Q8_0", "M-mtp-v1-q8_0.gguf"),
        ("M-MTP-Q4_K_M.gguf M-Q4_K_M.gguf", "", "M-Q4_K_M.gguf"),
        ("M-MTP-Q4_K_M.gguf M-Q4_K_M.gguf", ":MTP-Q4_K_M", "M-MTP-Q4_K_M.gguf"),
        ("M-UD-Q4_K_XL.gguf mtp-M-Q4_0.gguf mmproj-F16.gguf", "", "M-UD-Q4_K_XL.gguf"),
    ] {
        let (hub, cache) = (hub_of(files), tempdir().unwrap());
        let path = fetch(&source(tag, settings(&hub, &cache))).unwrap_or_else(|error| panic!("{files}: {error}"));
        assert!(path.ends_with(expected), "{tag} of {files}: {path:?}");
    }
    for (files, tag, words) in [
        ("M.Q8_0.gguf M.mmproj-f16.gguf", ":f16", "no GGUF matches"),
        ("M-Q8_0.gguf dflash-M-Q4_0.gguf eagle3-M-Q4_0.gguf dspark-M-Q4_0.gguf", ":Q4_0", "no GGUF matches"),
        ("M-UD-Q3_K_XL.gguf M-BF16.gguf", ":UD-Q3_K_X", "no GGUF matches"),
        ("A-Q8_0.gguf B-Q8_0.gguf", "", "several"),
    ] {
        says(fetch(&source(tag, settings(&hub_of(files), &tempdir().unwrap()))), &[words]);
    }
    let folder = tempdir().unwrap();
    let [model, ..] = ["M.gguf", "M.mmproj-f16.gguf", "M-imatrix.gguf"].map(|name| Gguf::qwen3(1).write(&folder, name));
    assert_eq!(Spec::open(&folder).unwrap().origin, model.display().to_string());
}

#[test]
fn a_cached_file_of_another_type_serves_without_the_hub() {
    let (hub, cache) = (hub_of("M-Q8_0.gguf M-F16.gguf"), tempdir().unwrap());
    let model = source("", settings(&hub, &cache));
    let path = fetch(&model).unwrap();
    hub.state().faults = vec![Some(String::new()); 2].into();
    assert_eq!((fetch(&model).unwrap(), Spec::read(&model).unwrap().fetched_bytes), (path.clone(), 0));
    assert_eq!(fetch(&source("", HubSettings { offline: true, ..settings(&hub, &cache) })).unwrap(), path);
}

/// A copy of a checkpoint whose tensors' names lack `model.`.
fn unprefixed(model: &str) -> tempfile::TempDir {
    let (copy, sound) = (copy_of(model), fs::read(fixtures().join(model).join("model.safetensors")).unwrap());
    let (header, data) = sound[8..].split_at(u64::from_le_bytes(sound[..8].try_into().unwrap()) as usize);
    let tensors: Map<String, Value> = serde_json::from_slice(header).unwrap();
    let header =
        tensors.into_iter().map(|(name, entry)| (name.replace("model.", ""), entry)).collect::<Value>().to_string();
    let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat();
    fs::write(copy.path().join("model.safetensors"), bytes).unwrap();
    copy
}

#[test]
fn a_bare_decoder_without_a_head_is_an_embedding_model() {
    for tied in [true, false] {
        let copy = unprefixed("dense");
        edit_json(&copy.path().join("config.json"), |config| config["tie_word_embeddings"] = tied.into());
        let spec = Spec::open(&copy).unwrap();
        assert!(spec.embeds());
        says(shape_of(&spec), &["embedding model"]);
    }
    let with_head = Spec::open(unprefixed("moe")).unwrap();
    assert_eq!(shape_of(&with_head).unwrap(), shape_of(&Spec::open(fixtures().join("moe")).unwrap()).unwrap());
}

#[test]
fn a_whole_checkpoint_wins_over_a_stale_index_as_in_transformers() {
    let copy = copy_of("dense");
    let index = json!({"weight_map": {"model.norm.weight": "model-00001-of-00002.safetensors"}});
    fs::write(copy.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    assert_eq!(Spec::open(&copy).unwrap().tensors, Spec::open(fixtures().join("dense")).unwrap().tensors);
}

#[test]
fn yarn_without_a_factor_takes_the_ratio_of_the_windows() {
    let rope = |factor: Value| {
        let copy = copy_of("dense");
        let scaling = json!({"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": 10_240});
        edit_json(&copy.path().join("config.json"), |config| config["rope_scaling"] = scaling);
        shape_of(&Spec::open(&copy).unwrap()).unwrap().rope
    };
    assert_eq!(rope(Value::Null), rope(4.into()));
}
