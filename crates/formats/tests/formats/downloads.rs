//! A hub that fails, lies or has company.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use tare_formats::{HubSettings, Source, Spec};
use tare_tests::hub::{COMMIT, Hub, etag};
use tempfile::tempdir;

use crate::remote::{fetch, names, patterned, settings, source};
use crate::says;

const FOLDER: &str = "models--owner--model";

#[test]
fn a_passing_failure_of_any_request_is_tried_again() {
    // The requests are the listing, the file's headers and its body. The empty fault is a dropped connection.
    for (earlier, fault) in (0..3).flat_map(|at| ["429 Slow Down", "503 Busy", ""].map(|fault| (at, fault))) {
        let (hub, cache) = (Hub::new([("m.gguf", patterned())]), tempdir().unwrap());
        hub.state().faults = [vec![None; earlier], vec![Some(fault.into())]].concat().into();
        assert_eq!(fs::read(fetch(&source("", settings(&hub, &cache))).unwrap()).unwrap(), patterned());
        assert_eq!(hub.state().requests.len(), 4, "{fault:?} after {earlier}");
    }
}

#[test]
fn a_wait_that_the_server_asks_for_is_kept_or_reported() {
    let hub = Hub::new([("m.gguf", patterned())]);
    let read = |fault: &str| {
        hub.state().faults.push_back(Some(fault.into()));
        Spec::read(&Source::Url(hub.file_url("m.gguf")))
    };
    for fault in ["503 Busy\r\nRetry-After: 1", "429 Slow Down\r\nRateLimit: \"api\";r=0;t=1"] {
        let started = Instant::now();
        read(fault).unwrap();
        assert!(started.elapsed() >= Duration::from_secs(1), "{fault}");
    }
    says(read("429 Slow Down\r\nRetry-After: 86400"), &["429", "86400 s"]);
    says(read("429 Slow Down\r\nRetry-After: Fri, 31 Dec 2100 23:59:59 GMT"), &["429", "asks for a wait"]);
    says(read("400 Bad Request"), &["400"]);
}

#[test]
fn wrong_bytes_of_the_right_length_are_not_kept() {
    let (hub, cache) = (Hub::new([("m.gguf", patterned())]), tempdir().unwrap());
    let (model, folder) = (source("", settings(&hub, &cache)), cache.path().join(FOLDER));
    hub.state().corrupt_bodies = usize::MAX;
    says(fetch(&model), &["m.gguf", "SHA-256", "not kept"]);
    assert!(names(&folder.join("blobs")).is_empty() && names(&folder.join("snapshots").join(COMMIT)).is_empty());
    hub.state().corrupt_bodies = 1;
    assert_eq!(fs::read(fetch(&model).unwrap()).unwrap(), patterned());

    let (hub, cache) = (Hub::of_fixture("dense"), tempdir().unwrap());
    hub.state().corrupt_bodies = usize::MAX;
    says(fetch(&source("", settings(&hub, &cache))), &["config.json", "SHA-1"]);
}

#[test]
fn what_an_earlier_run_left_is_checked_too() {
    for (suffix, bytes) in [(".incomplete", 1000), (".incomplete", patterned().len()), ("", patterned().len())] {
        let (hub, cache) = (Hub::new([("m.gguf", patterned())]), tempdir().unwrap());
        let blobs = cache.path().join(FOLDER).join("blobs");
        fs::create_dir_all(&blobs).unwrap();
        fs::write(blobs.join(etag("m.gguf", &patterned()) + suffix), vec![7; bytes]).unwrap();
        assert_eq!(fs::read(fetch(&source("", settings(&hub, &cache))).unwrap()).unwrap(), patterned());
    }
}

#[test]
fn several_fetches_at_once_download_one_whole_file() {
    let (hub, cache) = (Hub::new([("m.gguf", patterned())]), tempdir().unwrap());
    hub.state().pause = Duration::from_millis(50);
    let model = source("", settings(&hub, &cache));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(fs::read(fetch(&model).unwrap()).unwrap(), patterned()));
        }
    });
    assert_eq!(hub.state().requests.iter().filter(|request| request.range.is_some()).count(), 1);
    assert_eq!(names(&cache.path().join(FOLDER).join("blobs")), [etag("m.gguf", &patterned())]);
}

#[test]
fn the_lock_is_the_one_that_huggingface_hub_takes() {
    let (hub, cache) = (Hub::new([("m.gguf", patterned())]), tempdir().unwrap());
    let locks = cache.path().join(".locks").join(FOLDER);
    fs::create_dir_all(&locks).unwrap();
    let lock = File::create(locks.join(etag("m.gguf", &patterned()) + ".lock")).unwrap();
    lock.lock().unwrap();
    let model = source("", settings(&hub, &cache));
    let fetching = std::thread::spawn(move || fetch(&model).unwrap());
    while hub.state().requests.len() < 2 {
        std::thread::yield_now();
    }
    std::thread::sleep(Duration::from_millis(200));
    assert_eq!(hub.state().requests.len(), 2);
    drop(lock);
    assert_eq!(fs::read(fetching.join().unwrap()).unwrap(), patterned());
}

#[test]
fn a_file_comes_in_bounded_ranges_whether_or_not_they_tell_its_size() {
    for hides_sizes in [false, true] {
        let (hub, cache) = (Hub::new([("m.gguf", patterned())]), tempdir().unwrap());
        // `huggingface_hub`'s MAX_HTTP_DOWNLOAD_SIZE.
        hub.state().largest_range = Some(50_000_000_000);
        hub.state().shortens_ranges_to = Some(20_000);
        hub.state().hides_sizes = hides_sizes;
        assert_eq!(fs::read(fetch(&source("", settings(&hub, &cache))).unwrap()).unwrap(), patterned());
        let ranges = hub.state().requests.iter().filter(|request| request.range.is_some()).count();
        assert_eq!(ranges, patterned().len().div_ceil(20_000) + usize::from(hides_sizes));
    }
}

#[test]
fn small_files_of_a_git_sha256_repository_are_checked_by_its_hash() {
    let (hub, cache) = (Hub::of_fixture("dense"), tempdir().unwrap());
    hub.state().is_git_sha256 = true;
    hub.state().files.insert("chat_template.jinja".into(), b"Hello, World!".to_vec().into());
    let model = source("", settings(&hub, &cache));
    hub.state().corrupt_bodies = 2;
    says(fetch(&model), &["config.json", "corrupt"]);
    fetch(&model).unwrap();
    // From `git hash-object`, in a repository made with `--object-format=sha256`.
    let blob = cache.path().join(FOLDER).join("blobs/e118a058f018dda253bb692320c940091b15e4f19067e12fff110606a111f5da");
    assert_eq!(names(&cache.path().join(FOLDER).join("snapshots").join(COMMIT)).len(), 6);
    assert!(cfg!(windows) || blob.exists());
}

#[test]
fn a_refusal_gives_the_hubs_words_and_never_the_token() {
    let (hub, cache) = (Hub::of_fixture("dense"), tempdir().unwrap());
    let model = source("", HubSettings { token: Some("hf_secret".into()), ..settings(&hub, &cache) });
    hub.state().faults.push_back(Some("403 Forbidden\r\nX-Error-Message: hf_secret awaits the authors’ review".into()));
    says(fetch(&model), &["403", "[token] awaits the authors’ review"]);
}

#[test]
fn a_checkpoint_that_was_fetched_in_part_is_completed() {
    let (hub, cache) = (Hub::of_fixture("dense"), tempdir().unwrap());
    hub.state().files.insert("1_Pooling/config.json".into(), b"{}".to_vec().into());
    let model = source("", settings(&hub, &cache));
    let entry = fetch(&model).unwrap();
    for name in ["generation_config.json", "1_Pooling/config.json"] {
        fs::remove_file(entry.with_file_name(name)).unwrap();
        fetch(&model).unwrap();
        assert!(entry.with_file_name(name).exists(), "{name}");
    }
}
