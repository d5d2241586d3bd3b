//! `pull`, `list` and `rm`.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tare_tests::fixtures;
use tare_tests::hub::{COMMIT, Hub, REPOSITORY};
use tempfile::{TempDir, tempdir};

use crate::hub::with;
use crate::{Ran, name};

const LATER: &str = "fedcba9876543210fedcba9876543210fedcba98";

struct Machine {
    hub: Hub,
    home: TempDir,
}

fn gguf(fixture: &str) -> Vec<u8> {
    fs::read(fixtures().join(fixture).join("model.gguf")).unwrap()
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.symlink_metadata().unwrap().is_dir() { files(&path) } else { vec![path] }).collect()
}

impl Machine {
    fn of(hub: Hub) -> Self {
        Self { hub, home: tempdir().unwrap() }
    }

    fn of_two_ggufs() -> Self {
        Self::of(Hub::new([("m-Q4_K_M.gguf", gguf("dense")), ("m-Q8_0.gguf", gguf("qwen2"))]))
    }

    fn run(&self, arguments: &[&str]) -> Ran {
        with(&self.hub, &self.home, &[("OLLAMA_MODELS", name(&self.home.path().join("ollama")))], arguments)
    }

    #[track_caller]
    fn json(&self, arguments: &[&str]) -> Value {
        let ran = self.run(&[arguments, &["--json"]].concat());
        assert_eq!(ran.status, Some(0), "{ran:?}");
        serde_json::from_str(&ran.stdout).unwrap()
    }

    fn listed(&self) -> Vec<String> {
        self.json(&["list"]).as_array().unwrap().iter().map(|row| row["model"].as_str().unwrap().into()).collect()
    }

    fn repository(&self) -> PathBuf {
        self.home.path().join(".cache/huggingface/hub/models--owner--model")
    }

    /// What the repository's files take, by the file system's count.
    fn stored_bytes(&self) -> u64 {
        let all = files(&self.repository()).into_iter().filter(|path| !path.parent().unwrap().ends_with("refs"));
        all.map(|path| path.symlink_metadata().unwrap()).filter(|it| it.is_file()).map(|it| it.len()).sum()
    }
}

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
    // With no symbolic links, the file that both commits have is listed under each.
    let twin = Vec::from_iter(cfg!(windows).then(|| format!("owner/model@{COMMIT}:Q8_0")));
    let latest = ["owner/model:Q4_K_M", "owner/model:Q8_0"].map(String::from);
    assert_eq!(machine.listed(), [&latest, std::slice::from_ref(&earlier), &twin].concat());

    assert_eq!(machine.json(&["rm", &earlier, "--yes"])["freed_bytes"], gguf("dense").len());
    assert_eq!(machine.listed(), [&latest[..], &twin].concat());
    let offline = with(&machine.hub, &machine.home, &[("HF_HUB_OFFLINE", "1")], &["kv", "owner/model:Q8_0", "a"]);
    assert_eq!(offline.status, Some(0), "{offline:?}");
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
    assert_eq!(files(&own).len(), 2);
}
