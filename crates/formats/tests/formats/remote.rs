use std::fs;
use std::path::Path;

use tare_formats::{HubModel, HubSettings, Result, Source, Spec};
use tare_tests::fixtures;
use tare_tests::gguf::Gguf;
use tare_tests::hub::{COMMIT, Hub, REPOSITORY};
use tempfile::{TempDir, tempdir};

use crate::{says, shape_of};

pub fn settings(hub: &Hub, cache: &TempDir) -> HubSettings {
    HubSettings { endpoint: hub.url.clone(), cache: cache.path().into(), token: None, offline: false }
}

pub fn source(tag: &str, settings: HubSettings) -> Source {
    Source::Hub(HubModel::parse(&format!("{REPOSITORY}{tag}"), settings).unwrap())
}

pub fn fetch(source: &Source) -> Result<std::path::PathBuf> {
    let Source::Local { path, .. } = source.fetch(&mut |_, _, _| {})? else { panic!("not local") };
    Ok(path)
}

pub fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// About 1.4 MB of header, then 64 MB of data.
fn large() -> Gguf {
    let tokens: Vec<String> = (0..80_000).map(|id| format!("token{id}")).collect();
    Gguf::qwen3(1).texts("tokenizer.ggml.tokens", &tokens).floats("per_layer_token_embd.weight", &[16 << 20])
}

/// A model of about 160 kB whose data is not all zeros.
pub fn patterned() -> Vec<u8> {
    let (mut bytes, start) = (Gguf::qwen3(1).bytes(), Gguf::qwen3(1).header().len());
    (start..bytes.len()).for_each(|at| bytes[at] = (at % 251) as u8);
    bytes
}

#[test]
fn a_url_is_read_by_ranges_and_every_byte_is_counted() {
    let (hub, folder) = (Hub::new([("my model.gguf", large().bytes())]), tempdir().unwrap());
    let spec = Spec::read(&Source::Url(hub.file_url("my model.gguf"))).unwrap();
    assert_eq!(spec.tensors, Spec::open(large().write(&folder, "m")).unwrap().tensors);
    assert_eq!(spec.fetched_bytes, hub.state().sent_bytes);
    assert!(spec.fetched_bytes <= large().header().len() as u64 + (1 << 20));
}

#[test]
fn a_server_that_ignores_ranges_is_hung_up_on() {
    let hub = Hub::new([("m.gguf", large().bytes())]);
    hub.state().ignores_ranges = true;
    let spec = Spec::read(&Source::Url(hub.file_url("m.gguf"))).unwrap();
    assert_eq!(spec.files[0].bytes, Some(large().bytes().len() as u64));
    // The sockets' buffers take some megabytes that are never read.
    assert!(spec.fetched_bytes < 2 << 20 && hub.state().sent_bytes < 32 << 20);
}

#[test]
fn a_cut_connection_is_picked_up_or_reported() {
    let hub = Hub::new([("m.gguf", large().bytes())]);
    let read = || Spec::read(&Source::Url(hub.file_url("m.gguf")));
    hub.state().cut_after = Some(500_000);
    assert_eq!(read().unwrap().architecture, "qwen3");
    hub.state().cut_at = Some(100_000);
    says(read(), &["m.gguf", "cut at byte 100000"]);
    hub.state().ignores_ranges = true;
    says(read(), &["m.gguf", "cut"]);
}

#[test]
fn refusals_say_what_to_do() {
    let (hub, cache) = (Hub::new([("page.gguf", b"<html>".to_vec()), ("empty.gguf", Vec::new())]), tempdir().unwrap());
    says(Spec::read(&Source::Url(hub.file_url("absent.gguf"))), &["absent.gguf", "404"]);
    says(Spec::read(&Source::Url(hub.file_url("page.gguf"))), &["HTML"]);
    says(Spec::read(&Source::Url(hub.file_url("empty.gguf"))), &["empty"]);
    says(Spec::read(&source("-typo", settings(&hub, &cache))), &["owner/model-typo", "404"]);
    says(Spec::read(&source(":Q9", settings(&hub, &cache))), &["Q9", "page.gguf"]);
    hub.state().token = Some("secret".into());
    says(Spec::read(&source("", settings(&hub, &cache))), &["401", "HF_TOKEN"]);
}

#[test]
fn the_token_goes_to_the_hub_and_not_across_a_redirect() {
    let (hub, store, cache) = (Hub::of_fixture("moe-step"), Hub::of_fixture("moe-step"), tempdir().unwrap());
    hub.state().token = Some("secret".into());
    hub.state().redirect = Some(store.url.clone());
    let model = source("", HubSettings { token: Some("secret".into()), ..settings(&hub, &cache) });
    let local = Spec::open(fixtures().join("moe-step")).unwrap();
    assert_eq!(Spec::read(&model).unwrap().tensors, local.tensors);
    assert_eq!(Spec::open(fetch(&model).unwrap()).unwrap().tensors, local.tensors);
    let requests = store.state().requests.clone();
    assert!(!requests.is_empty() && requests.iter().all(|request| request.authorization.is_none()));
    assert!(!format!("{model:?}").contains("secret"));
}

#[test]
fn a_gated_hub_may_redirect_to_itself() {
    let (hub, cache) = (Hub::of_fixture("dense"), tempdir().unwrap());
    hub.state().token = Some("secret".into());
    hub.state().redirect = Some(String::new());
    let model = source("", HubSettings { token: Some("secret".into()), ..settings(&hub, &cache) });
    assert_eq!(Spec::read(&model).unwrap().architecture, "qwen3");
}

#[test]
fn only_needed_files_are_fetched_and_a_cached_model_needs_no_network() {
    let (hub, cache) = (Hub::of_fixture("dense"), tempdir().unwrap());
    says(fetch(&source("", HubSettings { offline: true, ..settings(&hub, &cache) })), &["HF_HUB_OFFLINE"]);
    assert!(hub.state().requests.is_empty());

    let model = source("", settings(&hub, &cache));
    let entry = fetch(&model).unwrap();
    let repository = cache.path().join("models--owner--model");
    assert_eq!(entry, repository.join("snapshots").join(COMMIT).join("model.safetensors"));
    assert_eq!(fs::read_to_string(repository.join("refs/main")).unwrap(), COMMIT);
    let needed =
        ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"];
    assert_eq!(names(entry.parent().unwrap()), needed);
    assert_eq!(fs::read(&entry).unwrap(), fs::read(fixtures().join("dense/model.safetensors")).unwrap());

    hub.state().requests.clear();
    assert_eq!((fetch(&model).unwrap(), Spec::read(&model).unwrap().fetched_bytes), (entry, 0));
    assert!(hub.state().requests.is_empty());
}

#[test]
fn a_broken_download_leaves_no_model_and_resumes() {
    let (hub, cache) = (Hub::new([("m-Q8_0.gguf", patterned())]), tempdir().unwrap());
    let model = source(":q8_0", settings(&hub, &cache));
    hub.state().cut_at = Some(100_000);
    says(fetch(&model), &["m-Q8_0.gguf", "resume"]);
    assert!(names(&cache.path().join("models--owner--model/snapshots").join(COMMIT)).is_empty());

    hub.state().cut_at = None;
    hub.state().cut_after = Some(9000);
    let mut first = None;
    model.fetch(&mut |_, done, total| _ = first.get_or_insert((done, total))).unwrap();
    assert_eq!(first, Some((100_000, patterned().len() as u64)));
    assert_eq!(fs::read(fetch(&model).unwrap()).unwrap(), patterned());
}

#[test]
fn a_download_starts_over_where_ranges_are_ignored() {
    let (hub, cache) = (Hub::new([("m.gguf", patterned())]), tempdir().unwrap());
    hub.state().ignores_ranges = true;
    hub.state().cut_at = Some(100_000);
    let model = source("", settings(&hub, &cache));
    says(fetch(&model), &["cut"]);
    hub.state().cut_at = None;
    assert_eq!(fs::read(fetch(&model).unwrap()).unwrap(), patterned());
}

#[test]
fn a_tag_picks_one_model_of_many_with_all_its_shards() {
    let plain = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K.gguf", "m-F16.gguf", "m-IQ4_XS.gguf", "mmproj-F16.gguf"];
    let shards = [
        ("BF16/m-BF16-00001-of-00002.gguf", Gguf::model("qwen3", 1).shard(0, 2).bytes()),
        ("BF16/m-BF16-00002-of-00002.gguf", Gguf::default().shard(1, 2).with_qwen3_tensors(1).bytes()),
    ];
    let hub =
        Hub::new(plain.map(|name| (name, Gguf::qwen3(1).text("general.name", name).bytes())).into_iter().chain(shards));
    let cache = tempdir().unwrap();
    let picks = [
        (":f16", "m-F16.gguf"),
        ("", "m-Q4_K_M.gguf"),
        (":Q4_K", "m-Q4_K.gguf"),
        (":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (":m-IQ4_XS.gguf", "m-IQ4_XS.gguf"),
        (":bf16", "BF16/m-BF16-00001-of-00002.gguf"),
    ];
    for (tag, file) in picks {
        let model = source(tag, settings(&hub, &cache));
        let remote = shape_of(&Spec::read(&model).unwrap()).unwrap();
        let path = fetch(&model).unwrap();
        assert!(path.ends_with(file), "{tag}: {path:?}");
        assert_eq!(shape_of(&Spec::open(path).unwrap()).unwrap(), remote);
    }
    assert_eq!(source("", settings(&hub, &cache)).neighbours().unwrap().len(), 6);
}

#[test]
fn a_listed_name_cannot_leave_the_cache() {
    let (hub, cache) = (Hub::new([("../../../m.gguf", patterned())]), tempdir().unwrap());
    says(fetch(&source("", settings(&hub, &cache))), &["leaves the model's folder"]);
}
