//! Prefixes on disk, across restarts and damage.

use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use tare_engine::{Engine, Prompt, Request, Spec, Tokenizer};
use tare_tests::{copy_of, edit_json, expected_logits, fixtures, tokens, tolerance};

use crate::pool::{assert_near, conversation, lone_engine, options, pooled, start, unpooled};
use crate::recorder::{Recorder, finish, ids};
use crate::spec;

pub const AMPLE_BYTES: u64 = 1 << 30;
/// That of a page of the dense model in f16.
const FILE_BYTES: u64 = 64 * 512 + 88;

/// A task's run in a scheduler that has just started.
pub fn restarted(spec: &Spec, cache: &str, folder: &Path, limit_bytes: u64, task: Recorder) -> Recorder {
    finish(&mut start(pooled(spec, cache, 2).cache_dir(folder, limit_bytes)), [task]).remove(0)
}

/// The last to be removed come first, which for one prefix is its order.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort_by_key(|path| std::cmp::Reverse(path.metadata().unwrap().modified().unwrap()));
    paths
}

#[test]
fn a_restart_reads_only_what_is_not_on_disk() {
    let dense = [("f16", 512), ("q4_0", 512), ("t4", 460), ("t2/f16", 460)].map(|(cache, kept)| ("dense", cache, kept));
    let saved = ["hybrid", "flash-next", "gpt-oss-bf16"].map(|model| [(model, "f16", 539), (model, "t8", 524)]);
    for (model, cache, kept) in dense.into_iter().chain(saved.concat()) {
        let (spec, folder) = (spec(model), tempfile::tempdir().unwrap());
        let draws = if model == "dense" { 3 } else { 60 };
        let [first, second] =
            [(); 2].map(|()| restarted(&spec, cache, folder.path(), AMPLE_BYTES, conversation(500, 1, draws)));
        assert_eq!([first.cached_tokens, second.cached_tokens], [0, kept], "{model}, {cache}");
        assert!(cache.contains('t') || first.rows == second.rows, "{model}, {cache}");
        assert_near(&spec, cache, &second);
    }
}

#[test]
fn conversations_share_the_files_of_a_prefix_and_an_eviction_costs_no_reading() {
    let (spec, folder) = (spec("dense"), tempfile::tempdir().unwrap());
    let mut scheduler = start(pooled(&spec, "f16", 1).cache_dir(folder.path().join("new"), AMPLE_BYTES));
    let tasks = [conversation(640, 1, 1), Recorder::new(ids(9, 1024), 1), conversation(640, 2, 1)];
    assert_eq!(Vec::from_iter(finish(&mut scheduler, tasks).iter().map(|task| task.cached_tokens)), [0, 0, 640]);
    assert_eq!(files(&folder.path().join("new")).len(), 10 + 16);
    #[cfg(unix)]
    for path in files(&folder.path().join("new")).into_iter().chain([folder.path().join("new")]) {
        assert_eq!(std::os::unix::fs::PermissionsExt::mode(&path.metadata().unwrap().permissions()) & 0o077, 0);
    }
}

#[test]
fn a_damaged_file_is_never_used_and_is_written_again() {
    type Damage = fn(&mut Vec<u8>);
    let damages: [Damage; 6] = [
        |bytes| bytes[200] ^= 1,
        |bytes| bytes[8] += 1,
        |bytes| bytes[50] ^= 1,
        |bytes| bytes.truncate(bytes.len() - 1),
        |bytes| bytes.push(0),
        |bytes| bytes.clear(),
    ];
    // The hybrid's last file is its state.
    for (model, place, kept, whole) in [("dense", 3, 192, 512), ("hybrid", 3, 0, 539), ("hybrid", 8, 0, 539)] {
        let (spec, folder) = (spec(model), tempfile::tempdir().unwrap());
        let run = || restarted(&spec, "f16", folder.path(), AMPLE_BYTES, conversation(500, 1, 3));
        let expected = run().rows;
        for damage in damages {
            let path = &files(folder.path())[place];
            let mut bytes = fs::read(path).unwrap();
            damage(&mut bytes);
            fs::write(path, bytes).unwrap();
            let [damaged, mended] = [run(), run()];
            assert_eq!([damaged.cached_tokens, mended.cached_tokens], [kept, whole], "{model}");
            assert!(damaged.rows == expected && mended.rows == expected, "{model}");
        }
        // A sound file under another's name.
        let paths = files(folder.path());
        fs::copy(&paths[2], &paths[place]).unwrap();
        assert_eq!(run().cached_tokens, kept, "{model}");
    }
}

#[test]
fn other_weights_settings_or_salt_find_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let cached = |spec: &Spec, cache, salt| {
        restarted(spec, cache, folder.path(), AMPLE_BYTES, Recorder { salt, ..conversation(200, 1, 1) }).cached_tokens
    };
    let [moved, retuned, retrained] = [(); 3].map(|()| copy_of("dense"));
    edit_json(&retuned.path().join("config.json"), |config| config["rope_theta"] = 500.0.into());
    let mut weights = fs::read(retrained.path().join("model.safetensors")).unwrap();
    let middle = weights.len() / 4 * 2;
    weights[middle] ^= 1;
    fs::write(retrained.path().join("model.safetensors"), weights).unwrap();
    let [moved, retuned, retrained] = [&moved, &retuned, &retrained].map(|copy| Spec::open(copy).unwrap());
    assert_eq!([cached(&spec("dense"), "f16", None), cached(&moved, "f16", None)], [0, 192]);
    assert_eq!([cached(&retuned, "f16", None), cached(&retrained, "f16", None)], [0, 0]);
    assert_eq!([cached(&moved, "bf16", None), cached(&moved, "f16", Some(""))], [0, 0]);
}

#[test]
fn the_folder_stays_within_its_limit_and_loses_the_oldest_prefix_from_its_end() {
    let (spec, folder) = (spec("dense"), tempfile::tempdir().unwrap());
    let own = folder.path().join("notes.txt");
    let killed = folder.path().join("unfinished-abc.tare-kv");
    [&own, &killed].into_iter().for_each(|path| fs::write(path, "text").unwrap());
    // Ten files of a page each, and a little.
    let limit_bytes = 10 * FILE_BYTES + 9000;
    let cached = |seed, length| {
        let task = restarted(&spec, "f16", folder.path(), limit_bytes, Recorder::new(ids(seed, length), 1));
        assert!(folder_bytes(folder.path()) <= limit_bytes);
        task.cached_tokens
    };
    assert_eq!([cached(1, 400), cached(2, 400), cached(2, 400), cached(1, 400)], [0, 0, 384, 256]);
    assert_eq!([cached(3, 1000), cached(3, 1000)], [0, 640]);
    assert!(own.exists() && !killed.exists());
}

fn folder_bytes(folder: &Path) -> u64 {
    files(folder).iter().map(|path| path.metadata().unwrap().len()).sum()
}

#[test]
fn the_folder_is_listed_again_only_after_some_of_its_limit_has_been_written() {
    let spec = spec("dense");
    let folder = tempfile::tempdir().unwrap();
    let limit_bytes = 256 * 8 * FILE_BYTES;
    let mut scheduler = start(pooled(&spec, "f16", 1).cache_dir(folder.path(), limit_bytes));
    // Any listing finds this, and removes it.
    let foreign = folder.path().join("0.tare-kv");
    fs::File::create(&foreign).unwrap().set_len(limit_bytes).unwrap();
    for seed in 1..=4 {
        finish(&mut scheduler, [Recorder::new(ids(seed, 130), 1)]);
    }
    assert!(foreign.exists() && files(folder.path()).len() == 1 + 8);
    finish(&mut scheduler, [Recorder::new(ids(5, 130), 1)]);
    assert!(!foreign.exists());
}

#[test]
fn processes_that_share_a_folder_keep_its_limit_and_find_each_others_states() {
    let folder = tempfile::tempdir().unwrap();
    let limit_bytes = 300 * FILE_BYTES;
    let specs = ["dense", "hybrid", "hybrid"].map(spec);
    let mut all = specs.each_ref().map(|spec| start(pooled(spec, "f16", 1).cache_dir(folder.path(), limit_bytes)));
    for seed in 1..=30 {
        let cached = all.each_mut().map(|scheduler| {
            let task = finish(scheduler, [Recorder::new(ids(seed, 500), 1)]).remove(0);
            assert!(folder_bytes(folder.path()) <= limit_bytes);
            task.cached_tokens
        });
        assert_eq!(cached, [0, 0, 499]);
    }
    assert!(folder_bytes(folder.path()) > limit_bytes * 9 / 10);
}

#[test]
fn a_state_that_is_used_from_memory_stays_on_disk() {
    let spec = spec("hybrid");
    let folder = tempfile::tempdir().unwrap();
    let task = |seed| Recorder { forks: vec![339, 300], ..conversation(300, seed, 1) };
    let limit_bytes = 250_000;
    let mut scheduler = start(pooled(&spec, "f16", 2).cache_dir(folder.path(), limit_bytes));
    for seed in 1..=12 {
        finish(&mut scheduler, [task(seed)]);
    }
    assert_eq!(restarted(&spec, "f16", folder.path(), limit_bytes, task(13)).cached_tokens, 300);
    assert_eq!(restarted(&spec, "f16", folder.path(), limit_bytes, task(1)).cached_tokens, 300, "nothing was evicted");
}

#[test]
fn a_folder_that_is_deleted_meanwhile_is_made_again() {
    let spec = spec("dense");
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("prefixes");
    let mut scheduler = start(pooled(&spec, "f16", 1).cache_dir(&folder, 10 * FILE_BYTES));
    finish(&mut scheduler, [Recorder::new(ids(1, 600), 1)]);
    fs::remove_dir_all(&folder).unwrap();
    finish(&mut scheduler, [Recorder::new(ids(2, 600), 1)]);
    assert_eq!(files(&folder).len(), 9);
}

#[test]
fn a_task_that_reuses_nothing_leaves_nothing_on_disk() {
    for model in ["dense", "hybrid", "gpt-oss-bf16"] {
        let spec = spec(model);
        let folder = tempfile::tempdir().unwrap();
        let mut scheduler = start(pooled(&spec, "f16", 3).cache_tokens(1024).cache_dir(folder.path(), AMPLE_BYTES));
        let tasks = (1..=3).map(|seed| Recorder { is_afresh: true, ..Recorder::new(ids(seed, 200), 300) });
        assert!(finish(&mut scheduler, tasks).iter().any(|task| task.losses > 0), "none had to start again");
        assert!(files(folder.path()).is_empty(), "{model}");
    }
}

/// Before the window of 16 has filled, in the middle of a page, and at the end of one.
#[test]
fn rings_that_come_from_disk_give_transformers_logits() {
    let model = "gpt-oss-bf16";
    let spec = spec(model);
    let tokens = tokens(model);
    let expected = expected_logits(model);
    let vocab = expected.len() / tokens.len();
    for stored in [9, 75, 128] {
        let folder = tempfile::tempdir().unwrap();
        restarted(&spec, "f32", folder.path(), AMPLE_BYTES, Recorder::new(tokens[..=stored].into(), 30));
        let mut scheduler = start(pooled(&spec, "f32", 1).cache_dir(folder.path(), AMPLE_BYTES));
        // The slot's rings are another conversation's.
        finish(&mut scheduler, [Recorder::new(ids(1, 50), 3)]);
        let task = finish(&mut scheduler, [Recorder::new(tokens[..stored + 5].into(), 1)]).remove(0);
        assert_eq!(task.cached_tokens, stored);
        tolerance::F32.assert(&task.rows[0], &expected[(stored + 4) * vocab..][..vocab], &format!("{stored}"));
    }
}

#[test]
fn generate_shares_the_folder_with_a_scheduler() {
    for (model, cache, kept) in
        [("dense", "f16", 512), ("dense", "t8", 460), ("hybrid", "f16", 539), ("gpt-oss-bf16", "f16", 539)]
    {
        let (spec, folder) = (spec(model), tempfile::tempdir().unwrap());
        let tokenizer = Tokenizer::load(&spec).unwrap();
        let prompt = Prompt::from(conversation(500, 1, 1).prompt);
        let [first, second] = [(); 2].map(|()| {
            let mut engine =
                Engine::builder(&spec).options(options(cache)).cache_dir(folder.path(), AMPLE_BYTES).load().unwrap();
            let request = Request { max_tokens: Some(4), ..Request::default() };
            let mut sequence = engine.sequence().unwrap();
            engine.generate(&mut sequence, &tokenizer, &prompt, &request, |_| ControlFlow::Continue(())).unwrap()
        });
        assert_eq!([first.cached_tokens, second.cached_tokens], [0, kept], "{model}, {cache}");
        assert_eq!(first.reply, second.reply, "{model}, {cache}");
        let served = restarted(&spec, cache, folder.path(), AMPLE_BYTES, conversation(500, 1, 3));
        assert_eq!(served.cached_tokens, kept);
        assert_near(&spec, cache, &served);
    }
}

/// `fixtures/prefixes` is never written again: it shows that what this version stored keeps opening.
#[test]
fn files_of_the_first_version_are_used() {
    for (cache, kept) in [("q8_0", 192), ("t8", 76)] {
        let (spec, folder) = (Spec::open(fixtures().join("dense/model.gguf")).unwrap(), copy_of("prefixes"));
        let task = restarted(&spec, cache, folder.path(), AMPLE_BYTES, Recorder::new(ids(1, 200), 2));
        assert_eq!(task.cached_tokens, kept);
        let expected = unpooled(&mut lone_engine(&spec, "f32"), &task);
        tolerance::Q8_0_CACHE.assert(&task.rows.concat(), &expected, cache);
    }
}
