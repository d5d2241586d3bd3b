//! `pull`, `list` and `rm`.

mod damage;
mod machine;
mod names;
#[cfg(unix)]
mod shared_blobs;
mod short_names;

use std::fs;

use serde_json::{Value, json};
use tare_tests::hub::{COMMIT, Hub, REPOSITORY};

use self::machine::{LATER, Machine, assert_refused, gguf};
use crate::hub::with;

#[test]
fn pull_says_the_size_and_the_fit_first_and_fetches_once() {
    let machine = Machine::of_two_ggufs();
    let ran = machine.run(&["pull", "owner/model:q8_0", "--memory", "2MB"]);
    let place = |words: &str| ran.stderr.find(words).unwrap_or_else(|| panic!("{words}: {ran:?}"));
    assert!(ran.status == Some(0) && place("does not fit") < place("downloading"), "{ran:?}");

    machine.hub.state().requests.clear();
    let again = machine.json(&["pull", "owner/model:q8_0", "--memory", "1GB"]);
    assert_eq!([&again["fetched"], &again["fits"], &again["runs"]], [false, true, true]);
    assert_eq!(again["bytes"], gguf("qwen2").len());
    assert_eq!(fs::read(again["path"].as_str().unwrap()).unwrap(), gguf("qwen2"));
    assert!(machine.hub.state().requests.iter().all(|it| it.method == "HEAD" || it.path.starts_with("/api/")));
}

#[test]
fn pull_updates_one_model_and_keeps_the_repositorys_others() {
    let machine = Machine::of_two_ggufs();
    machine.json(&["pull", REPOSITORY]);
    machine.json(&["pull", "owner/model:Q8_0"]);
    machine.hub.state().push(LATER, "m-Q4_K_M.gguf", gguf("yarn"));
    let updated = machine.json(&["pull", REPOSITORY]);
    assert_eq!(fs::read(updated["path"].as_str().unwrap()).unwrap(), gguf("yarn"));
    let earlier = format!("owner/model@{COMMIT}:Q4_K_M");
    let latest = ["owner/model:Q4_K_M", "owner/model:Q8_0"];
    assert_eq!(machine.listed(), [latest[0], latest[1], &earlier]);

    assert_eq!(machine.json(&["rm", &earlier, "--yes"])["freed_bytes"], gguf("dense").len());
    assert_eq!(machine.listed(), latest);
    let offline = machine.offline(&["kv", "owner/model:Q8_0", "a"]);
    assert_eq!(offline.status, Some(0), "{offline:?}");
}

#[test]
fn without_symbolic_links_a_file_of_two_commits_counts_once() {
    let machine = Machine::of_two_ggufs();
    let pull = |model| with(&machine.hub, &machine.home, &[("HF_HUB_DISABLE_SYMLINKS", "1")], &["pull", model]);
    assert_eq!(pull("owner/model:Q8_0").status, Some(0));
    machine.hub.state().push(LATER, "m-Q4_K_M.gguf", gguf("yarn"));
    assert_eq!(pull(REPOSITORY).status, Some(0));
    assert_eq!(machine.listed(), ["owner/model:Q4_K_M", "owner/model:Q8_0"]);
    let of_one_commit = machine.run(&["rm", &format!("owner/model@{COMMIT}:Q8_0")]);
    assert!(of_one_commit.stderr.contains("frees 0 B"), "{of_one_commit:?}");
    assert_eq!(machine.json(&["rm", "owner/model:Q8_0", "--yes"])["freed_bytes"], gguf("qwen2").len());
}

#[test]
fn turning_symbolic_links_off_takes_no_blob_from_another_commit() {
    let machine = Machine::of_two_ggufs();
    machine.json(&["pull", REPOSITORY]);
    machine.hub.state().push(LATER, "README.md", b"new".to_vec());
    let ran = with(&machine.hub, &machine.home, &[("HF_HUB_DISABLE_SYMLINKS", "1")], &["pull", REPOSITORY]);
    assert_eq!(ran.status, Some(0), "{ran:?}");
    assert_eq!(fs::read(machine.snapshot().join("m-Q4_K_M.gguf")).unwrap(), gguf("dense"));
}

#[test]
fn list_has_ollamas_models_and_says_what_does_not_run() {
    let machine = Machine::of(Hub::of_fixture("moe"));
    assert_eq!(machine.json(&["list"]), json!([]));
    machine.json(&["pull", REPOSITORY]);
    let store = machine.home.path().join("ollama");
    fs::create_dir_all(store.join("blobs")).unwrap();
    for (model, digit, bytes) in [("tiny", "a", gguf("dense")), ("torn", "b", gguf("dense")[..5000].to_vec())] {
        let digest = digit.repeat(64);
        let layer = json!({"mediaType": "application/vnd.ollama.image.model", "digest": format!("sha256:{digest}")});
        let folder = store.join("manifests/registry.ollama.ai/library").join(model);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("1b"), json!({"layers": [layer]}).to_string()).unwrap();
        fs::write(store.join(format!("blobs/sha256-{digest}")), bytes).unwrap();
    }
    let rows = machine.json(&["list"]);
    let column = |key: &str| Value::from_iter(rows.as_array().unwrap().iter().map(|row| row[key].clone()));
    assert_eq!(column("model"), json!([REPOSITORY, "ollama:tiny:1b", "ollama:torn:1b"]));
    assert_eq!(column("bytes"), json!([machine.stored_bytes(), gguf("dense").len(), 5000]));
    assert_eq!(column("runs"), json!([true, true, false]));
    assert_eq!(
        machine.repository().join("snapshots").join(COMMIT),
        std::path::Path::new(rows[0]["path"].as_str().unwrap())
    );
    assert!(machine.run(&["list"]).stdout.contains("ollama:torn:1b does not run"));

    let refused = machine.run(&["rm", "ollama:tiny:1b", "--yes"]);
    assert!(refused.status == Some(2) && refused.stderr.contains("ollama rm"), "{refused:?}");
}

#[test]
fn an_unfinished_download_is_listed_and_removed_beside_a_whole_model() {
    let machine = Machine::of_two_ggufs();
    machine.json(&["pull", REPOSITORY]);
    let cut_at = gguf("qwen2").len() - 1;
    machine.hub.state().cut_at = Some(cut_at);
    assert_refused(&machine.run(&["pull", "owner/model:Q8_0"]), &["resume"]);
    let row = machine.json(&["list"])[1].take();
    assert_eq!(json!([row["model"], row["bytes"], row["runs"]]), json!(["owner/model:Q8_0", cut_at, false]));
    assert_eq!(machine.json(&["rm", "owner/model:Q8_0", "--yes"])["freed_bytes"], cut_at);
    assert_eq!(machine.stored_bytes(), gguf("dense").len() as u64);
}

#[test]
fn the_model_card_goes_with_the_last_model_unless_other_weights_stay() {
    for (other, listed) in [("LICENSE", &[][..]), ("model.onnx", &[REPOSITORY])] {
        let machine = Machine::of_two_ggufs();
        machine.json(&["pull", REPOSITORY]);
        machine.json(&["pull", "owner/model:Q8_0"]);
        for file in ["README.md", other] {
            fs::write(machine.snapshot().join(file), "text").unwrap();
        }
        machine.json(&["rm", "owner/model:Q8_0", "--yes"]);
        assert!(machine.snapshot().join("README.md").exists());
        machine.json(&["rm", REPOSITORY, "--yes"]);
        assert_eq!(machine.listed(), listed);
    }
}

#[test]
fn rm_needs_a_yes_and_one_model() {
    let machine = Machine::of_two_ggufs();
    machine.json(&["pull", REPOSITORY]);
    machine.json(&["pull", "owner/model:Q8_0"]);
    let before = machine.stored_bytes();
    for (arguments, words) in [
        (&["rm", "owner/model:Q8_0"][..], "--yes"),
        (&["rm", REPOSITORY, "--yes"], "Q8_0"),
        (&["rm", "owner/model:Q6_K", "--yes"], "Q6_K"),
        (&["rm", "owner/other", "--yes"], "not in the hub's cache"),
        (&["rm", "../..", "--yes"], "not a hub name"),
    ] {
        let ran = machine.run(arguments);
        assert!(ran.status == Some(2) && ran.stderr.contains(words), "{arguments:?}: {ran:?}");
    }
    assert_eq!(machine.stored_bytes(), before);

    let freed = machine.json(&["rm", "owner/model:Q8_0", "--yes"])["freed_bytes"].take();
    assert_eq!(freed, before - machine.stored_bytes());
    assert_eq!(machine.listed(), ["owner/model:Q4_K_M"]);
    machine.json(&["rm", REPOSITORY, "--yes"]);
    assert!(!machine.repository().exists());
}

#[test]
#[cfg(unix)]
fn rm_leaves_a_shared_blob_and_whatever_lies_outside_the_cache() {
    let machine = Machine::of(Hub::new([("m-Q4_K_M.gguf", gguf("dense")), ("m-Q4_0.gguf", gguf("dense"))]));
    machine.json(&["pull", REPOSITORY]);
    machine.json(&["pull", "owner/model:Q4_0"]);
    let snapshot = machine.repository().join("snapshots").join(COMMIT);
    let own = machine.home.path().join("own");
    fs::create_dir(&own).unwrap();
    for file in ["m-Q8_0.gguf", "m-Q6_K.gguf"] {
        fs::write(own.join(file), gguf("qwen2")).unwrap();
    }
    std::os::unix::fs::symlink(own.join("m-Q8_0.gguf"), snapshot.join("linked-Q5_0.gguf")).unwrap();
    std::os::unix::fs::symlink(&own, snapshot.join("folder")).unwrap();

    for tag in ["Q4_0", "Q5_0"] {
        assert_eq!(machine.json(&["rm", &format!("{REPOSITORY}:{tag}"), "--yes"])["freed_bytes"], 0, "{tag}");
    }
    machine.run(&["rm", "owner/model:Q6_K", "--yes"]);
    assert_eq!(fs::read(snapshot.join("m-Q4_K_M.gguf")).unwrap(), gguf("dense"));
    machine.json(&["rm", "owner/model:Q4_K_M", "--yes"]);
    assert_eq!(machine::files(&own).len(), 2);
}
