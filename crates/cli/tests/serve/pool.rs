//! One cache for all conversations, as a client and an operator see it.

use serde_json::{Value, json};

use crate::server::{Server, TEXT, ids, tare, with};

fn greedy(prompt: &[usize], max_tokens: usize) -> Value {
    json!({"prompt": prompt, "temperature": 0, "max_tokens": max_tokens, "ignore_eos": true, "logprobs": 1})
}

fn cached(answer: &Value) -> u64 {
    answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

fn together(server: &Server, requests: &[Value]) -> Vec<Value> {
    std::thread::scope(|scope| {
        let asking = Vec::from_iter(requests.iter().map(|request| scope.spawn(|| server.ask(TEXT, request))));
        asking.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn eight_conversations_on_one_prompt_take_little_more_than_one_and_the_ledger_is_the_formula() {
    for (model, cache) in [("dense", "f16"), ("dense", "q5_0"), ("dense", "t4"), ("hybrid", "f16")] {
        let server = Server::start(&[model, "--kv", cache, "-c", "4096", "--slots", "2", "--device", "cpu"]);
        let requests = Vec::from_iter((2..10).map(|seed| greedy(&[ids(1, 4000), ids(seed, 10)].concat(), 80)));
        let answers = together(&server, &requests);
        assert_eq!(answers.iter().filter(|answer| cached(answer) < 3850).count(), 1, "{model}, {cache}");
        let memory = server.await_load(0, 0);
        let [plan, ledger] = ["plan", "ledger"].map(|side| &memory["models"][0][side]);
        assert_eq!(
            [&plan["kv_bytes"], &plan["kv_used_bytes"]],
            [&ledger["kv_allocated_bytes"], &ledger["kv_used_bytes"]]
        );
        let pages = &ledger["pages"];
        assert!(pages["held"] == 0 && pages["idle"].as_f64().unwrap() < 1.4 * 64.0, "{model}, {cache}: {pages}");
        if model == "dense" && cache != "t4" {
            let afresh = server.ask(TEXT, &with(&requests[5], json!({"cache_prompt": false})));
            assert_eq!(answers[5]["choices"], afresh["choices"], "{cache}");
        }
    }
}

#[test]
fn a_reply_ends_early_only_when_it_fills_the_pool_alone() {
    let server = Server::start(&["dense", "--cache-tokens", "2k", "--device", "cpu"]);
    assert_eq!(server.get("/v1/models").json()["data"][0]["max_model_len"], 2048);
    let requests = Vec::from_iter((1..=4).map(|seed| greedy(&ids(seed, 48), 5000)));
    for answer in together(&server, &requests) {
        assert_eq!(
            (&answer["usage"]["total_tokens"], &answer["choices"][0]["finish_reason"]),
            (&json!(2049), &json!("length"))
        );
    }
    assert!(server.metric("tare_replies_recomputed_total") > 0.0);
    assert_eq!(server.await_load(0, 0)["models"][0]["ledger"]["pages"]["held"], 0);
}

#[test]
fn a_prompt_survives_a_kill() {
    let folder = tempfile::tempdir().unwrap();
    let arguments = ["dense", "--cache-dir", folder.path().to_str().unwrap(), "--cache-disk", "5MB", "--device", "cpu"];
    let [first, second] = [(); 2].map(|()| Server::start(&arguments).ask(TEXT, &greedy(&ids(1, 1000), 4)));
    assert_eq!([cached(&first), cached(&second)], [0, 960]);
    assert_eq!(first["choices"], second["choices"]);
}

#[test]
fn a_request_that_is_not_to_be_cached_is_not_written() {
    let folder = tempfile::tempdir().unwrap();
    let server = Server::start(&["hybrid", "--cache-dir", folder.path().to_str().unwrap(), "--device", "cpu"]);
    let files = || folder.path().read_dir().unwrap().count();
    server.ask(TEXT, &with(&greedy(&ids(1, 200), 4), json!({"cache_prompt": false})));
    assert_eq!(files(), 0);
    server.ask(TEXT, &greedy(&ids(2, 200), 4));
    assert!(files() > 0);
}

#[test]
fn only_a_model_of_which_nothing_is_kept_is_warned_of() {
    for (flags, is_kept) in [(&[][..], true), (&["--snapshots", "0"], false)] {
        let folder = tempfile::tempdir().unwrap();
        let arguments = ["run", "gpt-oss", "Hi", "-n", "1", "--cache-dir", folder.path().to_str().unwrap()];
        let ran = tare(&[&arguments, flags].concat()).output().unwrap();
        assert_eq!(folder.path().read_dir().unwrap().count() > 0, is_kept);
        assert_eq!(String::from_utf8_lossy(&ran.stderr).contains("keeps nothing"), !is_kept);
    }
}

#[test]
fn fit_plans_what_serve_takes() {
    let folder = tempfile::tempdir().unwrap();
    for arguments in [
        &["dense"][..],
        &["hybrid", "embedding", "--memory", "400MB", "--kv", "t4", "--queue", "3"],
        &[
            "moe",
            "--cache-tokens",
            "5000",
            "--slots",
            "3",
            "--max-body",
            "3MB",
            "--cache-dir",
            folder.path().to_str().unwrap(),
        ],
        &["dense", "--slots", "2", "-c", "300"],
    ] {
        let ran = tare(&[&["fit", "--serve"], arguments].concat()).output().unwrap();
        let fit: Value = serde_json::from_slice(&ran.stdout).unwrap();
        let memory = Server::start(arguments).get("/v1/memory").json();
        assert_eq!([&fit["total_bytes"], &fit["server"]], [&memory["plan"]["total_bytes"], &memory["plan"]["server"]]);
        assert_eq!(fit["models"][0]["cache_tokens"], memory["models"][0]["plan"]["cache_tokens"]);
    }
    let ran =
        tare(&["fit", "dense", "--cache-tokens", "1024k", "--memory", "400MB", "--device", "cpu"]).output().unwrap();
    let advice = serde_json::from_slice::<Value>(&ran.stdout).unwrap()["advice"][0].take();
    assert_eq!(ran.status.code(), Some(1));
    let smaller = Server::start(&["dense", "--cache-tokens", &advice["cache_tokens"].to_string(), "--slots", "1"]);
    assert!(smaller.get("/v1/memory").json()["plan"]["total_bytes"].as_u64().unwrap() <= 400_000_000, "{advice}");
}
