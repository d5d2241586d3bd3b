//! `huggingface_hub`'s variables, and what is said of a repository.

use std::fs;

use tare_tests::gguf::Gguf;
use tare_tests::hub::{EXPIRED, Hub, REPOSITORY};
use tempfile::tempdir;

use crate::{Ran, command, finish, name};

/// Runs with only these variables, beside the hub's address and a home.
pub fn with(hub: &Hub, home: &impl AsRef<std::path::Path>, variables: &[(&str, &str)], arguments: &[&str]) -> Ran {
    let mut command = command(arguments);
    // Windows opens no socket without this one.
    command.env_clear().envs(std::env::var_os("SystemRoot").map(|root| ("SystemRoot", root)));
    finish(
        command
            .env("HOME", name(home))
            .env("USERPROFILE", name(home))
            .env("HF_ENDPOINT", &hub.url)
            .envs(variables.iter().copied()),
    )
}

#[test]
fn the_token_is_found_wherever_huggingface_hub_finds_it() {
    let (hub, home) = (Hub::of_fixture("dense"), tempdir().unwrap());
    hub.state().token = Some("secret".into());
    fs::write(home.path().join("token"), "\u{feff}secret\r\n").unwrap();
    for (variables, status) in [
        (&[][..], 2),
        (&[("HF_TOKEN_PATH", "~/token")], 0),
        (&[("HF_HOME", "$HOME")], 0),
        (&[("HUGGING_FACE_HUB_TOKEN", "secret")], 0),
        (&[("HF_TOKEN", "wrong"), ("HF_TOKEN_PATH", "~/token")], 2),
        (&[("HF_TOKEN", "secret"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")], 2),
        (&[("HF_TOKEN", "secret"), ("TRANSFORMERS_OFFLINE", "1")], 2),
    ] {
        assert_eq!(with(&hub, &home, variables, &["inspect", REPOSITORY]).status, Some(status), "{variables:?}");
    }
}

#[test]
fn an_expired_token_is_named_and_keeps_no_one_from_a_public_model() {
    let (hub, home) = (Hub::of_fixture("dense"), tempdir().unwrap());
    hub.state().expired_token = Some("hf_old".into());
    let stored = home.path().join("token");
    fs::write(&stored, "hf_old\n").unwrap();
    let in_file = [("HF_TOKEN_PATH", name(&stored))];
    let blames_the_file = |ran: &Ran| {
        ran.stderr.matches(EXPIRED).count() == 1
            && ran.stderr.contains(name(&stored))
            && !ran.stderr.contains("HF_TOKEN")
    };
    let public = with(&hub, &home, &in_file, &["pull", REPOSITORY]);
    assert!(public.status == Some(0) && blames_the_file(&public), "{public:?}");

    hub.state().token = Some("hf_new".into());
    let private = with(&hub, &home, &in_file, &["pull", REPOSITORY]);
    assert!(private.status == Some(2) && blames_the_file(&private), "{private:?}");

    hub.state().is_gated = true;
    let gated = with(&hub, &tempdir().unwrap(), &[("HF_TOKEN", "hf_old")], &["pull", REPOSITORY]);
    let error = gated.stderr.lines().last().unwrap();
    assert!(gated.status == Some(2) && error.contains(EXPIRED) && error.contains("HF_TOKEN"), "{gated:?}");
}

#[test]
fn the_cache_is_where_the_variables_say_and_no_output_may_replace_its_files() {
    let (hub, home) = (Hub::of_fixture("dense"), tempdir().unwrap());
    let variables = [("HUGGINGFACE_HUB_CACHE", "~/old"), ("HF_HUB_DISABLE_SYMLINKS", "1")];
    assert_eq!(with(&hub, &home, &variables, &["tokenize", REPOSITORY, "a"]).status, Some(0));
    let snapshot = home.path().join("old/models--owner--model/snapshots").join(tare_tests::hub::COMMIT);
    let config = snapshot.join("config.json");
    assert!(config.is_file() && !config.is_symlink());
    let ran = with(&hub, &home, &variables, &["quantize", REPOSITORY, name(&config), "--type", "f16"]);
    assert!(ran.status == Some(2) && ran.stderr.contains("reads it"), "{ran:?}");
}

#[test]
fn the_schemes_proxy_is_used_though_all_proxy_is_socks() {
    let (hub, proxy, home) = (Hub::of_fixture("dense"), Hub::of_fixture("dense"), tempdir().unwrap());
    let socks = hub.url.replace("http", "socks5");
    let variables = [("ALL_PROXY", socks.as_str()), ("HTTP_PROXY", &proxy.url)];
    assert_eq!(with(&hub, &home, &variables, &["inspect", REPOSITORY]).status, Some(0));
    assert!(hub.state().requests.is_empty() && proxy.state().requests[0].method == "CONNECT");
    proxy.state().requests.clear();
    let exempt = [("HTTP_PROXY", proxy.url.as_str()), ("NO_PROXY", "127.0.0.1")];
    assert_eq!(with(&hub, &home, &exempt, &["inspect", REPOSITORY]).status, Some(0));
    assert!(proxy.state().requests.is_empty());
}

#[test]
fn the_nearest_type_and_a_retry_are_said_aloud() {
    let hub = Hub::new(["m-Q8_0.gguf", "m-F16.gguf"].map(|name| (name, Gguf::qwen3(1).bytes())));
    hub.state().faults.push_back(Some("503 Busy".into()));
    let ran = with(&hub, &tempdir().unwrap(), &[], &["fit", REPOSITORY, "--memory", "1GB"]);
    assert!(ran.status == Some(0) && ran.stderr.contains("trying again"), "{ran:?}");
    assert_eq!(ran.stderr.matches("no Q4_K_M, so this is the nearest: m-Q8_0.gguf").count(), 1, "{ran:?}");
}
